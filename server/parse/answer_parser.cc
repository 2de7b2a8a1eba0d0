#include "server/parse/answer_parser.h"

#include <algorithm>
#include <utility>

#include "server/parse/json_text.h"
#include "server/parse/messages.h"

namespace nibble {
namespace {

void AddRange(ByteRange range, std::vector<ByteRange>& ranges) {
  if (!ranges.empty() && ranges.back().end == range.begin) {
    ranges.back().end = range.end;
  } else if (range.begin < range.end) {
    ranges.push_back(range);
  }
}

}  // namespace

AnswerParser::AnswerParser(const AnswerForm& form)
    : form_(form),
      dialect_(form.dialect),
      is_value_(form.kind == AnswerForm::Kind::kValue),
      state_(form.in_reasoning                 ? State::kReasoning
             : form.in_text                    ? State::kText
             : dialect_.messages != nullptr    ? State::kHeader
             : dialect_.reasoning.open.empty() ? State::kText
                                               : State::kStart),
      spelled_markers_are_text_(form.has_special_header),
      calls_(form) {}

void AnswerParser::Push(std::string_view text, AnswerParts& out) {
  input_ += text;
  Run(out);
}

void AnswerParser::PushControl(std::string_view spelling, AnswerParts& out) {
  if (!spelling.empty()) controls_.push_back({input_.size(), input_.size() + spelling.size()});
  Push(spelling, out);
}

void AnswerParser::Finish(AnswerParts& out, bool cut_off) {
  ending_ = cut_off ? Scanner::Ending::kCutOff : Scanner::Ending::kByModel;
  Run(out);
  // Qwen3.5 at times makes its calls without closing its reasoning first.
  if (draft_ && !cut_off && DraftIsOnlyCalls()) {
    position_ = *std::exchange(draft_, std::nullopt);
    state_ = State::kText;
    Run(out);
  }
  ReleaseDraft(input_.size(), out);
  if (!has_calls()) WriteText({}, out);
}

void AnswerParser::Run(AnswerParts& out) {
  bool starved = false;
  while (!over() && (position_ < input_.size() || in_call())) {
    Scanner in = Resume(starved);
    if (state_ == State::kStart) {
      AtStart(in);
    } else if (state_ == State::kHeader) {
      AtHeader(in);
    } else if (state_ == State::kLabel) {
      AtLabel(in);
    } else if (state_ == State::kReasoning) {
      InReasoning(in, out);
    } else if (state_ == State::kText) {
      InText(in, out);
    } else {
      InCall(in, out);
    }
    if (starved) break;
    position_ = in.position();
  }
  calls_.Flush(out);
}

Scanner AnswerParser::Resume(bool& starved) const {
  // A call is never starved at such a token, so no other can have come after it.
  if (dialect_.messages != nullptr && in_call() && !controls_.empty() &&
      controls_.back().begin >= position_) {
    const size_t end = controls_.back().begin;
    const std::string_view input = input_;
    Scanner token(input.substr(0, controls_.back().end), end, Scanner::Ending::kByModel, starved);
    if (SkipEndOfMessage(token, dialect_)) {
      return {input.substr(0, end), position_, Scanner::Ending::kByModel, starved};
    }
  }
  return {input_, position_, ending_, starved};
}

void AnswerParser::AtStart(Scanner& in) {
  Scanner ahead = in;
  if (!is_value_) ahead.SkipSpace();
  const bool reasons = ahead.Skip(dialect_.reasoning.open);
  if (in.starved()) return;
  if (reasons) in = ahead;
  state_ = reasons ? State::kLabel : State::kText;
}

void AnswerParser::AtHeader(Scanner& in) {
  const size_t start = in.position();
  const MessageHeader header = ReadHeader(in, *dialect_.messages, form_.tools);
  if (in.starved()) return;
  const size_t body = in.position();
  const bool is_whole = in.passed().substr(start).ends_with(kMessageBody);
  // A model that writes its headers with special tokens only quotes a marker that it spells out,
  // perhaps from a caller's text. The grammar of a value or a forced call takes both as markers.
  spelled_markers_are_text_ =
      form_.kind == AnswerForm::Kind::kFree && is_whole && IsControlAt(body - kMessageBody.size());
  in_broken_call_ = false;
  calls_.Open(/*marked=*/true);
  if (!form_.tools.empty() && !header.tool.empty() &&
      calls_.SetName(header.tool, /*seen_by_grammar=*/is_whole)) {
    call_start_ = body;
    state_ = State::kOpenedCall;
  } else {
    state_ = header.is_reasoning ? State::kReasoning : State::kText;
  }
}

void AnswerParser::AtLabel(Scanner& in) {
  in.Skip(dialect_.reasoning.label);
  if (!in.starved()) state_ = State::kReasoning;
}

void AnswerParser::InReasoning(Scanner& in, AnswerParts& out) {
  if (TryEndMessage(in)) return;
  const size_t start = in.position();
  const bool closes = dialect_.messages == nullptr && in.Skip(dialect_.reasoning.close);
  const bool drafts = !closes && !draft_ && !form_.tools.empty() &&
                      form_.kind == AnswerForm::Kind::kFree && in.Sees(dialect_.open);
  if (in.starved()) return;
  if (closes) {
    ReleaseDraft(start, out);
    EndThought();
    drops_spaces_ = !has_text_;
    gap_left_ = form_.gap_bytes;
    state_ = State::kText;
    return;
  }
  if (drafts) draft_ = start;
  if (draft_) {
    in.Take();
  } else if (Scanner::IsSpace(in.Peek())) {
    reasoning_spaces_ += in.Take();
  } else if (!SkipControl(in)) {
    WriteReasoning(in.Take(), out);
  }
}

void AnswerParser::InText(Scanner& in, AnswerParts& out) {
  const size_t start = in.position();
  if (TryEndMessage(in) || TryOpenCall(in) || in.starved()) return;
  if ((follows_call_ || form_.hides_markers) && in.Skip(dialect_.close)) {
    // The white space inside the markers is no text.
    if (!spaces_.empty() && spaces_.back().end == start) spaces_.pop_back();
    return;
  }
  if (form_.hides_markers && SkipOpeningMarker(in)) return;
  const bool ends_broken_call = in_broken_call_ && in.Skip(dialect_.close);
  const bool reasons = !ends_broken_call && dialect_.reasoning.recurs && !is_value_ &&
                       in.Skip(dialect_.reasoning.open);
  if (in.starved()) return;
  if (reasons) {
    state_ = State::kLabel;
    return;
  }
  if (ends_broken_call) {
    in_broken_call_ = false;
    return WriteText({start, in.position()}, out);
  }
  if (!in_broken_call_ && SkipControl(in)) return;

  const char byte = in.Take()[0];
  if (is_value_ && !has_calls()) {
    if (byte == '\n' && !has_text_ && gap_left_-- > 0) return;
  } else if (Scanner::IsSpace(byte)) {
    if (drops_spaces_) return;
    // White space before a call is dropped, unless more text follows.
    if (!form_.tools.empty()) return AddRange({start, in.position()}, spaces_);
  }
  WriteText({start, in.position()}, out);
}

bool AnswerParser::TryEndMessage(Scanner& in) {
  // A formatted value lasts to the end of the answer, and may spell any marker.
  const bool in_value = is_value_ && state_ == State::kText && !has_calls();
  if (dialect_.messages == nullptr || in_value) return false;
  if (spelled_markers_are_text_ && !IsControlAt(in.position())) return false;
  const bool ends = SkipEndOfMessage(in, dialect_);
  if (in.starved()) return true;
  if (!ends) return false;
  EndThought();
  state_ = State::kHeader;
  return true;
}

void AnswerParser::EndThought() {
  reasoning_spaces_.clear();
  thought_has_begun_ = false;
}

bool AnswerParser::TryOpenCall(Scanner& in) {
  // A string inside a formatted value may spell the marker.
  if (form_.tools.empty() || (is_value_ && has_text_)) return false;
  const size_t start = in.position();
  const auto sees = [&in](std::string_view text) { return in.Sees(text); };
  const bool marked = SkipOpeningMarker(in);
  const bool unmarked = !marked && !is_value_ && !in_broken_call_ &&
                        (sees(dialect_.inner_open) ||
                         (!has_text_ && std::ranges::any_of(dialect_.unmarked_starts, sees)));
  if (in.starved() || !(marked || unmarked)) return false;
  calls_.Open(marked);
  call_start_ = start;
  in_broken_call_ = false;
  state_ = State::kOpenedCall;
  return true;
}

void AnswerParser::InCall(Scanner& in, AnswerParts& out) {
  if (state_ == State::kOpenedCall) {
    in.SkipSpace();
    if (SkipOpeningMarker(in)) return;  // The marker is doubled.
    const char first = in.Peek();
    if (in.starved()) return;
    reader_ = dialect_.new_reader(first, calls_);
    state_ = State::kCall;
    return;
  }

  const Scanner before = in;
  const int calls_before = calls_.whole_calls();
  const Progress progress = reader_->Step(in);
  if (in.starved()) return;
  if (calls_.whole_calls() > calls_before) {
    call_start_ = in.position();
    follows_call_ = true;
    if (!has_text_) {
      spaces_.clear();
      drops_spaces_ = true;
    }
    // The white space after a call separates the text before it from any text after it.
    const size_t end = in.passed().find_last_not_of(" \n\t\r") + 1;
    if (has_text_ && progress == Progress::kDone) AddRange({end, in.position()}, spaces_);
  }
  if (progress == Progress::kGoesOn) return;
  state_ = State::kText;
  if (progress == Progress::kDone) return;

  // What was read is not searched again, since a call inside a broken call's value is not meant.
  // At least one byte is passed, so that the same call is not tried for ever.
  in = before;
  if (in.position() == call_start_) in.Take();
  WriteText({call_start_, in.position()}, out);
  in_broken_call_ = calls_.marked() && !dialect_.close.empty();
}

bool AnswerParser::SkipOpeningMarker(Scanner& in) const {
  return in.Skip(dialect_.open) || in.Skip(dialect_.other_open);
}

bool AnswerParser::SkipControl(Scanner& in) {
  if (!IsControlAt(in.position())) return false;
  while (in.position() < controls_.front().end) in.Take();
  return true;
}

bool AnswerParser::IsControlAt(size_t position) {
  while (!controls_.empty() && controls_.front().begin < position) controls_.pop_front();
  return !controls_.empty() && controls_.front().begin == position;
}

void AnswerParser::WriteText(ByteRange range, AnswerParts& out) {
  AddRange(range, spaces_);
  for (const ByteRange& part : spaces_) {
    out.text.append(input_, part.begin, part.end - part.begin);
    AddRange(part, out.text_sources);
  }
  spaces_.clear();
  has_text_ = true;
  drops_spaces_ = follows_call_ = false;
}

void AnswerParser::WriteReasoning(std::string_view text, AnswerParts& out) {
  if (!std::exchange(thought_has_begun_, true))
    reasoning_spaces_.assign(has_reasoning_ ? 1 : 0, '\n');
  out.reasoning.append(reasoning_spaces_).append(text);
  reasoning_spaces_.clear();
  has_reasoning_ = true;
}

void AnswerParser::ReleaseDraft(size_t end, AnswerParts& out) {
  if (!draft_) return;
  WriteReasoning(Trimmed(std::string_view(input_).substr(*draft_, end - *draft_)), out);
  draft_.reset();
}

bool AnswerParser::DraftIsOnlyCalls() const {
  AnswerParser trial(form_);
  trial.state_ = State::kText;
  trial.ending_ = ending_;
  AnswerParts parts;
  trial.Push(std::string_view(input_).substr(*draft_), parts);
  return trial.has_calls() && parts.text.empty() && trial.state_ == State::kText;
}

}  // namespace nibble
