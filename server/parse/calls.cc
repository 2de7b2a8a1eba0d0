#include "server/parse/calls.h"

#include <algorithm>
#include <optional>
#include <string>

#include "server/parse/json_text.h"

namespace nibble {
namespace {

constexpr size_t kNone = std::string_view::npos;

// Removes white space and `prefix`, if `text` starts so.
bool Skip(std::string_view& text, std::string_view prefix) {
  const size_t start = std::min(text.find_first_not_of(" \t\r\n"), text.size());
  if (!text.substr(start).starts_with(prefix)) return false;
  text.remove_prefix(start + prefix.size());
  return true;
}

// Removes all up to and including `end`, and returns what came before it.
std::optional<std::string_view> TakeUntil(std::string_view& text, std::string_view end) {
  const size_t at = text.find(end);
  if (at == kNone) return std::nullopt;
  const std::string_view taken = text.substr(0, at);
  text.remove_prefix(at + end.size());
  return taken;
}

// Templates print earlier arguments with Python's str(), and models follow them.
std::string_view FromPython(std::string_view literal) {
  if (literal == "True") return "true";
  if (literal == "False") return "false";
  return literal == "None" ? "null" : literal;
}

// A call without a name stands for one that could not be read.

ToolCall ReadJsonCall(std::string_view call) {
  std::string_view arguments = JsonMember(call, "arguments");
  if (arguments.empty()) arguments = JsonMember(call, "parameters");
  if (arguments.empty()) arguments = "{}";
  // Some models write the arguments as a string of JSON, as OpenAI's API does.
  return {.name = JsonString(JsonMember(call, "name")).value_or(""),
          .arguments = JsonString(arguments).value_or(std::string(arguments))};
}

unsigned TypeOf(std::string_view json) {
  switch (json.front()) {
    case '"':
      return kJsonString;
    case '{':
      return kJsonObject;
    case '[':
      return kJsonArray;
    case 'n':
      return kJsonNull;
    case 't':
    case 'f':
      return kJsonBoolean;
    default:
      return kJsonNumber;
  }
}

// XML has only text, so the schema says whether 42 is a number.
std::string TypedValue(std::string_view text, unsigned types) {
  const std::string_view json = FromPython(Trimmed(text));
  if (IsJson(json) && (TypeOf(json) & types & ~kJsonString) != 0) return std::string(json);
  // The tags stand on lines of their own.
  if (text.starts_with('\n')) text.remove_prefix(1);
  if (text.ends_with('\n')) text.remove_suffix(1);
  return AsJsonString(text);
}

// Removes a parameter's value and its closing tag. Nothing in a value is escaped, so the tag counts
// only where the call goes on after it.
std::optional<std::string_view> TakeXmlValue(std::string_view& text) {
  const char* const start = text.data();
  while (const std::optional<std::string_view> part = TakeUntil(text, "</parameter>")) {
    std::string_view rest = text;
    if (Skip(rest, "<parameter=") || Skip(rest, "</function>")) {
      return std::string_view(start, part->data() + part->size());
    }
  }
  return std::nullopt;
}

// From after "<function=".
ToolCall ReadXmlCall(std::string_view& text, const Tools& tools) {
  const auto tool = tools.find(TakeUntil(text, ">").value_or(""));
  if (tool == tools.end()) return {};
  std::string members;
  while (Skip(text, "<parameter=")) {
    const std::optional<std::string_view> key = TakeUntil(text, ">");
    const std::optional<std::string_view> value = TakeXmlValue(text);
    if (!key || !value) return {};
    const auto known = tool->second.types.find(*key);
    const unsigned types = known == tool->second.types.end() ? kAnyJson : known->second;
    absl::StrAppend(&members, members.empty() ? "" : ", ", AsJsonString(*key), ": ",
                    TypedValue(*value, types));
  }
  if (!Skip(text, "</function>")) return {};
  return {.name = tool->first, .arguments = "{" + members + "}"};
}

ToolCall ReadMistralCall(std::string_view text) {
  const std::string_view head = TakeUntil(text, "[ARGS]").value_or("");
  return {.name = std::string(Trimmed(head.substr(0, head.find("[CALL_ID]")))),
          .arguments = std::string(Trimmed(text))};
}

// Removes a string in JSON's own quotes, and returns it with them.
std::string_view TakeJsonString(std::string_view& text) {
  JsonNesting nesting;
  size_t size = 0;
  do {
    nesting.Push(text[size++]);
  } while (nesting.in_string() && size < text.size());
  const std::string_view string = text.substr(0, size);
  text.remove_prefix(size);
  return string;
}

// From after "call:". The arguments are JSON with bare keys and other quotes.
ToolCall ReadGemmaCall(std::string_view text) {
  constexpr std::string_view kQuote = "<|\"|>";
  constexpr std::string_view kPunctuation = "{}[],:";
  ToolCall call{.name = std::string(TakeUntil(text, "{").value_or("")), .arguments = "{"};
  while (!(text = Trimmed(text)).empty()) {
    if (Skip(text, kQuote)) {
      const std::optional<std::string_view> string = TakeUntil(text, kQuote);
      if (!string) return {};
      call.arguments += AsJsonString(*string);
    } else if (text.front() == '"') {
      call.arguments += TakeJsonString(text);
    } else if (kPunctuation.find(text.front()) != kNone) {
      call.arguments += text.front();
      if (text.front() == ',' || text.front() == ':') call.arguments += ' ';
      text.remove_prefix(1);
    } else {
      const size_t end = text.find_first_of(kPunctuation);
      if (end == kNone) return {};
      const std::string_view word = Trimmed(text.substr(0, end));
      call.arguments += text[end] == ':' ? AsJsonString(word) : std::string(FromPython(word));
      text.remove_prefix(end);
    }
  }
  return call;
}

std::vector<ToolCall> ReadAnyForm(std::string_view body, const Tools& tools) {
  if (Skip(body, "call:")) return {ReadGemmaCall(body)};
  std::vector<ToolCall> calls;
  if (body.starts_with('<')) {
    while (Skip(body, "<function=")) calls.push_back(ReadXmlCall(body, tools));
    if (!body.empty()) calls.clear();
    return calls;
  }
  if (!IsJson(body)) return {ReadMistralCall(body)};
  if (body.starts_with('{')) return {ReadJsonCall(body)};
  for (const std::string_view item : JsonItems(body)) calls.push_back(ReadJsonCall(item));
  return calls;
}

}  // namespace

std::vector<ToolCall> ReadCalls(std::string_view body, const Tools& tools) {
  std::vector<ToolCall> calls = ReadAnyForm(Trimmed(body), tools);
  const auto is_valid = [&](const ToolCall& call) {
    return tools.contains(call.name) && IsJsonObject(call.arguments);
  };
  if (!std::ranges::all_of(calls, is_valid)) calls.clear();
  return calls;
}

}  // namespace nibble
