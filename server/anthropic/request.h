#pragma once

#include <string_view>

#include "base/status.h"
#include "server/api/exchange.h"

namespace nibble::anthropic {

// A body of /v1/messages, or of its count_tokens.
struct Request : ApiRequest {
  bool hides_thinking = false;
};

absl::StatusOr<Request> ParseRequest(std::string_view body);

}  // namespace nibble::anthropic
