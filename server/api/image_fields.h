// Reads the images that JSON carries. The server never fetches one.
#pragma once

#include "base/json_file.h"
#include "server/parse/conversation.h"

namespace nibble {

// `node` is a data: URL, or an object that has one under `url`.
absl::StatusOr<ImageFile> ReadImageUrl(const JsonNode& node);
absl::StatusOr<ImageFile> ReadBase64Image(const JsonNode& node);

}  // namespace nibble
