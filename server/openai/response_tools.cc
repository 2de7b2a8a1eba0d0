#include "server/openai/response_tools.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "server/api/fields.h"
#include "server/api/json.h"
#include "server/api/transcript.h"
#include "server/log/log.h"
#include "server/parse/json_text.h"

namespace nibble::openai {
namespace {

constexpr size_t kMaxNamespaceBytes = 256;  // Each of its tools gets a copy of its name.

// A type may add a version or a date to one of these.
constexpr auto kHostedTypes = std::to_array<std::string_view>(
    {"apply_patch", "clock", "code_interpreter", "computer", "file_search", "image_generation",
     "local_shell", "mcp", "programmatic_tool_calling", "shell", "tool_search", "video_read",
     "web_search"});

// Makes the tool a function of one string. A regular expression is enforced through its schema, and
// a Lark grammar is only shown.
absl::Status ReadCustomFormat(const JsonNode& format, FunctionTool& tool) {
  ASSIGN_OR_RETURN(const std::string type, format["type"].GetOr<std::string>("text"));
  if (type != "text" && type != "grammar") return UnsupportedType(format, "text and grammar are");
  JsonWriter json;
  json.BeginObject().Key("type").String("object").Key("properties").BeginObject();
  json.Key("input").BeginObject().Key("type").String("string");
  std::string description = "The tool's whole input, as plain text.";
  if (type == "grammar") {
    ASSIGN_OR_RETURN(const std::string syntax, format["syntax"].Get<std::string>());
    ASSIGN_OR_RETURN(const std::string definition, format["definition"].Get<std::string>());
    if (syntax == "regex") {
      json.Key("pattern").String("^(?:" + definition + ")$");
      tool.strict = true;
    } else if (syntax == "lark") {
      description += " It must follow this Lark grammar:\n" + definition;
    } else {
      return format["syntax"].Error("must be lark or regex, but is ", Quoted(syntax));
    }
  }
  json.Key("description").String(description).EndObject().EndObject();
  json.Key("required").BeginArray().String("input").EndArray();
  tool.parameters = json.Key("additionalProperties").Bool(false).EndObject().Take();
  return absl::OkStatus();
}

class ToolReader {
 public:
  absl::Status Read(const JsonNode& node) {
    ASSIGN_OR_RETURN(const std::string type, node["type"].Get<std::string>());
    if (std::ranges::any_of(kHostedTypes, [&](auto hosted) { return type.starts_with(hosted); })) {
      return absl::OkStatus();
    }
    if (type != "namespace") return Add(node, "", "");
    ASSIGN_OR_RETURN(const std::string space, node["name"].Get<std::string>());
    if (space.size() > kMaxNamespaceBytes)
      return node["name"].Error("may have at most ", kMaxNamespaceBytes, " bytes");
    ASSIGN_OR_RETURN(std::string preface, node["description"].GetOr<std::string>(""));
    ASSIGN_OR_RETURN(const std::vector<JsonNode> members, node["tools"].Items());
    // The namespace's description may be long, so only its first tool carries it.
    for (const JsonNode& member : members) {
      RETURN_IF_ERROR(Add(member, space, std::exchange(preface, "")));
    }
    return absl::OkStatus();
  }

  ResponseTools Take() && { return {ToolList(list_), std::move(identities_)}; }

 private:
  absl::Status Add(const JsonNode& node, const std::string& space, std::string preface) {
    ASSIGN_OR_RETURN(const std::string type, node["type"].Get<std::string>());
    if (type != "function" && type != "custom") {
      return UnsupportedType(node, "function, custom and namespace are");
    }
    ToolIdentity identity{.space = space, .custom = type == "custom"};
    ASSIGN_OR_RETURN(identity.name, node["name"].Get<std::string>());
    if (identity.name.empty()) return node["name"].Error("must not be empty");
    FunctionTool tool{identity.FlatName(), std::move(preface)};
    ASSIGN_OR_RETURN(const std::string description, node["description"].GetOr<std::string>(""));
    AppendLine(description, tool.description);
    if (identity.custom) {
      RETURN_IF_ERROR(ReadCustomFormat(node["format"], tool));
    } else {
      RETURN_IF_ERROR(ReadFunctionSchema(node, "parameters", tool));
    }
    if (!identities_.emplace(tool.name, std::move(identity)).second) {
      return node["name"].Error("is that of an earlier tool");
    }
    list_.Raw(tool.Json());
    return absl::OkStatus();
  }

  JsonWriter list_;
  std::map<std::string, ToolIdentity> identities_;
};

}  // namespace

ToolIdentity ResponseTools::Find(const std::string& flat_name) const {
  const auto found = identities.find(flat_name);
  return found == identities.end() ? ToolIdentity{.name = flat_name} : found->second;
}

absl::StatusOr<ResponseTools> ReadResponseTools(const JsonNode& node) {
  ASSIGN_OR_RETURN(const std::vector<JsonNode> items, ParseList(node, "tools", {"parameters"}));
  ToolReader reader;
  for (const JsonNode& item : items) RETURN_IF_ERROR(reader.Read(item));
  return std::move(reader).Take();
}

absl::StatusOr<std::string> ReadFlatName(const JsonNode& node) {
  ToolIdentity identity;
  ASSIGN_OR_RETURN(identity.name, node["name"].Get<std::string>());
  ASSIGN_OR_RETURN(identity.space, node["namespace"].GetOr<std::string>(""));
  return identity.FlatName();
}

std::string ArgumentsOfInput(std::string_view input) {
  return JsonWriter().BeginObject().Key("input").String(input).EndObject().Take();
}

// If the model has written other arguments, the tool gets their JSON, and can say what is wrong.
std::string InputOfArguments(const std::string& arguments) {
  if (!IsJsonObject(arguments)) return arguments;
  return JsonString(JsonMember(Trimmed(arguments), "input")).value_or(arguments);
}

}  // namespace nibble::openai
