// A conversation as the values that transformers gives a template.
#pragma once

#include <functional>
#include <set>
#include <string>
#include <string_view>

#include "base/status.h"
#include "server/jinja/value.h"
#include "server/template/conversation.h"

namespace nibble {

// Templates build control tokens from these, as in "<|" + role + "|>". Another role is text.
inline constexpr std::string_view kUsualRoles[] = {"system", "user", "assistant", "tool"};

// How to write a message's content, which templates disagree about.
struct ContentForm {
  std::set<std::string, std::less<>> roles_with_parts;  // Other roles' parts are joined.
  bool none_is_empty = false;                           // Otherwise it is left out.
  std::string_view ending;                              // For the last message's text.
};

// Adds to `variables`. INVALID_ARGUMENT names a field that is malformed.
absl::Status AddVariables(const Conversation& conversation, const ContentForm& form,
                          jinja::Dict& variables);

}  // namespace nibble
