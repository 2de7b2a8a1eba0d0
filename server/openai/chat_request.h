#pragma once

#include "base/status.h"
#include "server/generation/request.h"
#include "server/openai/fields.h"

namespace nibble::openai {

// Reads the fields that only /v1/chat/completions has.
absl::Status ReadChat(Fields& fields, GenerationRequest& settings);

}  // namespace nibble::openai
