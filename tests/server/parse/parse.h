// Runs an AnswerParser over a text, for tests that compare the result as one string.
#pragma once

#include <string>
#include <string_view>

#include "server/parse/answer_parser.h"
#include "tests/support/status.h"

namespace nibble::test {

inline constexpr char kTools[] = R"([
  {"type": "function", "function": {"name": "now"}},
  {"type": "function", "function": {"name": "f", "parameters": {
    "$defs": {"Loop": {"$ref": "#/$defs/Loop"}, "Code": {"enum": ["1", "2"]}},
    "properties": {"s": {"type": "string"}, "n": {"type": "integer"}, "b": {"type": "boolean"},
                   "list": {"type": "array"}, "code": {"$ref": "#/$defs/Code"},
                   "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
                   "either": {"type": ["integer", "string"]}, "t": {"type": "string"},
                   "loop": {"$ref": "#/$defs/Loop"}}}}}])";

// What gives each family's template away.
inline constexpr char kQwen[] = "<think> <tool_call>";
inline constexpr char kXml[] = "<think> <tool_call> <function=";
inline constexpr char kLlama[] = "Environment: ipython";
inline constexpr char kMistral[] = "[THINK] [TOOL_CALLS]";
inline constexpr char kGemma[] = "<|channel> <|tool_call>";
inline constexpr char kGranite[] = "<|tool_call|>";

inline AnswerForm Form(const char* source) {
  return {.dialect = ChooseDialect(source), .tools = ReadTools(kTools).value()};
}

// As "(reasoning)text<name arguments>".
inline std::string Show(const AnswerParts& parts) {
  std::string shown = parts.reasoning.empty() ? "" : "(" + parts.reasoning + ")";
  shown += parts.text;
  for (const ToolCall& call : parts.tool_calls) {
    absl::StrAppend(&shown, "<", call.name, " ", call.arguments, ">");
  }
  return shown;
}

inline AnswerParts ParseInPieces(const AnswerForm& form, std::string_view answer,
                                 size_t piece_bytes, bool cut_off = false) {
  AnswerParser parser(form);
  AnswerParts parts;
  for (size_t at = 0; at < answer.size(); at += piece_bytes) {
    parser.Push(answer.substr(at, piece_bytes), parts);
  }
  parser.Finish(parts, cut_off);
  return parts;
}

// It also checks that how the answer is split changes nothing.
inline std::string Parse(const AnswerForm& form, std::string_view answer) {
  const std::string whole = Show(ParseInPieces(form, answer, answer.size()));
  for (const size_t piece_bytes : {1, 2, 3, 7}) {
    EXPECT_EQ(Show(ParseInPieces(form, answer, piece_bytes)), whole) << answer;
  }
  return whole;
}

}  // namespace nibble::test
