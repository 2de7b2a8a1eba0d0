#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "server/generation/request.h"

namespace nibble::openai {

// Over all prompts of a request. With more it would never fit the default queue.
inline constexpr int kMaxTotalChoices = 1024;

enum class Route { kChat, kCompletions };

struct Prompt {
  std::string text;
  std::vector<TokenId> token_ids;
  int64_t wire_bytes = 0;  // Its part of the body, with the settings that it gets a copy of.
};

// A body of either route. Its types have been checked; its ranges are left to the generator.
struct Request {
  Route route = Route::kChat;
  GenerationRequest settings;   // All but the prompt.
  std::vector<Prompt> prompts;  // One generation for each. A chat has one, without text or ids.
  bool echo = false;
  bool stream = false;
  bool include_reasoning = true;
  bool include_usage = false;
  bool continuous_usage = false;
};

absl::StatusOr<Request> ParseRequest(Route route, std::string_view body);

}  // namespace nibble::openai
