// One function for each family of models, each in a file of its own. model_spec.cc lists them.
#pragma once

#include "backend/model/decoder.h"
#include "backend/model/model_spec.h"
#include "base/json_file.h"

namespace nibble {

absl::StatusOr<ModelSpec> ReadLlama(const JsonNode& config);
absl::StatusOr<ModelSpec> ReadMistral(const JsonNode& config);
absl::StatusOr<ModelSpec> ReadQwen2(const JsonNode& config);
absl::StatusOr<ModelSpec> ReadQwen3(const JsonNode& config);

// The defaults and the window keys that Qwen3 takes over from Qwen2.
absl::StatusOr<DecoderOptions> ReadQwenOptions(const JsonNode& config);

}  // namespace nibble
