#include "server/parse/answer_parser.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/strings/ascii.h"
#include "server/parse/calls.h"

namespace nibble {

AnswerParser::AnswerParser(const AnswerForm& form)
    : form_(form),
      calls_(form.tools.empty() ? CallSyntax() : form.syntax.calls),
      state_(form.in_reasoning                    ? State::kReasoning
             : form.syntax.reasoning.open.empty() ? State::kText
                                                  : State::kStart),
      drops_spaces_(form.in_reasoning) {}

void AnswerParser::Push(std::string_view text, AnswerParts& out) {
  if (state_ == State::kText && form_.tools.empty() && has_text_ && spaces_.empty()) {
    out.text += text;
    return;
  }
  for (const char byte : text) PushByte(byte, out);
}

void AnswerParser::PushControl(std::string_view spelling, AnswerParts& out) {
  if (!calls_.token.empty() && spelling == calls_.token) spelling = calls_.open;
  const bool counts = state_ == State::kCall || spelling == Marker() ||
                      (state_ == State::kStart && spelling == calls_.open) ||
                      (state_ == State::kLabel && spelling == form_.syntax.reasoning.close);
  if (counts) Push(spelling, out);
}

void AnswerParser::Finish(AnswerParts& out, bool cut_off) {
  while (matched_ > 0) GiveUpMarker(out);
  if (!draft_.empty()) cut_off ? ReleaseDraft(out) : FinishDraft(out);
  // Models often leave out the last marker.
  if (state_ == State::kCall && !EndUnfinishedArray(out)) EndCall(0, out);
  if (state_ != State::kReasoning && !has_calls_) Write("", out);
}

std::string_view AnswerParser::Marker() const {
  switch (state_) {
    case State::kStart:
      return form_.syntax.reasoning.open;
    case State::kLabel:
      return form_.syntax.reasoning.label;
    case State::kReasoning:
      return form_.syntax.reasoning.close;
    case State::kText:
      // A string of a formatted value may spell the marker.
      return form_.exact && has_text_ && !has_calls_ ? "" : calls_.open;
    default:
      return calls_.close;
  }
}

void AnswerParser::PushByte(char byte, AnswerParts& out) {
  if (state_ == State::kCall) return PushToCall(byte, out);
  const std::string_view marker = Marker();
  if (!marker.empty() && byte == marker[matched_]) {
    if (++matched_ == marker.size()) PassMarker(out);
    return;
  }

  const bool is_space = absl::ascii_isspace(byte);
  const bool may_pad = state_ == State::kStart && is_space && !form_.exact;
  if (matched_ > 0 || state_ == State::kLabel || (state_ == State::kStart && !may_pad)) {
    GiveUpMarker(out);
    return PushByte(byte, out);
  }
  if (state_ == State::kText && !calls_.bare.empty() && !has_text_) {
    if (byte == ';' && has_calls_) return;  // Llama 3 puts it between calls.
    if (calls_.bare.find(byte) != std::string_view::npos) {
      StartCall("");
      return PushToCall(byte, out);
    }
  }
  if (is_space && MayDrop(byte)) {
    spaces_ += byte;
  } else {
    Write({&byte, 1}, out);
  }
}

bool AnswerParser::MayDrop(char space) const {
  if (state_ != State::kText || has_calls_) return true;
  // A grammar allows only line breaks between the reasoning and its value.
  if (form_.exact) return drops_spaces_ && space == '\n';
  return drops_spaces_ || !form_.tools.empty();
}

void AnswerParser::PushToCall(char byte, AnswerParts& out) {
  call_ += byte;
  if (body_first_ == 0 && !absl::ascii_isspace(byte)) body_first_ = byte;
  if (calls_.close.empty() || body_first_ == '{' || body_first_ == '[') nesting_.Push(byte);
  if (body_first_ == '[' && byte == '}' && !nesting_.in_string() && nesting_.depth() == 1) {
    items_end_ = call_.size();
  }
  if (calls_.close.empty()) {
    // The brackets of Mistral's f[ARGS]{...} end nothing.
    const char last = body_first_ == '[' ? ']' : '}';
    if (byte == last && !nesting_.in_string() && nesting_.depth() <= 0) EndCall(0, out);
    return;
  }

  const std::string_view body = std::string_view(call_).substr(body_start_);
  if (body_first_ == '<' && body.ends_with("<parameter=")) in_xml_value_ = true;
  if (body.ends_with("</parameter>") || body.ends_with("</function>")) in_xml_value_ = false;
  if (nesting_.in_string() || in_xml_value_) return;
  if (body.ends_with(calls_.close)) EndCall(calls_.close.size(), out);
}

void AnswerParser::PassMarker(AnswerParts& out) {
  matched_ = 0;
  if (state_ == State::kText) return StartCall(calls_.open);
  ReleaseDraft(out);
  spaces_.clear();
  drops_spaces_ = true;
  if (state_ == State::kStart) {
    state_ = State::kLabel;
  } else {
    state_ = state_ == State::kLabel ? State::kReasoning : State::kText;
  }
}

void AnswerParser::GiveUpMarker(AnswerParts& out) {
  const std::string_view held = Marker().substr(0, std::exchange(matched_, 0));
  if (state_ != State::kStart && state_ != State::kLabel) return Write(held, out);
  state_ = state_ == State::kStart ? State::kText : State::kReasoning;
  Push(held, out);  // It may begin the next state's marker.
}

void AnswerParser::StartCall(std::string_view marker) {
  state_ = State::kCall;
  call_ = marker;
  body_start_ = marker.size();
  body_first_ = 0;
  items_end_ = 0;
  nesting_ = {};
  in_xml_value_ = false;
}

void AnswerParser::EndCall(size_t close_bytes, AnswerParts& out) {
  state_ = State::kText;
  const size_t body_bytes = call_.size() - body_start_ - close_bytes;
  std::vector<ToolCall> calls =
      ReadCalls(std::string_view(call_).substr(body_start_, body_bytes), form_.tools);
  calls.empty() ? Write(call_, out) : AddCalls(std::move(calls), out);
}

bool AnswerParser::EndUnfinishedArray(AnswerParts& out) {
  if (items_end_ == 0 || nesting_.depth() <= 0) return false;
  std::vector<ToolCall> calls =
      ReadCalls(call_.substr(body_start_, items_end_ - body_start_) + "]", form_.tools);
  if (calls.empty()) return false;
  state_ = State::kText;
  AddCalls(std::move(calls), out);
  const size_t rest = call_.find_first_not_of(", \n", items_end_);
  if (rest != std::string::npos) Write(std::string_view(call_).substr(rest), out);
  return true;
}

void AnswerParser::AddCalls(std::vector<ToolCall> calls, AnswerParts& out) {
  std::ranges::move(calls, std::back_inserter(out.tool_calls));
  has_calls_ = true;
  if (!has_text_) drops_spaces_ = true;
}

void AnswerParser::Write(std::string_view text, AnswerParts& out) {
  if (std::exchange(drops_spaces_, false)) spaces_.clear();
  if (state_ == State::kReasoning) {
    WriteReasoning(text, out);
  } else {
    out.text.append(spaces_).append(text);
    has_text_ = true;
  }
  spaces_.clear();
}

void AnswerParser::WriteReasoning(std::string_view text, AnswerParts& out) {
  const std::string_view open = form_.exact ? "" : calls_.open;
  if (!draft_.empty()) {
    const bool goes_on = draft_.size() >= open.size() ||
                         (spaces_.empty() && open.substr(draft_.size()).starts_with(text));
    if (goes_on) {
      draft_.append(spaces_).append(text);
      return;
    }
    ReleaseDraft(out);
  }
  if (!text.empty() && open.starts_with(text)) {
    draft_gap_ = spaces_;
    draft_ = text;
  } else {
    out.reasoning.append(spaces_).append(text);
  }
}

void AnswerParser::ReleaseDraft(AnswerParts& out) {
  out.reasoning.append(draft_gap_).append(draft_);
  draft_gap_.clear();
  draft_.clear();
}

// Qwen3.5 at times makes its calls without closing its reasoning first.
void AnswerParser::FinishDraft(AnswerParts& out) {
  AnswerParser parser(form_);
  parser.state_ = State::kText;
  AnswerParts parts;
  parser.Push(draft_, parts);
  parser.Finish(parts);
  if (!parts.text.empty()) return ReleaseDraft(out);
  draft_gap_.clear();
  draft_.clear();
  AddCalls(std::move(parts.tool_calls), out);
}

}  // namespace nibble
