#pragma once

#include <string>
#include <string_view>

#include "base/status.h"
#include "server/api/exchange.h"
#include "server/openai/response_store.h"
#include "server/openai/response_tools.h"

namespace nibble::openai {

// A body of /v1/responses.
struct ResponseRequest : ApiRequest {
  ResponseTools tools;
  std::string echoed;              // The members that a response repeats from its request, as JSON.
  ResponseStore* store = nullptr;  // Null if the response is not to be kept.
  // What is to be kept before the answer: the conversation without its `instructions`.
  ResponseStore::Messages history;
};

// `store` must outlive the result.
absl::StatusOr<ResponseRequest> ParseResponseRequest(std::string_view body, const Caller& caller,
                                                     ResponseStore& store);

}  // namespace nibble::openai
