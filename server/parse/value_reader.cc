// The structure of a value: its brackets, keys and commas.
#include "server/parse/value_reader.h"

#include <algorithm>
#include <utility>

#include "server/parse/call_reader.h"
#include "server/parse/json_text.h"

namespace nibble {

using enum Progress;

std::string_view FromPython(std::string_view literal) {
  if (literal == "True") return "true";
  if (literal == "False") return "false";
  return literal == "None" ? "null" : literal;
}

Progress ValueReader::Step(Scanner& in) {
  if (in.AtEnd()) return kUnreadable;
  if (state_ == State::kString) return InString(in);
  if (state_ == State::kBare) return InBareValue(in);
  if (Scanner::IsSpace(in.Peek())) {
    const std::string_view space = in.Take();
    if (!gemma_ && !open_.empty()) gap_ += space;
    return kGoesOn;
  }
  const bool at_marker = in.Sees(dialect_.close);
  if (in.starved()) return kGoesOn;
  if (at_marker) return state_ == State::kAfterValue ? CloseAll() : kUnreadable;
  if (state_ == State::kValue) return AtValue(in);
  if (state_ == State::kKey) return AtKey(in);
  if (state_ == State::kAfterValue) return AfterValue(in);
  if (!in.Skip(":") && !in.Skip("=")) return kUnreadable;
  gap_ += gemma_ ? ": " : ":";
  state_ = State::kValue;
  return kGoesOn;
}

bool ValueReader::ReadAll(std::string_view text) {
  bool starved = false;
  Scanner in(text, 0, Scanner::Ending::kCutOff, starved);
  Progress progress = kGoesOn;
  while (progress == kGoesOn) progress = Step(in);
  in.SkipSpace();
  ran_out_ = progress == kUnreadable && in.AtEnd();
  return progress == kDone && in.AtEnd();
}

bool ValueReader::CloseCutOff() {
  if (!ran_out_ || open_.empty() || has_conflicting_keys_) return false;
  if (state_ == State::kString && !string_.is_key) {
    json_ += '"';
  } else {
    json_.resize(whole_bytes_);
  }
  gap_.clear();
  while (!open_.empty()) CloseOne();
  return true;
}

bool ValueReader::MayHaveMisplacedKey() const {
  return !std::ranges::includes(keys_, nested_keys_);
}

Progress ValueReader::AtValue(Scanner& in) {
  const bool starts_arguments = tool_ != nullptr && open_.empty();
  if (in.SeesOneOf(starts_arguments ? "{(" : "{[")) {
    WriteGap();
    open_ += in.Take();
    if (!starts_arguments) json_ += open_.back();
    if (!in_array()) objects_.emplace_back();
    whole_bytes_ = json_.size();
    state_ = in_array() ? State::kValue : State::kKey;
    return kGoesOn;
  }
  if (in_array() && in.SeesOneOf(closers())) return AtCloser(in);
  if (starts_arguments || in.SeesOneOf(",:}])")) return kUnreadable;
  const std::string_view quote = SkipQuote(in);
  if (in.starved()) return kGoesOn;
  WriteGap();
  if (quote.empty()) {
    state_ = State::kBare;
    bare_.clear();
    bare_has_delimiter_ = false;
  } else {
    StartString(quote, /*is_key=*/false);
  }
  return kGoesOn;
}

Progress ValueReader::AtKey(Scanner& in) {
  if (in.SeesOneOf(closers())) return AtCloser(in);
  if (has_comma_ && in.Skip(",")) return kGoesOn;
  const std::string_view quote = SkipQuote(in);
  if (in.starved()) return kGoesOn;
  if (!quote.empty()) {
    WriteGap();
    StartString(quote, /*is_key=*/true);
    return kGoesOn;
  }
  const std::string_view key = Trimmed(in.TakeUntilOneOf(held() ? ":" : ":=,{}[]()<\"'\n"));
  SkipQuote(in);  // The key may lack only its opening quote.
  if (!in.SeesOneOf(":=") || key.empty() || in.starved()) return kUnreadable;
  WriteGap();
  json_ += AsJsonString(key);
  EndKey(std::string(key));
  return kGoesOn;
}

Progress ValueReader::AfterValue(Scanner& in) {
  if (in.SeesOneOf(closers())) return AtCloser(in);
  if (in.Skip(",")) {
    gap_ += gemma_ ? ", " : ",";
  } else {
    Scanner ahead = in;
    const bool lacks_comma = in_array() ? in.SeesOneOf("{[") : !SkipKey(ahead).empty();
    if (!lacks_comma || in.starved()) return kUnreadable;
    gap_ = ", ";
  }
  has_comma_ = true;
  state_ = in_array() ? State::kValue : State::kKey;
  return kGoesOn;
}

Progress ValueReader::AtCloser(Scanner& in) {
  if (in.SeesOneOf(in_array() ? "]" : open_ == "(" ? ")}" : "}")) {
    in.Take();
    return CloseOne();
  }
  // A wrong bracket has one reading only if no value follows it.
  if (!SeesOnlyClosers(in, dialect_) || in.starved()) return kUnreadable;
  return CloseAll();
}

Progress ValueReader::CloseAll() {
  if (MayHaveMisplacedKey()) return kUnreadable;
  while (!open_.empty()) CloseOne();
  return has_conflicting_keys_ ? kUnreadable : kDone;
}

Progress ValueReader::CloseOne() {
  if (has_comma_) gap_.clear();
  WriteGap();
  if (!in_arguments()) json_ += in_array() ? ']' : '}';
  if (!in_array()) objects_.pop_back();
  open_.pop_back();
  return EndValue();
}

Progress ValueReader::EndValue() {
  whole_bytes_ = json_.size();
  state_ = State::kAfterValue;
  if (!open_.empty() && !in_array()) EndMember();
  if (has_conflicting_keys_) return kUnreadable;
  return open_.empty() ? kDone : kGoesOn;
}

// A key that comes twice has one reading only if both values are the same.
void ValueReader::EndMember() {
  Object& object = objects_.back();
  const std::string_view json = json_;
  const size_t start = json.find_first_not_of(": \t\r\n", object.key_end);
  const auto [entry, is_new] = object.values.try_emplace(object.key, start, json.size() - start);
  const auto [earlier, size] = entry->second;
  has_conflicting_keys_ |= !is_new && json.substr(earlier, size) != json.substr(start);
}

void ValueReader::EndKey(std::string key) {
  state_ = State::kColon;
  objects_.back().key = key;
  objects_.back().key_end = json_.size();
  if (tool_ == nullptr) return;
  if (in_arguments()) {
    types_ = tool_->TypesOf(key).json;
    keys_.insert(std::move(key));
  } else if (tool_->Owns(key)) {
    nested_keys_.insert(std::move(key));
  }
}

void ValueReader::WriteGap() {
  json_ += gap_;
  gap_.clear();
  has_comma_ = false;
}

}  // namespace nibble
