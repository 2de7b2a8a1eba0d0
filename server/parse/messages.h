// Dialects in which an answer is a series of messages. Each begins with <|start|>assistant and has
// a header, which says what its body is. In Harmony:
//
//   <|channel|>analysis<|message|>REASONING<|end|>
//   <|channel|>commentary<|message|>TEXT<|end|>
//   <|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS<|call|>
//   <|channel|>final<|message|>TEXT<|return|>
//
// In Muse Glimmer's dialect, where text and calls end with <|eot|> if no message follows:
//
//    to=self<|message|>REASONING<|eom|>
//    to=user<|message|>TEXT<|eom|>
//    to=NAME<|message|>CALLS<|eom|>
//
// The prompt ends with the first <|start|>assistant, so an answer begins inside a header. See
// docs/chat.md for the variations.
#pragma once

#include <array>
#include <string_view>

#include "server/parse/dialect.h"
#include "server/parse/scanner.h"
#include "server/parse/tools.h"

namespace nibble {

inline constexpr std::string_view kMessageStart = "<|start|>";
inline constexpr std::string_view kMessageBody = "<|message|>";

// How a dialect writes headers. The dialect's `reasoning.open` is the usual header of reasoning,
// and its `reasoning.close` ends any message that another follows.
struct MessageSyntax {
  // The markers before a channel's name and before a content type, if the dialect has them.
  std::string_view channel;
  std::string_view type;
  // One of these two makes a body reasoning.
  std::string_view reasoning_channel;
  std::string_view reasoning_recipient;
  // The shortest header of text, up to kMessageBody.
  std::string_view text_header;
  std::string_view tool_prefix;
  std::array<std::string_view, 2> speakers;  // The recipients that are no tools.
  bool call_ends_answer = false;

  // The grammars of the headers of text: one that another message may follow, and the answer's own.
  Grammar (*aside_header)(const MessageSyntax& syntax) = nullptr;
  Grammar (*final_header)(const MessageSyntax& syntax) = nullptr;
};

// The views are of the scanner's text.
struct MessageHeader {
  bool is_reasoning = false;
  std::string_view tool;  // The recipient without its prefix. It is empty unless that is a tool.
};

// Reads as much of a header as there is, by the rules in scanner.h. Its parts may come in any
// order, and the last channel counts. Text without any marker is no header, and is not consumed.
// The names of `tools` are recognized even if they hold spaces.
MessageHeader ReadHeader(Scanner& in, const MessageSyntax& syntax, const Tools& tools);

// Whether a body ends here, and if so skips its closing marker. The next header may come without
// one.
bool SkipEndOfMessage(Scanner& in, const ChatDialect& dialect);

// The same without skipping, and also true where the model has ended its answer.
inline bool SeesEndOfMessage(Scanner in, const ChatDialect& dialect) {
  return in.AtModelsEnd() || SkipEndOfMessage(in, dialect);
}

// Refuses a tool whose calls would have the header of reasoning or text.
absl::Status CheckRecipients(const MessageSyntax& syntax, const Tools& tools);

}  // namespace nibble
