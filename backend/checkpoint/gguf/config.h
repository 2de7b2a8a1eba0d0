#pragma once

#include <string>

#include "backend/checkpoint/gguf/files.h"
#include "base/json_file.h"

namespace nibble::gguf {

// Returns the config.json that the model's keys and the names of its tensors imply. It refuses an
// architecture that is not supported, and any key of the architecture that it cannot honour.
absl::StatusOr<JsonNode> TranslateConfig(const Files& files);

// What messages call that config.
inline std::string ConfigName(const std::string& file) { return "the config of " + file; }

}  // namespace nibble::gguf
