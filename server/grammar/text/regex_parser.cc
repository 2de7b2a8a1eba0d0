#include "server/grammar/text/regex_parser.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "server/grammar/limits.h"
#include "server/text/utf8.h"

namespace nibble::grammar {
namespace {

RegexNode OneOf(CharSet set) { return {RegexNode::kCharacter, Normalized(std::move(set))}; }

RegexNode End() {
  return {.kind = RegexNode::kLookahead, .parts = {OneOf(Complement({}))}, .negated = true};
}

CharSet Only(char32_t character) { return {{character, character}}; }

bool IsSingle(const CharSet& set) { return set.size() == 1 && set[0].first == set[0].last; }

// A recursive descent over code points. Like browsers, it takes a brace or bracket that can mean
// nothing else as itself. It also takes Python's (?P<name>...), \A and \Z, which schemas often
// have.
class Parser {
 public:
  Parser(std::string_view pattern, Budget& budget)
      : size_(pattern.size()), rest_(pattern), budget_(budget) {}

  absl::StatusOr<RegexNode> Whole() {
    ASSIGN_OR_RETURN(RegexNode node, Alternation(0));
    if (!rest_.empty()) return Malformed("an unmatched )");
    return node;
  }

 private:
  absl::Status Malformed(const char* what) const {
    return Invalid("is not a valid regular expression: it has ", what, " at byte ",
                   size_ - rest_.size());
  }
  absl::Status Unsupported(const char* what) const {
    return Invalid("has ", what, " at byte ", size_ - rest_.size(), ", which is not supported");
  }

  bool Take(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }

  char32_t TakeCharacter() {
    const Utf8Character next = FirstCharacter(rest_);
    rest_.remove_prefix(next.bytes);
    return next.code_point;
  }

  std::optional<std::string_view> TakeThrough(char closer) {
    const size_t end = rest_.find(closer);
    if (end == rest_.npos) return std::nullopt;
    return std::exchange(rest_, rest_.substr(end + 1)).substr(0, end);
  }

  std::optional<int> TakeCount() {
    std::optional<int> count;
    while (!rest_.empty() && absl::ascii_isdigit(rest_[0])) {
      count = std::min(count.value_or(0), 100'000'000) * 10 + (TakeCharacter() - '0');
    }
    return count;
  }

  std::optional<char32_t> TakeHex(size_t digits) {
    uint32_t value = 0;
    const std::string_view text = rest_.substr(0, digits);
    if (text.size() < digits || !std::ranges::all_of(text, absl::ascii_isxdigit) ||
        !absl::SimpleHexAtoi(Text(text), &value) || value > kLastCodePoint) {
      return std::nullopt;
    }
    rest_.remove_prefix(digits);
    return value;
  }

  std::optional<std::pair<int, int>> TakeQuantifier() {
    if (Take("*")) return {{0, -1}};
    if (Take("+")) return {{1, -1}};
    if (Take("?")) return {{0, 1}};
    const std::string_view before = rest_;
    if (Take("{")) {
      const std::optional<int> least = TakeCount(), most = Take(",") ? TakeCount() : least;
      if ((least || most) && Take("}")) return {{least.value_or(0), most.value_or(-1)}};
    }
    rest_ = before;
    return std::nullopt;
  }

  absl::StatusOr<RegexNode> Alternation(int depth) {
    if (depth > kMaxNesting) return Invalid("has groups nested more than ", kMaxNesting, " deep");
    RegexNode node{RegexNode::kAlternation};
    do {
      RegexNode& sequence = node.parts.emplace_back();
      while (!rest_.empty() && rest_[0] != '|' && rest_[0] != ')') {
        ASSIGN_OR_RETURN(sequence.parts.emplace_back(), Term(depth));
      }
    } while (Take("|"));
    return node;
  }

  absl::StatusOr<RegexNode> Term(int depth) {
    if (TakeQuantifier()) return Malformed("a quantifier with nothing to repeat");
    ASSIGN_OR_RETURN(RegexNode atom, Atom(depth));
    if (!budget_.Spend(16 + atom.characters.size())) return budget_.status();
    const auto counts = TakeQuantifier();
    if (!counts) return atom;
    Take("?");  // A lazy quantifier matches the same texts.
    const auto [least, most] = *counts;
    if (most >= 0 && most < least) return Malformed("counts in the wrong order");
    RegexNode repetition{.kind = RegexNode::kRepetition, .least = least, .most = most};
    repetition.parts.push_back(std::move(atom));
    return repetition;
  }

  absl::StatusOr<RegexNode> Atom(int depth) {
    if (Take("^") || Take("\\A")) return RegexNode{RegexNode::kStart};
    if (Take("$") || Take("\\Z") || Take("\\z")) return End();
    if (Take("\\b")) return RegexNode{RegexNode::kBoundary};
    if (Take("\\B")) return RegexNode{.kind = RegexNode::kBoundary, .negated = true};
    if (Take(".")) return OneOf(Complement({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}}));
    if (Take("(")) return Group(depth);
    ASSIGN_OR_RETURN(CharSet set, Take("[") ? Class() : Member());
    return OneOf(std::move(set));
  }

