// Reads the images that JSON carries. The server never fetches one.
#pragma once

#include "base/json_file.h"
#include "server/api/fields.h"
#include "server/parse/conversation.h"

namespace nibble {

// `node` is a data: URL, or an object that has one under `url`.
absl::StatusOr<ImageFile> ReadImageUrl(const JsonNode& node);
absl::StatusOr<ImageFile> ReadBase64Image(const JsonNode& node);

// Refuses vLLM's settings for the processor, if `chat` has an image that they would size.
absl::Status RefuseImageSizing(Fields& fields, const Conversation& chat);

}  // namespace nibble
