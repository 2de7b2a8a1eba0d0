// Calls in Muse Glimmer's tags. Nothing in a value is escaped or trimmed, so a closing tag inside
// one counts only if the call goes on after it, and if no tag in the value itself pairs with it.
#include <string>
#include <utility>

#include "server/parse/atem.h"
#include "server/parse/call_reader.h"
#include "server/parse/messages.h"
#include "server/parse/parameter_writer.h"

namespace nibble {
namespace {

using enum Progress;

// Skips an opening tag and returns the name in it, or nothing if the tag does not come next.
std::string_view SkipOpeningTag(Scanner& in, std::string_view tag) {
  if (!in.Skip(tag)) return {};
  const std::string_view name = in.TakeUntilOneOf("\"\n");
  return in.Skip(atem::kEndOfName) ? name : "";
}

// Skips what may stand before a call's own tag.
void SkipToInvoke(Scanner& in) {
  for (const std::string_view tag : {atem::kCloseCalls, atem::kCalls, atem::kCalls}) {
    in.SkipSpace();
    in.Skip(tag);
  }
  in.SkipSpace();
}

class AtemCallReader final : public CallReader {
 public:
  explicit AtemCallReader(CallWriter& writer)
      : writer_(writer), parameters_(writer), recipient_(writer.name()) {}

  Progress Step(Scanner& in) override {
    if (!in_call_) return AtInvoke(in);
    return in_value_ ? InValue(in) : BetweenParameters(in);
  }

 private:
  // The parameter that is being read.
  struct Value {
    std::string text;
    int open_parameters = 0;  // The tags that the value itself has opened and not closed.
    bool is_json = false;     // A grammar has held it to JSON.
    bool in_json_string = false;
    bool is_escaped = false;  // Its next byte follows a backslash.
  };

  // The tag names the tool. The header's recipient may be only its namespace.
  Progress AtInvoke(Scanner& in) {
    const bool is_empty = writer_.is_listed() && SeesEndOfMessage(in, writer_.dialect());
    if (in.starved()) return kGoesOn;
    if (is_empty) {
      writer_.End();
      return kDone;
    }
    SkipToInvoke(in);
    const bool names_recipient =
        !recipient_.empty() &&
        in.Skip(absl::StrCat(Text(atem::kInvoke), recipient_, Text(atem::kEndOfName)));
    const std::string_view name = names_recipient ? recipient_ : SkipOpeningTag(in, atem::kInvoke);
    if (in.starved()) return kGoesOn;
    writer_.Open(/*marked=*/true);
    // A grammar holds only the first call of a message, and chooses its schema by the header.
    if (!writer_.SetName(name, /*seen_by_grammar=*/names_recipient)) return kUnreadable;
    writer_.Announce();
    recipient_.clear();
    parameters_.Clear();
    in_call_ = true;
    return kGoesOn;
  }

  Progress BetweenParameters(Scanner& in) {
    in.SkipSpace();
    if (in.Skip(atem::kCloseParameter)) return kGoesOn;
    if (in.Skip(atem::kCloseInvoke) || SeesEndOfCall(in)) return EndCall(in);
    const std::string_view key = SkipOpeningTag(in, atem::kParameter);
    if (in.starved() || key.empty()) return kUnreadable;
    parameters_.Begin(key);
    const Tool& tool = writer_.tool();
    value_ = {.is_json = tool.held && (tool.TypesOf(key).json & kJsonString) == 0};
    in_value_ = true;
    return kGoesOn;
  }

  Progress EndCall(Scanner& in) {
    in.SkipSpace();
    if (in.Skip(atem::kCloseInvoke)) in.SkipSpace();
    Scanner ahead = in;
    SkipToInvoke(ahead);
    // A parameter after the closing tag means that the tag came too early.
    const bool has_more = ahead.Sees(atem::kParameter);
    const bool has_next = ahead.Sees(atem::kInvoke);
    if (in.starved() || has_more) return kUnreadable;
    writer_.End();
    in_call_ = false;
    return has_next ? kGoesOn : kDone;
  }

  // Whether the call ends here although its own closing tag is missing.
  bool SeesEndOfCall(const Scanner& in) const {
    return in.Sees(atem::kCloseCalls) || in.Sees(atem::kInvoke) ||
           SeesEndOfMessage(in, writer_.dialect());
  }

  Progress InValue(Scanner& in) {
    if (in.AtEnd()) return kUnreadable;
    if (in.Peek() == '<' && !value_.in_json_string) {
      Scanner after = in;
      const bool closes = after.Skip(atem::kCloseParameter);
      const bool ends = closes && value_.open_parameters == 0 && GoesOnAfterValue(after);
      const bool opens = SeesNestedParameter(in);
      if (in.starved()) return kGoesOn;
      if (ends) {
        in = after;
        in_value_ = false;
        return parameters_.End(value_.text) ? kGoesOn : kUnreadable;
      }
      if (opens) ++value_.open_parameters;
      if (closes && value_.open_parameters > 0) --value_.open_parameters;
    }
    const char byte = in.Take()[0];
    if (value_.is_json && !std::exchange(value_.is_escaped, false)) {
      value_.is_escaped = byte == '\\';
      value_.in_json_string ^= byte == '"';
    }
    value_.text += byte;
    parameters_.Stream(value_.text);
    return kGoesOn;
  }

  bool GoesOnAfterValue(Scanner in) const {
    in.SkipSpace();
    // A tag that cannot be read still ends the value, or it would become a part of it.
    return in.Sees("<atem:") || in.Sees("</atem:") || SeesEndOfMessage(in, writer_.dialect());
  }

  // Such a tag claims the next closing tag. If it was meant to begin an argument, the value
  // therefore never ends, and the call is text. A grammar ends a held value at its first closing
  // tag.
  bool SeesNestedParameter(Scanner in) const {
    if (writer_.tool().held) return false;
    const std::string_view key = SkipOpeningTag(in, atem::kParameter);
    return !key.empty() && (value_.text.ends_with('\n') || parameters_.IsNewKey(key));
  }

  CallWriter& writer_;
  ParameterWriter parameters_;
  std::string recipient_;  // It is empty after the message's first call.
  bool in_call_ = false;
  bool in_value_ = false;
  Value value_;
};

}  // namespace

std::unique_ptr<CallReader> NewAtemReader(CallWriter& writer) {
  return std::make_unique<AtemCallReader>(writer);
}

}  // namespace nibble
