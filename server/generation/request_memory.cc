#include "server/generation/request_memory.h"

#include <algorithm>
#include <variant>
#include <vector>

#include "base/setting_limits.h"

namespace nibble {
namespace {

// A token's id, and its part of a page's prefix key.
constexpr int64_t kTokenBytes = sizeof(TokenId) + 2;
// A token and its bias, in the request and in the scheduler.
constexpr int64_t kBiasBytes = 2 * (sizeof(TokenId) + sizeof(float));

template <class Item>
int64_t ItemBytes(const std::vector<Item>& items) {
  return static_cast<int64_t>(items.size() * sizeof(Item));
}

int64_t MessageBytes(const std::vector<ChatMessage>& messages) {
  int64_t bytes = ItemBytes(messages);
  for (const ChatMessage& message : messages) {
    bytes += ItemBytes(message.tool_calls);
    if (const auto* parts = std::get_if<ChatMessage::Parts>(&message.content)) {
      // PeakBytes allows a token for each byte, and a small file can take many.
      bytes +=
          ItemBytes(*parts) + std::ranges::count_if(*parts, ChatMessage::IsImage) * kMaxImageTokens;
    }
  }
  return bytes;
}

}  // namespace

int64_t ParsedBytes(const GenerationRequest& request, int64_t wire_bytes) {
  int64_t bytes = wire_bytes;
  if (request.chat) {
    // gRPC's tools have been rewritten as JSON, which can take many times their bytes.
    bytes = std::max<int64_t>(
        bytes, std::ssize(request.chat->tools) + std::ssize(request.chat->deferred_tools));
    bytes += MessageBytes(request.chat->messages);
  }
  if (const auto* list =
          std::get_if<ChoiceFormat>(request.output_format ? &*request.output_format : nullptr)) {
    bytes += 2 * ItemBytes(list->choices);  // The plan of the answer has a copy.
  }
  bytes += ItemBytes(request.stop) + ItemBytes(request.tool_choice.names);
  return bytes + std::ssize(request.logit_bias) * kBiasBytes;
}

int64_t PeakBytes(int64_t parsed_bytes, int max_context) {
  return std::max(parsed_bytes, std::min<int64_t>(parsed_bytes, max_context) * kTokenBytes);
}

}  // namespace nibble
