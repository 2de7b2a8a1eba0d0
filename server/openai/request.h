#pragma once

#include <string_view>

#include "base/json_file.h"
#include "base/status.h"
#include "server/api/exchange.h"

namespace nibble::openai {

// Over all prompts of a request. With more it would never fit the default queue.
inline constexpr int kMaxTotalChoices = 1024;

enum class Route { kChat, kCompletions };

// A body of either route.
struct Request : ApiRequest {
  Route route = Route::kChat;
  bool include_reasoning = true;
  bool include_usage = false;
  bool continuous_usage = false;
};

// ParseBody, with the keys whose order matters to OpenAI's routes.
absl::StatusOr<JsonNode> ParseOpenAiBody(std::string_view body);

absl::StatusOr<Request> ParseRequest(Route route, std::string_view body);

}  // namespace nibble::openai
