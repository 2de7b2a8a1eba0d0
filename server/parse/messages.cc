#include "server/parse/messages.h"

#include <algorithm>

namespace nibble {
namespace {

// Twice what the longest header has. It bounds the cost of repeating a starved step.
constexpr int kMaxParts = 12;

std::string_view TakeWord(Scanner& in) {
  return in.TakeWhile([](char c) { return c > ' ' && c <= '~' && c != '<' && c != '{'; });
}

void ReadRecipient(Scanner& in, const MessageSyntax& syntax, const Tools& tools,
                   MessageHeader& header) {
  const bool has_prefix = in.Skip(syntax.tool_prefix);
  const Scanner start = in;
  TakeWord(in);
  for (const auto& [name, tool] : tools) {
    Scanner after = start;
    if (after.Skip(name) && after.SeesOneOf(" <") && after.position() > in.position()) in = after;
  }
  const std::string_view name = in.passed().substr(start.position());
  header.tool = has_prefix || std::ranges::count(syntax.speakers, name) == 0 ? name : "";
  if (!syntax.reasoning_recipient.empty()) header.is_reasoning = name == syntax.reasoning_recipient;
}

// A content type may lack its marker. What follows a word tells it from the start of a body whose
// <|message|> is missing.
bool SkipBareType(Scanner& in, const MessageSyntax& syntax) {
  const std::string_view word = TakeWord(in);
  in.SkipSpace();
  if (word.empty()) return false;
  return in.Sees(kMessageBody) || in.Sees(syntax.channel) || in.Sees(syntax.type) ||
         in.Sees("to=") || (word == "json" && in.Sees("{")) || (in.AtEnd() && !in.AtModelsEnd());
}

}  // namespace

MessageHeader ReadHeader(Scanner& in, const MessageSyntax& syntax, const Tools& tools) {
  const Scanner start = in;
  MessageHeader header;
  bool has_marker = false;
  for (int part = 0; part < kMaxParts; ++part) {
    Scanner ahead = in;
    ahead.SkipSpace();
    if (ahead.Skip(kMessageBody)) {
      in = ahead;
      return header;
    }
    if (ahead.Skip("to=")) {
      ReadRecipient(ahead, syntax, tools, header);
    } else if (const bool is_channel = ahead.Skip(syntax.channel);
               is_channel || ahead.Skip(kMessageStart) || ahead.Skip(syntax.type)) {
      has_marker = true;
      ahead.SkipSpace();
      const std::string_view word = ahead.Sees("to=") ? "" : TakeWord(ahead);
      if (is_channel) header.is_reasoning = word == syntax.reasoning_channel;
    } else if (part == 0 || syntax.type.empty() || !SkipBareType(ahead, syntax)) {
      break;
    }
    in = ahead;
  }
  // A limit may also cut a header off between its parts.
  Scanner rest = in;
  rest.SkipSpace();
  if (!rest.Skip("to")) rest.Skip("t");
  const bool is_cut_off = rest.AtEnd() && !rest.AtModelsEnd();
  if (is_cut_off) in = rest;
  if (has_marker || is_cut_off) return header;
  in = start;
  return {};
}

bool SkipEndOfMessage(Scanner& in, const ChatDialect& dialect) {
  return in.Skip(dialect.reasoning.close) || in.Skip(dialect.ends_of_turn[0]) ||
         in.Skip(dialect.ends_of_turn[1]) || in.Sees(kMessageStart) ||
         in.Sees(dialect.messages->channel);
}

absl::Status CheckRecipients(const MessageSyntax& syntax, const Tools& tools) {
  for (const std::string_view speaker : syntax.speakers) {
    if (!syntax.tool_prefix.empty() || !tools.contains(speaker)) continue;
    return Invalid("a tool cannot be called \"", Text(speaker),
                   "\", since this model's messages to that name are no calls");
  }
  return absl::OkStatus();
}

}  // namespace nibble
