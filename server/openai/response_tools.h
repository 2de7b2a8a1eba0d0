// The tools of the Responses API, as the plain functions that models know.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "base/json_file.h"
#include "base/status.h"

namespace nibble::openai {

// What the caller calls a tool.
struct ToolIdentity {
  // The name that the model sees, which starts with that of the namespace.
  std::string FlatName() const { return space.empty() ? name : space + "__" + name; }

  std::string space;
  std::string name;
  bool custom = false;  // It takes free text, which the model gives as its one argument.
};

struct ResponseTools {
  // A call of a tool that is not listed is a function's.
  ToolIdentity Find(const std::string& flat_name) const;

  std::string list;                                // For Conversation::tools.
  std::map<std::string, ToolIdentity> identities;  // By their flat names.
};

// Leaves out the hosted tools, which only OpenAI's servers can run.
absl::StatusOr<ResponseTools> ReadResponseTools(const JsonNode& node);
// Reads the `name` and the `namespace` of a call or a tool choice.
absl::StatusOr<std::string> ReadFlatName(const JsonNode& node);

// A custom tool's input as the arguments of its function, and back.
std::string ArgumentsOfInput(std::string_view input);
std::string InputOfArguments(const std::string& arguments);

}  // namespace nibble::openai
