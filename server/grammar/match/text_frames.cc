// The frames that read literals and texts.
#include <utility>

#include "server/grammar/match/stepper.h"

namespace nibble::grammar {

void LiteralFrame::Step(uint8_t byte, const CallPtr& call, Stepper& stepper) const {
  if (byte != static_cast<uint8_t>(rest[0]) || (stepper.special() && !is_marker)) return;
  if (rest.size() > 1) return stepper.Keep(LiteralFrame{rest.substr(1), is_marker, constant}, call);
  stepper.Return(call, call->records ? std::make_shared<Json>(Json{constant}) : nullptr);
}

TextFrame TextFrame::Start(const TextSet& set, Spelling spelling, SortedTexts excluded) {
  TextFrame frame{.set = &set, .spelling = spelling, .cursor = TextCursor::Start(spelling)};
  if (excluded) frame.excluded = {*excluded};
  frame.excluded_list = std::move(excluded);
  return frame;
}

Progress TextFrame::Read(uint8_t byte, bool records) {
  std::string added;
  const Progress progress = cursor.Read(byte, spelling, *set->dfa, added);
  if (progress == Progress::kRefused) return progress;
  excluded = excluded.After(added);
  if (records) text += added;
  const bool fits = progress == Progress::kOpen
                        ? cursor.CanFinish(spelling, *set, excluded)
                        : set->CanEnd(cursor.state, cursor.length, excluded);
  return fits ? progress : Progress::kRefused;
}

void TextFrame::KeepClosingTagAsText(const CallPtr& call, Stepper& stepper) const {
  TextFrame next = *this;
  next.cursor = {cursor.state, cursor.length};
  for (const char character : kXmlCloser.substr(1)) {
    next.cursor = {set->dfa->Next(next.cursor.state, character), next.cursor.length + 1};
    if (next.cursor.state == Dfa::kDead) return;
  }
  if (next.cursor.CanFinish(spelling, *set, excluded)) stepper.Keep(std::move(next), call);
}

void TextFrame::Step(uint8_t byte, const CallPtr& call, Stepper& stepper) const {
  if (opener > 0) {
    if (byte != kGemmaQuote[kGemmaQuote.size() - opener]) return;
    TextFrame next = *this;
    --next.opener;
    return stepper.Keep(std::move(next), call);
  }
  // Most bytes are refused, so they are tried on a copy that has only the cheap fields.
  TextFrame next{.set = set, .spelling = spelling, .cursor = cursor, .excluded = excluded};
  const Progress progress = next.Read(byte, call->records);
  if (progress == Progress::kRefused) return;
  if (stepper.special() && spelling != Spelling::kBytes) {
    const bool in_closer =
        progress == Progress::kClosed || next.cursor.phase >= TextCursor::kCloser;
    if (!in_closer || spelling == Spelling::kJson) return;
  }
  next.text.insert(0, text);
  next.on_own_lines = on_own_lines || (cursor.phase == TextCursor::kStart && byte == '\n');
  if (progress == Progress::kClosed) {
    // What follows a closing tag in the middle of a line decides whether it ends the string.
    if (on_own_lines && cursor.phase == TextCursor::kShortCloser && cursor.length > 0 &&
        !set->dfa->is_list() && !stepper.special()) {
      KeepClosingTagAsText(call, stepper);
    }
    if (!call->records) return stepper.Return(call, nullptr);
    return stepper.Return(call, std::make_shared<Json>(Json{Json::kString, std::move(next.text)}));
  }
  const bool may_end = !HasCloser(spelling) && next.cursor.phase == TextCursor::kWhole &&
                       set->dfa->accepts(next.cursor.state);
  // A model may leave out the closing tag of a parameter, so its string may end with any line.
  if (spelling == Spelling::kXml && byte == '\n' && next.cursor.phase == TextCursor::kCloser &&
      set->CanEnd(next.cursor.state, next.cursor.length, {})) {
    for (const Thread& waiting : call->waiting) {
      std::get<XmlFrame>(waiting.frame).ResumeUnclosed(waiting.call, stepper);
    }
  }
  if (!next.excluded.texts.empty()) next.excluded_list = excluded_list;
  stepper.Keep(std::move(next), call);
  if (may_end) stepper.Return(call, nullptr);
}

}  // namespace nibble::grammar
