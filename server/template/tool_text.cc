#include "server/template/tool_text.h"

#include <optional>

#include "base/status.h"
#include "server/parse/json_text.h"
#include "server/parse/value_reader.h"

namespace nibble {
namespace {

// The reader of every dialect takes JSON between its markers.
std::string Call(std::string_view name, std::string_view arguments, const ChatDialect& dialect) {
  std::string json =
      absl::StrCat(R"({"name": )", Text(name), R"(, "arguments": )", Text(arguments), "}");
  if (dialect.markers_are_optional || dialect.open.empty()) return json;
  return absl::StrCat(Text(dialect.open), json, Text(dialect.close));
}

}  // namespace

std::string DescribeTools(std::string_view tools, const ChatDialect& dialect) {
  std::string text = "You can call these tools:\n";
  for (const std::string_view tool : JsonItems(Trimmed(tools))) {
    absl::StrAppend(&text, Text(JsonMember(tool, "function")), "\n");
  }
  absl::StrAppend(&text, "To call one, answer with nothing but:\n",
                  Call("<its name>", "<a JSON object>", dialect),
                  "\nThe next message has its result. If you need no tool, answer as usual.");
  return text;
}

std::string CallAsText(const ToolCall& call, const ChatDialect& dialect) {
  return Call(AsJsonString(call.name), ArgumentsAsObject(call.arguments), dialect);
}

std::string ArgumentsAsObject(std::string_view arguments) {
  std::string text = WithoutLoneSurrogates(Trimmed(arguments));
  if (text.empty() || text == "null") return "{}";
  if (IsJsonObject(text)) return text;
  // Some clients encode the arguments twice.
  const std::optional<std::string> inner = IsJson(text) ? JsonString(text) : std::nullopt;
  if (inner && IsJsonObject(*inner)) return *inner;

  const ChatDialect no_markers;
  std::string mended;
  ValueReader reader(ValueReader::Notation::kJson, no_markers, nullptr, mended);
  if ((reader.ReadAll(text) || reader.CloseCutOff()) && IsJsonObject(mended)) return mended;
  return absl::StrCat(R"({"invalid_arguments": )", AsJsonString(arguments), "}");
}

}  // namespace nibble
