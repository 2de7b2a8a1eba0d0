// Reads the facts about a checkpoint's quantization that its tensors do not reveal.
#pragma once

#include <set>
#include <string>

#include "base/json_file.h"

namespace nibble {

inline constexpr char kGptqConfigFile[] = "quantize_config.json";
inline constexpr char kModelOptConfigFile[] = "hf_quant_config.json";

// The ends of the error messages that name an unsupported format.
inline constexpr char kUseAnother[] =
    ", which is not supported; use an FP8, NVFP4, GGUF, AWQ or 4-bit GPTQ checkpoint of the model, "
    "or its 16-bit one with --quantize";
inline constexpr char kUseEightBits[] =
    ", which is not supported; use an FP8 (E4M3), symmetric W8A8 or W8A16 checkpoint of the model, "
    "or its 16-bit one with --quantize fp8";

// The weights that share one scale in FP8 or int8.
struct ScaleBlock {
  int rows, columns;
  friend auto operator<=>(const ScaleBlock&, const ScaleBlock&) = default;
};

// How to read the tensors.
struct Conventions {
  bool gptq_v2 = false;
  // The tensors' data is missing, so formats are worked out from shapes. Nothing can be loaded.
  bool headers_only = false;
  std::set<ScaleBlock> blocks;                      // Those that the configs name.
  bool has_only_blocks = false;                     // Every grid of scales must be one of `blocks`.
  std::set<std::string> modules_with_global_scale;  // In MLX's NVFP4 it is optional.
  // The cache's scales are for another format than FP8, such as NVFP4, and so are of no use.
  bool has_other_cache = false;

  std::set<ScaleBlock> BlocksOrDefault() const {
    return blocks.empty() ? std::set{ScaleBlock{128, 128}} : blocks;
  }
};

// Refuses a format that is not supported. The tensors alone cannot decide that, because some such
// formats have the names and shapes of a supported one. The other two nodes are kGptqConfigFile and
// kModelOptConfigFile, or absent.
absl::StatusOr<Conventions> ReadConventions(const JsonNode& config, const JsonNode& gptq_config,
                                            const JsonNode& modelopt_config);

}  // namespace nibble
