// Calls in Qwen's XML. Nothing in a value is escaped, so a tag inside one counts only if the call
// goes on after it, and if no tag in the value itself pairs with it.
#include <algorithm>
#include <string>

#include "server/parse/call_reader.h"
#include "server/parse/json_text.h"
#include "server/parse/parameter_writer.h"

namespace nibble {
namespace {

using enum Progress;

constexpr std::string_view kCloseParameter = "</parameter>";
constexpr std::string_view kCloseFunction = "</function>";
constexpr int kMaxRepeatedTags = 4;

// Skips <TAG=NAME> and returns the name, or nothing if the tag does not come next. It also takes
// <TAG NAME> and <TAG name="NAME">, and a tag that lacks one of its angle brackets.
std::string_view SkipOpeningTag(Scanner& in, std::string_view tag) {
  in.Skip("<");
  if (!in.Skip(tag) || !(in.Skip("=") || in.Skip(" name=") || in.Skip(" ") || in.Skip(":"))) {
    return {};
  }
  std::string_view name = Trimmed(in.TakeUntilOneOf("<>\n"));
  if (name.size() > 2 && name.front() == name.back() && (name[0] == '"' || name[0] == '\'')) {
    name = name.substr(1, name.size() - 2);
  }
  // Without its bracket, a name of several words may hold the start of the value.
  return in.Skip(">") || (in.Peek() == '\n' && IsPlausibleToolName(name)) ? name : "";
}

// Skips white space and a few repeats of a closing tag. Returns whether there was a repeat.
bool SkipRepeats(Scanner& in, std::string_view tag) {
  int repeats = 0;
  for (in.SkipSpace(); repeats < kMaxRepeatedTags && in.Skip(tag); in.SkipSpace()) ++repeats;
  return repeats > 0;
}

// Whether the last line of `text` is a closing tag that nothing before it opens.
bool EndsWithStrayTag(std::string_view text) {
  const std::string_view line = text.substr(text.rfind('\n') + 1);
  if (!line.starts_with("</") || line.find('>') != line.size() - 1) return false;
  return line.size() <= ParameterWriter::kMaxScalarBytes &&
         text.find("<" + std::string(line.substr(2, line.size() - 3))) == text.npos;
}

class XmlCallReader final : public CallReader {
 public:
  explicit XmlCallReader(CallWriter& writer)
      : writer_(writer), dialect_(writer.dialect()), parameters_(writer) {}

  Progress Step(Scanner& in) override {
    if (!writer_.has_name()) return AtFunction(in);
    return in_value_ ? InValue(in) : BetweenParameters(in);
  }

 private:
  // The parameter that is being read.
  struct Value {
    bool on_own_lines = false;  // A line break followed its opening tag.
    std::string text;
    // The tags that the value itself has opened and not closed. A parameter's tag in the middle of
    // prose is only a mention, which does not claim a closing tag that starts a line.
    int open_parameters = 0;
    int mentioned_parameters = 0;
    int open_functions = 0;
    bool has_closing_tag = false;  // It holds one of the tags that close a parameter or a call.
    bool has_key_as_tag = false;
  };

  Progress AtFunction(Scanner& in) {
    const std::string_view name = SkipOpeningTag(in, "function");
    // Only the dialect's own grammar reacts to this tag without the marker.
    const bool seen_by_grammar = !dialect_.inner_open.empty() || (writer_.marked() && is_first_);
    if (in.starved() || !writer_.SetName(name, seen_by_grammar)) return kUnreadable;
    if (writer_.marked()) writer_.Announce();
    parameters_.Clear();
    is_first_ = false;
    return kGoesOn;
  }

