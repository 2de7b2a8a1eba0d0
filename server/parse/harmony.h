// Harmony, in which an answer is a series of messages. Each begins with <|start|>assistant and has
// a header, which says what its body is:
//
//   <|channel|>analysis<|message|>REASONING<|end|>
//   <|channel|>commentary<|message|>TEXT<|end|>
//   <|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS<|call|>
//   <|channel|>final<|message|>TEXT<|return|>
//
// The prompt ends with the first <|start|>assistant, so an answer begins inside a header. See
// docs/chat.md for the variations.
#pragma once

#include <string_view>

#include "server/parse/dialect.h"
#include "server/parse/scanner.h"
#include "server/parse/tools.h"

namespace nibble::harmony {

inline constexpr std::string_view kStart = "<|start|>";
inline constexpr std::string_view kChannel = "<|channel|>";
inline constexpr std::string_view kConstrain = "<|constrain|>";
inline constexpr std::string_view kMessage = "<|message|>";
// These end a message. The last two also end the answer.
inline constexpr std::string_view kEnd = "<|end|>";
inline constexpr std::string_view kCall = "<|call|>";
inline constexpr std::string_view kReturn = "<|return|>";

inline constexpr std::string_view kAnalysis = "analysis";
inline constexpr std::string_view kToolPrefix = "functions.";
inline constexpr ReasoningSyntax kReasoning{.open = "<|channel|>analysis<|message|>",
                                            .close = kEnd};

// The views are of the scanner's text.
struct Header {
  bool is_analysis = false;
  std::string_view tool;  // The recipient without its prefix. It is empty unless that is a tool.
};

// Reads as much of a header as there is, by the rules in scanner.h. Its parts may come in any
// order, and the last channel counts. Text without any marker is no header, and is not consumed.
// The names of `tools` are recognized even if they hold spaces.
Header ReadHeader(Scanner& in, const Tools& tools);

}  // namespace nibble::harmony

namespace nibble {

inline bool IsHarmony(const ReasoningSyntax& syntax) {
  return syntax.open == harmony::kReasoning.open;
}
inline bool IsHarmony(const ChatDialect& dialect) { return IsHarmony(dialect.reasoning); }

}  // namespace nibble
