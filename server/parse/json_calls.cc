// Calls that are JSON objects with a name and arguments, alone or in a list.
#include <algorithm>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "server/parse/call_grammar.h"
#include "server/parse/call_reader.h"
#include "server/parse/json_text.h"
#include "server/parse/value_reader.h"

namespace nibble {
namespace {

using enum Progress;

constexpr std::string_view kFence = "```";

class JsonCallReader final : public CallReader {
 public:
  explicit JsonCallReader(CallWriter& writer) : writer_(writer), dialect_(writer.dialect()) {}

  Progress Step(Scanner& in) override {
    if (state_ == State::kStart) return AtStart(in);
    if (state_ == State::kKey) return AtKey(in);
    if (state_ == State::kAfterCall) return AfterCall(in);
    const Progress progress = (call_.member == Member::kArguments ? arguments_ : value_)->Step(in);
    if (progress != kDone || in.starved()) return progress;
    state_ = State::kKey;
    return EndMember(in) ? kGoesOn : kUnreadable;
  }

 private:
  enum class State { kStart, kKey, kValue, kAfterCall };
  enum class Member {
    kName,
    kArguments,
    kQuotedArguments,  // A string of JSON, as in OpenAI's API.
    kStrayArgument,    // One of the tool's own keys, outside the braces of the arguments.
    kOther,
  };

  // What is known of the object that is being read.
  struct Call {
    Member member = Member::kOther;
    std::string key;
    bool has_arguments = false;
    // No marker opens the call, so the grammar holds it only if its arguments come next.
    bool awaits_held_arguments = false;
    std::set<std::string> stray_keys, other_keys;
  };

  // Whether the text is meant as a call, whatever it turns out to hold.
  bool certain() const {
    return writer_.marked() || writer_.form().kind == AnswerForm::Kind::kCalls;
  }

  Progress AtStart(Scanner& in) {
    const bool fenced = in.Skip(kFence);
    if (fenced) in.TakeWhile([](char c) { return absl::ascii_isalpha(c) || c == '_'; });
    in.SkipSpace();
    in.Skip("[");
    in.SkipSpace();
    if (!in.Skip("{") || in.starved()) return kUnreadable;
    fenced_ |= fenced;
    state_ = State::kKey;
    return kGoesOn;
  }

  Progress AtKey(Scanner& in) {
    in.SkipSpace();
    const bool has_comma = in.Skip(",");
    in.SkipSpace();
    const bool has_brace = in.Skip("}");
    if (has_brace || (!has_comma && SeesOnlyClosers(in, dialect_))) {
      if (in.starved()) return kGoesOn;
      if (!has_brace && (!arguments_ || arguments_->MayHaveMisplacedKey())) return kUnreadable;
      state_ = State::kAfterCall;
      return kGoesOn;
    }
    const auto is_quote = [](char c) { return c == '"' || c == '\''; };
    in.TakeWhile(is_quote);
    const std::string_view key = in.TakeUntilOneOf("\"':,{}[]<\\ \n");
    in.TakeWhile(is_quote);
    in.SkipSpace();
    if (key.empty() || !in.Skip(":")) return kUnreadable;
    in.SkipSpace();
    const char first = in.Peek();
    if (in.starved()) return kGoesOn;
    return StartMember(key, first) ? kGoesOn : kUnreadable;
  }

  bool StartMember(std::string_view key, char first) {
    const Tool& tool = writer_.tool();
    const bool is_arguments =
        key == "arguments" || key == "parameters" ||
        ((key == "args" || key == "input" || key == "params") && !tool.Owns(key) && certain());
    call_.key = key;
    if (std::exchange(call_.awaits_held_arguments, false) && key != "arguments" &&
        key != "parameters") {
      return false;
    }
    if (!writer_.has_name() && (key == "name" || (key == "function" && first == '"'))) {
      call_.member = Member::kName;
    } else if (is_arguments) {
      if (std::exchange(call_.has_arguments, true) || !call_.stray_keys.empty()) return false;
      call_.member = first == '{' ? Member::kArguments : Member::kQuotedArguments;
      arguments_.emplace(ValueReader::Notation::kJson, dialect_, &tool, writer_.arguments());
      if (writer_.is_listed() && dialect_.markers_are_optional) writer_.Announce();
    } else if (key == "id" || key == "type" || key == "index") {
      call_.member = Member::kOther;
    } else if (tool.Owns(key) && (certain() || call_.has_arguments)) {
      call_.member = Member::kStrayArgument;
    } else if (certain() && key != "name") {
      call_.member = Member::kOther;
    } else {
      return false;
    }
    text_.clear();
    value_.emplace(ValueReader::Notation::kJson, dialect_, nullptr, text_);
    state_ = State::kValue;
    return true;
  }

