#pragma once

#include <filesystem>
#include <string>

#include "server/hub/hub_client.h"

namespace nibble {

// Writes to `folder` a safetensors or GGUF file that has the size and the header of the Hub's, and
// a hole in place of its data. A GGUF file keeps the one tensor that is part of its config.
absl::Status FetchHeader(HubClient& hub, const std::string& commit, const std::string& name,
                         const std::filesystem::path& folder);

}  // namespace nibble