  Progress BetweenParameters(Scanner& in) {
    in.SkipSpace();
    if (in.Skip(kCloseParameter)) return kGoesOn;
    const bool closes = in.Skip(kCloseFunction) || in.Skip("</function");
    if (closes || SeesEndOfCall(in)) {
      SkipRepeats(in, kCloseFunction);
      // A parameter after the closing tag means that the tag came too early.
      const bool has_more = in.Sees("<parameter=");
      const bool has_next = in.Sees("<function=");
      // Prose may mention a tag, so a call with neither marker nor closing tag needs arguments.
      const bool is_call = closes || writer_.marked() || !parameters_.empty();
      if (in.starved() || has_more || !is_call) return kUnreadable;
      writer_.End();
      return has_next ? kGoesOn : kDone;
    }
    const std::string_view key = SkipOpeningTag(in, "parameter");
    const bool on_own_lines = in.Skip("\n");
    if (in.starved() || key.empty()) return kUnreadable;
    if (writer_.is_listed()) writer_.Announce();
    value_ = {.on_own_lines = on_own_lines};
    in_value_ = true;
    parameters_.Begin(key);
    return kGoesOn;
  }

  // Whether the call ends here although its </function> is missing.
  bool SeesEndOfCall(const Scanner& in) const {
    return in.AtModelsEnd() || in.Sees(dialect_.close) || in.Sees(dialect_.open) ||
           in.Sees("<function=");
  }

  Progress InValue(Scanner& in) {
    if (in.AtEnd()) return kUnreadable;
    if (in.Peek() == '<') {
      Scanner after = in;
      const bool ends = writer_.tool().held ? SkipEndOfHeldValue(after) : SkipEndOfValue(after);
      if (in.starved()) return kGoesOn;
      if (ends) {
        const bool is_closed = after.position() > in.position() && in.Sees(kCloseParameter);
        if (in.starved() || MayHoldItsOwnEnd(is_closed)) return kUnreadable;
        in = after;
        in_value_ = false;
        return parameters_.End(CertainText()) ? kGoesOn : kUnreadable;
      }
      if (!CountTag(in)) return kGoesOn;
    }
    value_.text += in.Take();
    parameters_.Stream(CertainText());
    return kGoesOn;
  }

  // A grammar has checked the value, so it must end exactly where Grammar::Notation says.
  bool SkipEndOfHeldValue(Scanner& in) const {
    const bool starts_line =
        value_.text.empty() ? value_.on_own_lines : value_.text.ends_with('\n');
    const bool closes = in.Skip(kCloseParameter);
    Scanner ahead = in;
    if (closes) {
      if (starts_line || !value_.on_own_lines) return true;
      ahead.SkipSpace();
      return ahead.Sees("<parameter=") || ahead.Sees(kCloseFunction);
    }
    if (!starts_line) return false;
    if (ahead.Skip("<parameter="))
      return parameters_.IsNewKey(ahead.TakeUntilOneOf(">\n")) && ahead.Sees(">");
    if (!ahead.Skip(kCloseFunction)) return false;
    ahead.SkipSpace();
    return ahead.Sees(dialect_.close);
  }

  // Whether the value ends at this "<". If so, it skips the value's closing tag, if there is one.
  bool SkipEndOfValue(Scanner& in) const {
    const bool starts_line = StartsLine();
    const int unclosed = value_.open_parameters + value_.mentioned_parameters;
    if (value_.open_functions > 0 && (starts_line ? value_.open_parameters : unclosed) > 0) {
      return false;
    }
    const bool is_placed_as_tag = starts_line || !value_.on_own_lines;
    if (in.Skip(kCloseParameter)) {
      Scanner ahead = in;
      const bool repeats = SkipRepeats(ahead, kCloseParameter);
      if (repeats && (unclosed > 0 || !is_placed_as_tag)) return false;
      return GoesOnAfterValue(ahead);
    }
    if (Scanner ahead = in; SkipMisspeltClosingTag(ahead)) {
      in = ahead;
      return GoesOnAfterValue(ahead);
    }

    // The closing tag may be missing.
    if (value_.open_functions > 0) return false;
    Scanner ahead = in;
    if (ahead.Sees("<parameter=")) {
      return parameters_.IsNewKey(SkipOpeningTag(ahead, "parameter")) &&
             (is_placed_as_tag || ahead.Peek() == '\n');
    }
    if (!ahead.Skip(kCloseFunction)) return is_placed_as_tag && SeesLastMarker(ahead, dialect_);
    ahead.SkipSpace();
    return ahead.AtModelsEnd() || SeesLastMarker(ahead, dialect_);
  }

