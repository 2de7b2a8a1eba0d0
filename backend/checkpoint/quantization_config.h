// Reads the facts about a checkpoint's quantization that its tensors do not reveal.
#pragma once

#include "base/json_file.h"

namespace nibble {

inline constexpr char kGptqConfigFile[] = "quantize_config.json";

// The ends of the error messages that name an unsupported format.
inline constexpr char kUseAnother[] =
    ", which is not supported; use a 4-bit AWQ, GPTQ, compressed-tensors, bitsandbytes or MLX "
    "checkpoint of the model, or its 16-bit one with --quantize";
inline constexpr char kUseEightBits[] =
    ", which is not supported; use a W8A16, 8-bit GPTQ or 8-bit MLX checkpoint of the model, or "
    "its "
    "16-bit one";

// How to read the tensors.
struct Conventions {
  bool gptq_v2 = false;
  // The tensors' data is missing, so formats are worked out from shapes. Nothing can be loaded.
  bool headers_only = false;
};

// Refuses a format that is not supported. The tensors alone cannot decide that, because some such
// formats have the names and shapes of a supported one. `gptq_config` is kGptqConfigFile, or
// absent.
absl::StatusOr<Conventions> ReadConventions(const JsonNode& config, const JsonNode& gptq_config);

}  // namespace nibble
