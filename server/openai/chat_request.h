#pragma once

#include "base/status.h"
#include "server/openai/fields.h"
#include "server/openai/request.h"

namespace nibble::openai {

// Reads the fields that only /v1/chat/completions has.
absl::Status ReadChat(Fields& fields, Request& request);

}  // namespace nibble::openai