  absl::StatusOr<RegexNode> Group(int depth) {
    RegexNode group;
    if (rest_.starts_with("?<=") || rest_.starts_with("?<!")) return Unsupported("a lookbehind");
    if (Take("?=")) {
      group.kind = RegexNode::kLookahead;
    } else if (Take("?!")) {
      group = {.kind = RegexNode::kLookahead, .negated = true};
    } else if (Take("?<") || Take("?P<")) {
      if (!TakeThrough('>')) return Malformed("a group's name without its >");
    } else if (!Take("?:") && rest_.starts_with('?')) {
      return Unsupported("a flag or a special group");
    }
    ASSIGN_OR_RETURN(group.parts.emplace_back(), Alternation(depth + 1));
    if (!Take(")")) return Malformed("an unclosed (");
    return group;
  }

  absl::StatusOr<CharSet> Class() {
    const bool negated = Take("^");
    CharSet set;
    while (!Take("]")) {
      if (rest_.empty()) return Malformed("an unclosed [");
      const size_t name_end = rest_.find_first_not_of("abcdefghijklmnopqrstuvwxyz", 2);
      if (rest_.starts_with("[:") && name_end != rest_.npos &&
          rest_.substr(name_end).starts_with(":]")) {
        return Unsupported("a POSIX class");
      }
      ASSIGN_OR_RETURN(CharSet member, Member());
      if (IsSingle(member) && rest_.size() > 1 && rest_[1] != ']' && Take("-")) {
        ASSIGN_OR_RETURN(const CharSet last, Member());
        if (!IsSingle(last)) {
          member.push_back({'-', '-'});
          member.insert(member.end(), last.begin(), last.end());
        } else if ((member[0].last = last[0].last) < member[0].first) {
          return Malformed("a range in the wrong order");
        }
      }
      if (!budget_.Spend(4 * member.size())) return budget_.status();
      set.insert(set.end(), member.begin(), member.end());
    }
    return negated ? Complement(std::move(set)) : set;
  }

  // Reads one character, or an escape that stands for one of a set.
  absl::StatusOr<CharSet> Member() {
    if (!Take("\\")) return Only(TakeCharacter());
    if (rest_.empty()) return Malformed("a last backslash");
    const char32_t letter = TakeCharacter();
    if (letter >= 0x80 || !absl::ascii_isalnum(letter)) return Only(letter);
    if (const size_t i = std::string_view("0bfnrtv").find(letter); i != std::string_view::npos) {
      return Only("\0\b\f\n\r\t\v"[i]);
    }
    if (letter == 'x' || letter == 'u') return HexEscape(letter == 'x' ? 2 : 4);
    if (letter == 'c' && !rest_.empty() && absl::ascii_isalpha(rest_[0])) {
      return Only(TakeCharacter() % 32);
    }
    if (letter == 'k' || absl::ascii_isdigit(letter)) return Unsupported("a backreference");

    std::optional<CharSet> set;
    const char lower = absl::ascii_tolower(letter);
    if (lower == 'd') set = Digits();
    if (lower == 'w') set = WordCharacters();
    if (lower == 's') set = Spaces();
    if (lower == 'p' && Take("{")) {
      set = UnicodeProperty(TakeThrough('}').value_or(""));
      if (!set) return Unsupported("a Unicode property other than a general category");
    }
    if (!set) return Malformed("an unknown escape");
    return lower == letter ? *set : Complement(*set);
  }

  absl::StatusOr<CharSet> HexEscape(size_t digits) {
    const bool braced = Take("{");
    const std::optional<char32_t> code = TakeHex(braced ? rest_.find('}') : digits);
    if (!code || (braced && !Take("}"))) return Malformed("a bad hexadecimal escape");
    const std::string_view before = rest_;
    if (*code >> 10 == 0xD800 >> 10 && Take("\\u")) {
      const char32_t low = TakeHex(4).value_or(0);
      if (low >> 10 == 0xDC00 >> 10) return Only(0x10000 + (*code % 1024 << 10) + low % 1024);
    }
    rest_ = before;
    return Only(*code);
  }

  const size_t size_;
  std::string_view rest_;
  Budget& budget_;
};

}  // namespace

absl::StatusOr<RegexNode> ParseRegex(std::string_view pattern, Budget& budget) {
  if (pattern.size() > kMaxPatternBytes) {
    return Invalid("has ", pattern.size(), " bytes, and the limit is ", kMaxPatternBytes);
  }
  if (ValidUtf8Bytes(pattern) < pattern.size()) return Invalid("is not valid UTF-8");
  return Parser(pattern, budget).Whole();
}

}  // namespace nibble::grammar
