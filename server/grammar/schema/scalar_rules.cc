#include "server/grammar/schema/scalar_rules.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/ascii.h"
#include "server/grammar/text/regex.h"
#include "server/grammar/text/spelling.h"

namespace nibble::grammar {
namespace {

using Notation = NumberSet::Notation;

// A listed number has only its usual spellings. If it had all, a model that wanted 30 from the list
// [1, 3] could write that, and would then be forced on to 30e-1.
std::vector<std::string> UsualSpellings(const Decimal& number, Notation notation) {
  const std::string plain = number.ToString();
  std::vector<std::string> spellings = {plain};
  if (notation == Notation::kAny) spellings.push_back(plain + (number.is_integer() ? ".0" : "0"));
  const int power = number.order() - 1;
  if (notation != Notation::kAny || (power > -3 && power < 6)) return spellings;
  const std::string mantissa = number.TimesPowerOfTen(-power).ToString();
  for (const char* letter : {"e", "E"}) {
    for (const char* sign : {power < 0 ? "-" : "", power < 0 ? "-" : "+"}) {
      for (const char* padding : {"", std::abs(power) < 10 ? "0" : ""}) {
        spellings.push_back(absl::StrCat(mantissa, letter, sign, padding, std::abs(power)));
      }
    }
  }
  return spellings;
}

TextSet Without(const TextSet& texts, const DfaPtr& removed, Budget& budget) {
  return TextSet::Of(Dfa::Combine(Dfa::Operation::kDifference, texts.dfa, removed, budget),
                     texts.min_length, texts.max_length, budget);
}

absl::StatusOr<DfaPtr> TextsWithout(const std::string& pattern, Budget& budget) {
  ASSIGN_OR_RETURN(const DfaPtr with, CompileRegex(pattern, Anchoring::kAnywhere, budget));
  return Dfa::Combine(Dfa::Operation::kDifference, Dfa::AnyText(), with, budget);
}

}  // namespace

std::optional<std::string> ScalarKey(const Shapes& shapes) {
  std::string key;
  const auto add = [&](const Decimal& number, bool flag) {
    absl::StrAppend(&key, number.is_negative(), number.digits(), "e", number.order(), ",", flag);
  };
  for (const Shape& shape : shapes) {
    const auto* strings = std::get_if<StringShape>(&shape.values);
    const auto* numbers = std::get_if<NumberSet>(&shape.values);
    absl::StrAppend(&key, ";", shape.values.index(), shape.unenforced.empty());
    if (const auto* constant = std::get_if<ConstantShape>(&shape.values)) {
      absl::StrAppend(&key, constant->kind);
    } else if (strings && !strings->words) {
      absl::StrAppend(&key, strings->min_length, ",", strings->max_length, ",");
      key.append(strings->dfa->digest().begin(), strings->dfa->digest().end());
    } else if (numbers && !numbers->values && numbers->non_steps.empty()) {
      add(numbers->low.value, numbers->low.exclusive);
      add(numbers->high.value, numbers->high.exclusive);
      add(numbers->step.value_or(Decimal()), false);
      absl::StrAppend(&key, static_cast<int>(numbers->notation));
    } else {
      return std::nullopt;
    }
  }
  return key;
}

std::vector<NumberRule> NumberRules(const std::vector<const NumberSet*>& sets, Budget& budget) {
  std::vector<NumberRule> rules;
  std::set<Decimal> values;
  std::set<std::pair<std::string, Decimal>> spellings;
  for (const NumberSet* set : sets) {
    if (!set->values) {
      const NumberSet all;
      const bool any_step =
          set->notation == Notation::kAny ? !set->step : set->step == Decimal("1", 0);
      rules.push_back({.set = *set,
                       .has_no_constraint = set->low == all.low && set->high == all.high &&
                                            any_step && set->non_steps.empty()});
      continue;
    }
    for (const Decimal& value : *set->values) {
      values.insert(value);
      for (std::string& spelling : UsualSpellings(value, set->notation)) {
        if (!budget.Spend(24 + spelling.size() / 4)) return rules;
        spellings.emplace(std::move(spelling), value);
      }
    }
  }
  if (!values.empty()) {
    rules.push_back(
        {{std::vector(values.begin(), values.end())}, {spellings.begin(), spellings.end()}});
  }
  return rules;
}

std::vector<TextSet> StringRules(const std::vector<const StringShape*>& shapes,
                                 Grammar::Notation notation, Budget& budget) {
  const std::string_view closer =
      notation == Grammar::Notation::kAtemParameters ? kAtemCloser : kXmlCloser;
  std::vector<TextSet> rules;
  for (const StringShape* shape : shapes) {
    if (shape->words || !budget.Spend(8 + rules.size())) continue;
    TextSet texts = TextSet::Of(shape->dfa, shape->min_length, shape->max_length, budget);
    // Cached masks treat the two bounds apart, which is wrong if a closer's start spans both.
    if (notation != Grammar::Notation::kJson && texts.min_length > 0 &&
        texts.max_length - texts.min_length < std::ssize(closer)) {
      texts = {Dfa::Lengths(texts.min_length, -1, budget), 0, texts.max_length};
    }
    const auto covers = [&](const TextSet& other) {
      return (other.dfa->is_any_text() || other.dfa->digest() == texts.dfa->digest()) &&
             other.min_length <= texts.min_length && other.max_length >= texts.max_length;
    };
    if (std::ranges::none_of(rules, covers)) rules.push_back(std::move(texts));
  }
  std::set<std::string> words;
  for (const StringShape* shape : shapes) {
    if (!shape->words) continue;
    for (const std::string& word : *shape->words) {
      if (!budget.Spend(12 + rules.size() * (1 + word.size()))) break;
      if (std::ranges::none_of(rules, [&](const TextSet& set) { return set.Contains(word); })) {
        words.insert(word);
      }
    }
  }
  if (!words.empty()) rules.push_back({Dfa::List(std::vector(words.begin(), words.end()), budget)});
  return rules;
}

absl::StatusOr<DfaPtr> XmlTexts(const std::set<std::string>& keys, Budget& budget) {
  std::string pattern =
      absl::StrCat("</parameter>[ \t\r\n]*(<parameter=|</function>|</tool_call>)|",
                   "\n</function>\n</tool_call>|\n", Text(kXmlOpener), "([]");
  for (const std::string& key : keys) {
    pattern += '|';
    for (const char c : key) pattern.append(absl::ascii_ispunct(c), '\\').push_back(c);
  }
  return TextsWithout(pattern + ")>", budget);
}

absl::StatusOr<DfaPtr> AtemTexts(Budget& budget) {
  return TextsWithout(std::string(kAtemCloser.substr(1)), budget);
}

std::vector<TextSet> XmlStrings(const ValueRule& rule, const DfaPtr& texts, Budget& budget) {
  // A text of another type is taken out only where that type has values that the rule forbids.
  static const auto* const patterns =
      new std::vector<DfaPtr>{BuiltInRegex(R"(\s*(true|True|false|False)\s*)"),
                              BuiltInRegex(R"(\s*-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?\s*)"),
                              BuiltInRegex(R"(\s*\[\s*([-\d"[{]|true|false|null|(?=\]))[^]*\]\s*)"),
                              BuiltInRegex(R"(\s*\{\s*("[^]*)?\}\s*)")};
  const bool is_anything = !rule.arrays.empty() && rule.arrays[0].rest == &rule &&
                           !rule.objects.empty() && rule.objects[0].others.size() == 1 &&
                           rule.objects[0].others[0].value == &rule &&
                           rule.objects[0].names->empty();
  const bool is_partial[] = {
      rule.constants[Json::kFalse] != rule.constants[Json::kTrue],
      !rule.numbers.empty() && std::ranges::none_of(rule.numbers, &NumberRule::has_no_constraint),
      !rule.arrays.empty() && !is_anything, !rule.objects.empty() && !is_anything};
  std::vector<TextSet> strings = rule.strings;
  for (TextSet& set : strings) {
    if (set.dfa->is_list()) continue;
    set = TextSet::Of(Dfa::Combine(Dfa::Operation::kIntersection, set.dfa, texts, budget),
                      set.min_length, set.max_length, budget);
  }
  for (size_t type = 0; type < patterns->size(); ++type) {
    if (!is_partial[type]) continue;
    for (TextSet& set : strings) {
      // The parser reads an enum's own string as that string.
      if (!set.dfa->is_list()) set = Without(set, (*patterns)[type], budget);
    }
  }
  std::erase_if(strings, [](const TextSet& set) { return set.empty(); });
  return strings;
}

TextSet BareKeys(const TextSet& keys, Grammar::Notation notation, Budget& budget) {
  static const auto* const xml = new DfaPtr(BuiltInRegex(R"([^<>\n]+)"));
  static const auto* const atem = new DfaPtr(BuiltInRegex(R"([^"\n]+)"));
  static const auto* const gemma =
      new DfaPtr(BuiltInRegex(R"([^\s:,{}[\]<"]([^\x00-\x1F:,{}[\]<"]*[^\s:,{}[\]<"])?)"));
  if (notation == Grammar::Notation::kJson) return keys;
  const DfaPtr& bare = notation == Grammar::Notation::kGemma            ? *gemma
                       : notation == Grammar::Notation::kAtemParameters ? *atem
                                                                        : *xml;
  return TextSet::Of(Dfa::Combine(Dfa::Operation::kIntersection, keys.dfa, bare, budget),
                     keys.min_length, keys.max_length, budget);
}

}  // namespace nibble::grammar
