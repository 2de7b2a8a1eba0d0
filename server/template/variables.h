// A conversation as the values that transformers gives a template.
#pragma once

#include <bitset>
#include <functional>
#include <set>
#include <string>
#include <string_view>

#include "base/status.h"
#include "server/jinja/value.h"
#include "server/parse/conversation.h"
#include "server/parse/dialect.h"

namespace nibble {

// Templates build control tokens from these, as in "<|" + role + "|>". Another role is text.
inline constexpr std::string_view kUsualRoles[] = {"system", "user", "assistant", "tool"};

// The values of reasoning_effort that clients and templates use, from least to most.
inline constexpr std::string_view kEffortLevels[] = {"none", "minimal", "low", "medium",
                                                     "high", "xhigh",   "max"};

// How to write the variables that templates disagree about.
struct VariableForm {
  std::set<std::string, std::less<>> roles_with_parts;  // Other roles' parts are joined.
  bool none_is_empty = false;                           // Otherwise it is left out.
  std::string_view ending;                              // For the last message's text.
  TemplateQuirks quirks;
  // These levels give way to the nearest other one.
  std::bitset<std::size(kEffortLevels)> refused_efforts;
};

// Adds to `variables`. INVALID_ARGUMENT names a field that is malformed.
absl::Status AddVariables(const Conversation& conversation, const VariableForm& form,
                          jinja::Dict& variables);

}  // namespace nibble
