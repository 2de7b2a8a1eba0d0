#include "server/jinja/lexer.h"

#include <algorithm>
#include <charconv>
#include <optional>

#include "absl/strings/ascii.h"
#include "server/jinja/characters.h"
#include "server/jinja/error.h"
#include "server/text/utf8.h"

namespace nibble::jinja {
namespace {

std::string WithUnixLineEnds(std::string_view source) {
  std::string text;
  for (size_t at = 0; at < source.size(); ++at) {
    if (!source.substr(at).starts_with("\r\n")) text += source[at] == '\r' ? '\n' : source[at];
  }
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

bool Consume(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

// The end of a tag, with the white space that it takes along.
bool ConsumeEnd(std::string_view& text, std::string_view end, bool trims_newline) {
  std::string_view rest = text;
  const bool strips = Consume(rest, "-");
  const bool keeps = !strips && end != "}}" && Consume(rest, "+");
  if (!Consume(rest, end)) return false;
  if (trims_newline && !keeps) Consume(rest, "\n");
  text = strips ? WithoutLeadingSpace(rest) : rest;
  return true;
}

// What follows a tag that holds only `word`, if `text` starts with one.
std::optional<std::string_view> AfterBareTag(std::string_view text, std::string_view word,
                                             bool trims_newline) {
  if (!Consume(text, "{%")) return std::nullopt;
  if (!Consume(text, "-")) Consume(text, "+");
  text = WithoutLeadingSpace(text);
  if (!Consume(text, word)) return std::nullopt;
  text = WithoutLeadingSpace(text);
  return ConsumeEnd(text, "%}", trims_newline) ? std::optional(text) : std::nullopt;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), rest_(source) {}

  std::vector<Token> Run() {
    if (const size_t valid = ValidUtf8Bytes(source_); valid != source_.size()) {
      rest_.remove_prefix(valid);
      FailAt(Line(), "the text is not UTF-8; save it as UTF-8");
    }
    while (!rest_.empty()) {
      size_t at = rest_.find('{');
      while (at != kNowhere && rest_.substr(at + 1, 1).find_first_of("{%#") == kNowhere) {
        at = rest_.find('{', at + 1);
      }
      ReadText(std::min(at, rest_.size()));
      if (rest_.empty()) break;
      if (const auto after = AfterBareTag(rest_, "raw", /*trims_newline=*/false)) {
        ReadRaw(*after);
      } else {
        ReadTag();
      }
    }
    Emit(Token::kEnd, "");
    return std::move(tokens_);
  }

 private:
  int Line() {
    const size_t offset = rest_.data() - source_.data();
    line_ += std::count(source_.begin() + counted_, source_.begin() + offset, '\n');
    counted_ = offset;
    return line_;
  }

  void Emit(Token::Kind kind, std::string_view text) {
    tokens_.push_back({kind, std::string(text), Line()});
  }

  // The text before a tag, or before the end.
  void ReadText(size_t bytes) {
    std::string_view text = rest_.substr(0, bytes);
    const std::string_view opening = rest_.substr(bytes, 3);
    if (opening.ends_with('-')) {
      text = WithoutTrailingSpace(text);
    } else if (!opening.empty() && !opening.ends_with('+') && !opening.starts_with("{{")) {
      const size_t line_start = text.rfind('\n') + 1;
      const bool starts_line =
          line_start > 0 || text.data() == source_.data() || text.data()[-1] == '\n';
      if (starts_line && WithoutLeadingSpace(text.substr(line_start)).empty()) {
        text = text.substr(0, line_start);
      }
    }
    if (!text.empty()) Emit(Token::kText, text);
    rest_.remove_prefix(bytes);
  }

  void ReadRaw(std::string_view body) {
    const int line = Line();
    rest_ = body;
    for (size_t at = body.find("{%"); at != kNowhere; at = body.find("{%", at + 1)) {
      if (const auto after = AfterBareTag(body.substr(at), "endraw", /*trims_newline=*/true)) {
        ReadText(at);
        rest_ = *after;
        return;
      }
    }
    FailAt(line, "'raw' has no 'endraw'");
  }

  void ReadTag() {
    const int line = Line();
    const char kind = rest_[1];
    rest_.remove_prefix(2);
    if (!Consume(rest_, "-")) Consume(rest_, "+");
    if (kind == '#') {
      while (!ConsumeEnd(rest_, "#}", /*trims_newline=*/true)) {
        if (rest_.empty()) FailAt(line, "the comment has no '#}'");
        rest_.remove_prefix(1);
      }
      return;
    }
    const bool output = kind == '{';
    const std::string_view end = output ? "}}" : "%}";
    Emit(output ? Token::kOutputBegin : Token::kTagBegin, output ? "{{" : "{%");
    while (true) {
      rest_ = WithoutLeadingSpace(rest_);
      if (rest_.empty()) FailAt(line, "the tag has no '", end, "'");
      Line();
      if (closers_.empty() && ConsumeEnd(rest_, end, /*trims_newline=*/!output)) break;
      ReadToken();
    }
    tokens_.push_back({output ? Token::kOutputEnd : Token::kTagEnd, std::string(end), line_});
  }

  void ReadToken() {
    if (absl::ascii_isdigit(rest_[0])) return ReadNumber();
    if (rest_[0] == '\'' || rest_[0] == '"') return ReadString();
    size_t bytes = 0;
    while (bytes < rest_.size()) {
      const auto [state, size, character] = FirstCharacter(rest_.substr(bytes));
      if (!IsLetter(character) && !IsDecimal(character) && character != '_') break;
      bytes += size;
    }
    if (bytes == 0) return ReadSymbol();
    Emit(Token::kName, rest_.substr(0, bytes));
    rest_.remove_prefix(bytes);
  }

  void ReadSymbol() {
    for (const std::string_view pair : {"//", "**", "==", "!=", "<=", ">="}) {
      if (Consume(rest_, pair)) return Emit(Token::kSymbol, pair);
    }
    const std::string_view symbol = rest_.substr(0, FirstCharacter(rest_).bytes);
    if (const size_t bracket = std::string_view("([{").find(symbol); bracket != kNowhere) {
      closers_ += ")]}"[bracket];
    } else if (closers_.ends_with(symbol)) {
      closers_.pop_back();
    } else if (std::string_view("+-*/%~<>=.:|,").find(symbol) == kNowhere) {
      if (closers_.empty()) FailAt(line_, "unexpected '", symbol, "'");
      FailAt(line_, "unexpected '", symbol, "' before '", closers_.substr(closers_.size() - 1),
             "'");
    }
    Emit(Token::kSymbol, symbol);
    rest_.remove_prefix(1);
  }

  void ReadNumber() {
    std::string text;
    // Takes `lead` and the digits after it, unless there are none.
    const auto take = [&](std::string_view lead) {
      const size_t size = lead.size();
      if (!rest_.starts_with(lead) || size == rest_.size() || !absl::ascii_isdigit(rest_[size])) {
        return false;
      }
      const size_t end = std::min(rest_.find_first_not_of("0123456789", size), rest_.size());
      text += lead == "_" ? rest_.substr(1, end - 1) : rest_.substr(0, end);
      rest_.remove_prefix(end);
      return true;
    };
    const auto take_groups = [&](std::string_view lead) {
      if (!take(lead)) return false;
      while (take("_")) continue;
      return true;
    };
    const bool is_index = rest_.data()[-1] == '.';  // As in messages.0.1.
    take_groups("");
    bool is_float = !is_index && take_groups(".");
    for (const std::string_view exponent : {"e", "e+", "e-", "E", "E+", "E-"}) {
      if (is_index || !take_groups(exponent)) continue;
      is_float = true;
      break;
    }
    Emit(is_float ? Token::kFloat : Token::kInteger, text);
  }

  void ReadString() {
    const int line = line_;
    const std::string_view quote = rest_.substr(0, 1);
    rest_.remove_prefix(1);
    std::string text;
    while (!Consume(rest_, quote)) {
      if (rest_.size() < 2) FailAt(line, "the string has no closing quote");
      if (Consume(rest_, "\\")) {
        ReadEscape(text);
      } else {
        text += rest_[0];
        rest_.remove_prefix(1);
      }
    }
    tokens_.push_back({Token::kString, std::move(text), line});
  }

  // Python's escapes. An unknown one keeps its backslash.
  void ReadEscape(std::string& text) {
    const char letter = rest_[0];
    if (Consume(rest_, "\n")) return;
    if (letter == 'N') FailAt(Line(), "the escape \\N is not supported");
    if (const size_t index = std::string_view("\\'\"abfnrtv").find(letter); index != kNowhere) {
      text += "\\'\"\a\b\f\n\r\t\v"[index];
      return rest_.remove_prefix(1);
    }
    const bool octal = letter >= '0' && letter <= '7';
    const size_t count = octal ? 3 : letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
    if (count == 0) return text.push_back('\\');
    if (!octal) rest_.remove_prefix(1);
    const std::string_view digits = rest_.substr(0, count);
    uint32_t code = 0;
    const size_t read =
        std::from_chars(digits.begin(), digits.end(), code, octal ? 8 : 16).ptr - digits.begin();
    if ((!octal && read != count) || code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF)) {
      FailAt(Line(), "an escape in the string is not a character");
    }
    AppendCharacter(code, text);
    rest_.remove_prefix(read);
  }

  const std::string_view source_;
  std::string_view rest_;
  std::vector<Token> tokens_;
  std::string closers_;  // Of the open brackets. A tag cannot end inside one.
  int line_ = 1;         // At the offset `counted_`.
  size_t counted_ = 0;
};

}  // namespace

std::vector<Token> Tokenize(std::string_view source) {
  const std::string text = WithUnixLineEnds(source);
  return Lexer(text).Run();
}

}  // namespace nibble::jinja