  bool EndMember(const Scanner& in) {
    const std::optional<std::string> string = IsJson(text_) ? JsonString(text_) : std::nullopt;
    switch (call_.member) {
      case Member::kName:
        if (!string || !writer_.SetName(*string, SeenByGrammar(in, *string))) return false;
        call_.awaits_held_arguments = writer_.tool().held && dialect_.markers_are_optional &&
                                      writer_.form().kind == AnswerForm::Kind::kFree;
        if (certain()) writer_.Announce();
        return true;
      case Member::kArguments:
        return true;
      case Member::kQuotedArguments:
        return text_ == "null" || (string && (string->empty() || arguments_->ReadAll(*string)));
      case Member::kStrayArgument:
        if (arguments_ && arguments_->Has(call_.key)) return false;
        writer_.AddKey(call_.key);
        writer_.arguments() += text_;
        return call_.stray_keys.insert(call_.key).second;
      case Member::kOther:
        call_.other_keys.insert(call_.key);
        return certain() || call_.key != "type" || string == "function";
    }
    return false;
  }

  bool SeenByGrammar(const Scanner& in, const std::string& name) const {
    if (call_.has_arguments) return false;
    if (!dialect_.markers_are_optional) {
      return writer_.marked() && (is_first_ || dialect_.call_grammar == JsonArrayCallGrammar);
    }
    const auto was_written = [&](const std::string& text) { return in.passed().ends_with(text); };
    return std::ranges::any_of(NameMembers(name), was_written);
  }

  // Whether the call is complete, with no member ignored that may be meant as an argument.
  bool IsSound() const {
    const Tool& tool = writer_.tool();
    const auto may_be_argument = [&](const std::string& key) {
      const bool is_usual = key == "id" || key == "type" || key == "index";
      if (is_usual) return !call_.has_arguments && tool.Owns(key);
      return !call_.has_arguments || tool.Owns(key) || tool.types.empty();
    };
    if (call_.awaits_held_arguments) return false;
    // An answer such as {"name": "Ada"} is data.
    if (!certain() && !writer_.is_listed() && !call_.has_arguments) return false;
    return writer_.has_name() && std::ranges::none_of(call_.other_keys, may_be_argument);
  }

  Progress AfterCall(Scanner& in) {
    SkipClosers(in);
    const bool list_ended = Trimmed(in.passed()).ends_with(']');
    Scanner ahead = in;
    const bool has_separator = ahead.Skip(",") || ahead.Skip(";");
    ahead.SkipSpace();
    // More members after the last brace mean that a brace came too early.
    if (ahead.SeesOneOf("\"'")) return kUnreadable;
    const bool has_next = !list_ended && ahead.Peek() == '{';
    if (has_separator && !has_next) SkipClosers(ahead);
    if (has_next || has_separator) in = ahead;
    if (fenced_) in.Skip(kFence);
    const bool is_call = certain() || dialect_.markers_are_optional || in.Sees(dialect_.close);
    if (in.starved() || !is_call || !IsSound()) return kUnreadable;

    writer_.End();
    if (!has_next) return kDone;
    is_first_ = false;
    call_ = {};
    arguments_.reset();
    state_ = State::kStart;
    return kGoesOn;
  }

  CallWriter& writer_;
  const ChatDialect& dialect_;
  State state_ = State::kStart;
  bool fenced_ = false;   // The calls stand in a Markdown code block.
  bool is_first_ = true;  // No call has been read under this marker yet.
  Call call_;
  std::optional<ValueReader> arguments_;  // Writes into the call.
  std::optional<ValueReader> value_;      // Writes any other member's value into `text_`.
  std::string text_;
};

}  // namespace

std::unique_ptr<CallReader> NewJsonReader(CallWriter& writer) {
  return std::make_unique<JsonCallReader>(writer);
}

}  // namespace nibble
