#pragma once

#include <optional>
#include <string>

#include "base/sampling_fields.h"
#include "server/parse/conversation.h"

namespace nibble {

// What --request-defaults gives the requests of every protocol, where they leave a field out.
struct RequestDefaults {
  void ApplyTo(Conversation& chat) const {
    chat.default_arguments = template_arguments;
    if (chat.reasoning_effort.empty() && !chat.thinking) chat.reasoning_effort = reasoning_effort;
  }

  SamplingOverrides sampling;  // Loading a model writes these over its generation config's.
  std::optional<int> max_tokens;
  std::optional<int> thinking_token_budget;
  std::string template_arguments;  // The text of a JSON object, or empty.
  std::string reasoning_effort;
};

}  // namespace nibble
