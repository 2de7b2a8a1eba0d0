#pragma once

#include <string>

#include "base/json_file.h"
#include "base/status.h"

namespace nibble {

// Applies the merge patch of --config-overrides to `config`, which was read from `file`. The
// decoder's keys reach it whether or not the config and the patch have a text_config. A key of RoPE
// that another key of the config would hide is refused.
absl::StatusOr<JsonNode> WithOverrides(const JsonNode& config, const std::string& patch,
                                       const std::string& file);

}  // namespace nibble
