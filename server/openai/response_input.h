#pragma once

#include "base/json_file.h"
#include "base/status.h"
#include "server/api/transcript.h"

namespace nibble::openai {

// Reads the `input` of /v1/responses: a user's text, or a list of items.
absl::Status ReadInput(const JsonNode& node, Transcript& transcript);

}  // namespace nibble::openai
