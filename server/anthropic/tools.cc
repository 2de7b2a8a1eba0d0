#include "server/anthropic/tools.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "server/api/fields.h"
#include "server/api/json.h"
#include "server/api/transcript.h"
#include "server/log/log.h"

namespace nibble::anthropic {
namespace {

constexpr std::string_view kHostedSearch = "tool_search_tool_";
// A type adds a date to one of these.
constexpr auto kHostedTypes = std::to_array<std::string_view>(
    {"advisor_", "code_execution_", kHostedSearch, "web_fetch_", "web_search_"});

absl::StatusOr<FunctionTool> ReadTool(const JsonNode& node) {
  ASSIGN_OR_RETURN(const std::string type, node["type"].GetOr<std::string>("custom"));
  if (type != "custom") return UnsupportedType(node, "custom tools, with an input_schema, are");
  FunctionTool tool;
  ASSIGN_OR_RETURN(tool.name, node["name"].Get<std::string>());
  if (tool.name.empty()) return node["name"].Error("must not be empty");
  ASSIGN_OR_RETURN(tool.description, node["description"].GetOr<std::string>(""));
  RETURN_IF_ERROR(ReadFunctionSchema(node, "input_schema", tool));
  ASSIGN_OR_RETURN(const std::string examples, JsonText(node["input_examples"], "a list"));
  if (!examples.empty()) AppendLine("Examples of its input: " + examples, tool.description);
  return tool;
}

std::string Describe(const std::string& json) { return "You can now call this tool: " + json; }

}  // namespace

absl::StatusOr<ToolSet> ToolSet::Read(const JsonNode& list) {
  ASSIGN_OR_RETURN(const std::vector<JsonNode> nodes,
                   ParseList(list, "tools", {"input_schema", "input_examples"}));
  ToolSet set;
  bool lacks_search = false;
  for (const JsonNode& node : nodes) {
    ASSIGN_OR_RETURN(const std::string type, node["type"].GetOr<std::string>(""));
    lacks_search |= type.starts_with(kHostedSearch);
    if (std::ranges::any_of(kHostedTypes, [&](auto hosted) { return type.starts_with(hosted); })) {
      continue;
    }
    ASSIGN_OR_RETURN(const FunctionTool tool, ReadTool(node));
    ASSIGN_OR_RETURN(const bool deferred, node["defer_loading"].GetOr(false));
    if (!set.by_name_.emplace(tool.name, set.entries_.size()).second) {
      return node["name"].Error("is that of an earlier tool");
    }
    set.entries_.push_back({tool.Json(), deferred});
  }
  // Without a tool to search with, the model could never find a deferred one.
  if (lacks_search || std::ranges::all_of(set.entries_, &Entry::deferred)) {
    for (Entry& entry : set.entries_) entry.deferred = false;
  }
  return set;
}

absl::StatusOr<std::string> ToolSet::Refer(const JsonNode& name) {
  ASSIGN_OR_RETURN(const std::string text, name.Get<std::string>());
  const auto found = by_name_.find(text);
  if (found == by_name_.end())
    return name.Error("is ", Quoted(text), ", which is not among the tools");
  Entry& entry = entries_[found->second];
  return Describe(entry.deferred && !std::exchange(entry.described, true) ? entry.json : text);
}

absl::StatusOr<std::string> ToolSet::Define(const JsonNode& definition) {
  ASSIGN_OR_RETURN(const std::string text, ObjectText(definition));
  if (text.empty()) return definition.Error("is missing; it must be an object");
  ASSIGN_OR_RETURN(const JsonNode root, ParseBody(absl::StrCat(R"({"definition":)", text, "}"),
                                                  {"input_schema", "input_examples"}));
  ASSIGN_OR_RETURN(const FunctionTool tool, ReadTool(root["definition"]));
  const auto [place, is_new] = by_name_.emplace(tool.name, entries_.size());
  if (is_new) entries_.push_back({.deferred = true, .described = true});
  return Describe(entries_[place->second].json = tool.Json());
}

void ToolSet::WriteTo(Conversation& chat) const {
  JsonWriter listed, deferred;
  for (const Entry& entry : entries_) (entry.deferred ? deferred : listed).Raw(entry.json);
  chat.tools = ToolList(listed);
  chat.deferred_tools = ToolList(deferred);
}

}  // namespace nibble::anthropic