  // Whether the value, which ends here, may really have ended at a tag inside it. `is_closed` says
  // whether a well-formed closing tag follows it.
  bool MayHoldItsOwnEnd(bool is_closed) const {
    if (is_closed) return value_.has_closing_tag && value_.open_parameters > 0;
    if (value_.open_parameters > 0) return true;
    // A grammar would have ended a held value at any closing tag that was meant as one.
    return !writer_.tool().held && (value_.has_closing_tag || EndsWithStrayTag(CertainText()));
  }

  bool StartsLine() const { return value_.text.empty() || value_.text.ends_with('\n'); }

  bool SkipMisspeltClosingTag(Scanner& in) const {
    if (!value_.has_key_as_tag && parameters_.key() != "function" &&
        in.Skip("</" + parameters_.key() + ">")) {
      return true;
    }
    if (value_.open_parameters > 0 || !in.Skip("</parameter")) return false;
    return in.Skip("=" + parameters_.key() + ">") || in.Skip("s>") || in.Peek() == '\n';
  }

  bool GoesOnAfterValue(Scanner in) const {
    in.SkipSpace();
    if (in.Sees("</function") || in.AtModelsEnd() || in.Sees(dialect_.close)) return true;
    if (value_.open_parameters > 0) return parameters_.IsNewKey(SkipOpeningTag(in, "parameter"));
    if (SeesEndOfCall(in)) return true;
    // A tag that cannot be read still ends the value, or it would become a part of it.
    if (in.Sees("<parameter")) return true;
    Scanner ahead = in;
    if (!SkipOpeningTag(ahead, "parameter").empty()) return true;
    in.Skip("<");
    return parameters_.IsNewKey(in.TakeUntilOneOf("<>=\n")) && in.SeesOneOf(">=");
  }

  // Notes a tag that is part of the value. Returns false if it is starved.
  bool CountTag(const Scanner& in) {
    Scanner tag = in;
    const bool opens_parameter =
        tag.Skip("<parameter") && tag.SeesOneOf("=> ") && !tag.TakeUntilOneOf("<>").ends_with('/');
    const bool closes_parameter = in.Sees(kCloseParameter);
    const int functions = in.Sees("<function=") - in.Sees(kCloseFunction);
    const bool is_closing_tag = in.Sees("</parameter") || in.Sees("</function");
    const bool is_key = in.Sees("<" + parameters_.key());
    if (in.starved()) return false;
    int& open = value_.open_parameters;
    int& mentioned = value_.mentioned_parameters;
    if (opens_parameter) ++(StartsLine() || value_.text.ends_with('>') ? open : mentioned);
    if (closes_parameter && open + mentioned > 0) {
      --(mentioned == 0 || (open > 0 && StartsLine()) ? open : mentioned);
    }
    value_.has_closing_tag |= is_closing_tag;
    value_.open_functions = std::max(value_.open_functions + functions, 0);
    value_.has_key_as_tag |= is_key;
    return true;
  }

  // The value so far, less the line break that may belong to its closing tag.
  std::string_view CertainText() const {
    return std::string_view(value_.text)
        .substr(0, value_.text.size() - value_.text.ends_with('\n'));
  }

  CallWriter& writer_;
  const ChatDialect& dialect_;
  ParameterWriter parameters_;
  bool is_first_ = true;  // No call has been read under this marker yet.
  bool in_value_ = false;
  Value value_;
};

}  // namespace

std::unique_ptr<CallReader> NewXmlReader(CallWriter& writer) {
  return std::make_unique<XmlCallReader>(writer);
}

}  // namespace nibble
