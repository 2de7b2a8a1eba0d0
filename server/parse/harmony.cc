#include "server/parse/harmony.h"

namespace nibble::harmony {
namespace {

// Twice what the longest header has. It bounds the cost of repeating a starved step.
constexpr int kMaxParts = 12;

std::string_view TakeWord(Scanner& in) {
  return in.TakeWhile([](char c) { return c > ' ' && c <= '~' && c != '<' && c != '{'; });
}

std::string_view TakeToolName(Scanner& in, const Tools& tools) {
  const bool has_prefix = in.Skip(kToolPrefix);
  const Scanner start = in;
  TakeWord(in);
  for (const auto& [name, tool] : tools) {
    Scanner after = start;
    if (after.Skip(name) && after.SeesOneOf(" <") && after.position() > in.position()) in = after;
  }
  const std::string_view name = in.passed().substr(start.position());
  return has_prefix || (name != "assistant" && name != "user") ? name : "";
}

// A content type may lack its marker. What follows a word tells it from the start of a body whose
// <|message|> is missing.
bool SkipBareType(Scanner& in) {
  const std::string_view word = TakeWord(in);
  in.SkipSpace();
  if (word.empty()) return false;
  return in.Sees(kMessage) || in.Sees(kChannel) || in.Sees(kConstrain) || in.Sees("to=") ||
         (word == "json" && in.Sees("{")) || (in.AtEnd() && !in.AtModelsEnd());
}

}  // namespace

Header ReadHeader(Scanner& in, const Tools& tools) {
  const Scanner start = in;
  Header header;
  bool has_marker = false;
  for (int part = 0; part < kMaxParts; ++part) {
    Scanner ahead = in;
    ahead.SkipSpace();
    if (ahead.Skip(kMessage)) {
      in = ahead;
      return header;
    }
    if (ahead.Skip("to=")) {
      header.tool = TakeToolName(ahead, tools);
    } else if (const bool is_channel = ahead.Skip(kChannel);
               is_channel || ahead.Skip(kStart) || ahead.Skip(kConstrain)) {
      has_marker = true;
      ahead.SkipSpace();
      const std::string_view word = ahead.Sees("to=") ? "" : TakeWord(ahead);
      if (is_channel) header.is_analysis = word == kAnalysis;
    } else if (part == 0 || !SkipBareType(ahead)) {
      break;
    }
    in = ahead;
  }
  const bool is_cut_off = in.AtEnd() && !in.AtModelsEnd();
  if (has_marker || is_cut_off) return header;
  in = start;
  return {};
}

}  // namespace nibble::harmony
