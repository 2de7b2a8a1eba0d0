#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/parse/dialect.h"
#include "server/parse/scanner.h"
#include "server/parse/tools.h"

namespace nibble {

// Reads one value as models write it, and appends it to a string as valid JSON. Valid JSON is
// copied byte for byte. It takes linear time at any depth.
//
// Beyond JSON it takes Gemma's quote token, Python's quotes and literals, bare keys, arguments in
// parentheses, and these slips: a missing or extra comma, missing brackets at the end, a string
// that lacks one or both of its quotes, and raw line breaks, backslashes or pairs of quotes inside
// a string.
class ValueReader {
 public:
  enum class Notation { kJson, kGemma };

  // The references must outlive the reader. With a `tool` the value must be an object, that tool's
  // arguments, and its outer braces are not written.
  ValueReader(Notation notation, const ChatDialect& dialect, const Tool* tool, std::string& json)
      : gemma_(notation == Notation::kGemma), dialect_(dialect), tool_(tool), json_(json) {}

  // Takes one step, by the rules in scanner.h.
  Progress Step(Scanner& in);

  // Reads a text that holds the value and nothing else. Returns whether it was readable.
  bool ReadAll(std::string_view text);
  // After ReadAll has failed: if that was because the text ended early, drops an unfinished member,
  // closes what is open and returns true.
  bool CloseCutOff();

  // Whether the outermost object has this key.
  bool Has(std::string_view key) const { return keys_.contains(key); }
  // Whether one of the tool's keys occurs only in a nested object. If a brace is missing, it may
  // then be missing before that key as well as at the end.
  bool MayHaveMisplacedKey() const;
  // Whether an object has one key twice with different values, which makes the value unreadable.
  bool has_conflicting_keys() const { return has_conflicting_keys_; }

 private:
  enum class State { kValue, kKey, kColon, kAfterValue, kString, kBare };

  // The string that is being read.
  struct String {
    std::string_view quote;
    bool is_key = false;
    size_t start = 0;  // In `json_`, after the opening quote.
    int inner_quotes = 0;
    bool has_raw_control = false;
    bool has_escape = false;
    bool has_raw_backslash = false;
    bool has_key = false;  // It holds a comma and what looks like a key.
  };

  // An object that is open. Positions are in `json_`.
  struct Object {
    std::string key;  // That of the member which is being read.
    size_t key_end = 0;
    std::map<std::string, std::pair<size_t, size_t>> values;  // Each one's position and size.
  };

  Progress AtValue(Scanner& in);
  Progress AtKey(Scanner& in);
  Progress AfterValue(Scanner& in);
  Progress AtCloser(Scanner& in);
  Progress CloseAll();
  Progress CloseOne();
  Progress EndValue();
  void EndMember();
  void EndKey(std::string key);
  void WriteGap();

  // These are in value_strings.cc.
  std::string_view SkipQuote(Scanner& in) const;
  void StartString(std::string_view quote, bool is_key);
  Progress InString(Scanner& in);
  Progress AtEscape(Scanner& in);
  Progress AtQuote(Scanner& in);
  std::optional<Progress> EndUnclosedString(const Scanner& in);
  Progress EndString();
  bool MaySwallowKey() const;
  Progress InBareValue(Scanner& in);
  Progress EndBareValue(bool has_closing_quote);
  bool FollowsValue(Scanner in) const;
  std::string_view SkipKey(Scanner& in) const;
  bool MayBeNextKey(std::string_view key) const;

  bool in_arguments() const { return tool_ != nullptr && open_.size() == 1; }
  bool in_array() const { return open_.ends_with('['); }
  bool held() const { return tool_ != nullptr && tool_->held; }
  std::string_view closers() const { return open_.starts_with('(') ? "}])" : "}]"; }

  const bool gemma_;
  const ChatDialect& dialect_;
  const Tool* const tool_;
  std::string& json_;

  State state_ = State::kValue;
  std::string open_;           // The brackets that are open, outermost first.
  std::string gap_;            // White space and a comma, held until it is known what follows them.
  bool has_comma_ = false;     // In `gap_`.
  size_t whole_bytes_ = 0;     // Of `json_`, up to the last bracket or whole value.
  bool ran_out_ = false;       // ReadAll failed at the end of its text.
  unsigned types_ = kAnyJson;  // Those that the tool allows under the last outermost key.
  std::set<std::string, std::less<>> keys_, nested_keys_;
  std::vector<Object> objects_;  // The outermost comes first.
  bool has_conflicting_keys_ = false;

  String string_;
  std::string bare_;  // The value without quotes that is being read.
  bool bare_has_delimiter_ = false;
  bool has_nested_bare_string_ = false;
};

inline constexpr std::string_view kGemmaQuote = "<|\"|>";

// JSON's spelling of True, False and None, which models copy from templates. Other text is kept.
std::string_view FromPython(std::string_view literal);

}  // namespace nibble
