// A number's prefix is allowed exactly while some valid number begins with it.
//
// Until an exponent is written, the significant digits D fix the magnitude only up to its order: it
// lies in [0.D, 0.(D+1)) * 10^order for some order. After the "e", the candidates are the digits'
// own value times each power of ten that the exponent can still become.
#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "server/grammar/match/stepper.h"

namespace nibble::grammar {
namespace {

using Notation = NumberSet::Notation;

constexpr size_t kMaxMantissaBytes = 1000, kMaxLeadingZeros = 400, kMaxExponentDigits = 4;
// An integer with an exponent has at most this many digits, so that a double holds it exactly.
constexpr int kMaxExactDigits = 15;

struct Prefix {
  bool negative = false;
  std::string_view mantissa;  // It has no sign.
  bool has_exponent = false;
  char exponent_sign = 0;
  std::string_view exponent;

  bool is_complete() const { return has_exponent ? !exponent.empty() : EndsWithDigit(); }
  bool EndsWithDigit() const { return !mantissa.empty() && mantissa.back() != '.'; }
};

Prefix Split(std::string_view text) {
  Prefix prefix{.negative = text.starts_with('-')};
  text.remove_prefix(prefix.negative);
  prefix.mantissa = text.substr(0, text.find_first_of("eE"));
  prefix.has_exponent = prefix.mantissa.size() < text.size();
  if (!prefix.has_exponent) return prefix;
  prefix.exponent = text.substr(prefix.mantissa.size() + 1);
  if (prefix.exponent.starts_with('-') || prefix.exponent.starts_with('+')) {
    prefix.exponent_sign = prefix.exponent[0];
    prefix.exponent.remove_prefix(1);
  }
  return prefix;
}

// An integer has no point and no negative exponent. Otherwise a model that wanted 19.99 for an
// integer could write that, and would then be forced on to 19.99e2.
bool SyntaxAllows(const Prefix& prefix, char byte, Notation notation) {
  if (prefix.has_exponent) {
    if (absl::ascii_isdigit(byte)) return prefix.exponent.size() < kMaxExponentDigits;
    return prefix.exponent.empty() && !prefix.exponent_sign &&
           (byte == '+' || (byte == '-' && notation == Notation::kAny));
  }
  if (byte == '-') return prefix.mantissa.empty() && !prefix.negative;
  if (byte == '.') {
    return notation == Notation::kAny && prefix.EndsWithDigit() &&
           prefix.mantissa.find('.') == std::string_view::npos;
  }
  if (byte == 'e' || byte == 'E')
    return notation != Notation::kDigitsOnly && prefix.EndsWithDigit();
  if (byte == '0' && prefix.mantissa.size() >= kMaxLeadingZeros &&
      prefix.mantissa.find_first_not_of("0.") == std::string_view::npos) {
    return false;
  }
  return byte != '+' && prefix.mantissa != "0" && prefix.mantissa.size() < kMaxMantissaBytes;
}

std::string Incremented(std::string digits) {
  for (size_t i = digits.size(); i-- > 0; digits[i] = '0') {
    if (++digits[i] <= '9') return digits;
  }
  return '1' + digits;
}

// Looks for a member of a set that begins with a prefix.
class Search {
 public:
  Search(const NumberSet& set, const Prefix& prefix, std::span<const Decimal> excluded)
      : set_(set),
        prefix_(prefix),
        excluded_(excluded),
        least_(Higher(prefix.negative ? -set.high : set.low,
                      {set.step.value_or(SmallestMagnitude())})),
        most_(prefix.negative ? -set.low : set.high) {}

  bool Fits(const Decimal& number) const {
    const Decimal magnitude = prefix_.negative ? -number : number;
    return (number.is_zero() || magnitude >= least_.value) && set_.Contains(number) &&
           !std::ranges::binary_search(excluded_, number);
  }

  bool Succeeds() const {
    std::string digits(prefix_.mantissa);
    std::erase(digits, '.');
    digits.erase(0, digits.find_first_not_of('0'));
    const bool is_zero_for_good =
        prefix_.has_exponent || (set_.notation != Notation::kAny && !prefix_.mantissa.empty());
    if (digits.empty() && Fits({})) return true;
    if (least_.value > most_.value) return false;
    if (digits.empty()) return !is_zero_for_good && HasMagnitude(least_, most_);
    if (prefix_.has_exponent) return HasExponent();

    const std::string above = Incremented(digits);
    const int size = digits.size();
    const int first = std::max(least_.value.order(), set_.notation == Notation::kAny ? -999 : size);
    for (int order = first; order <= most_.value.order(); ++order) {
      const Bound from{{digits, order - size}}, to{{above, order - size}, true};
      if (HasMagnitude(Higher(from, least_), to)) return true;
    }
    return false;
  }

 private:
  bool HasMagnitude(const Bound& from, const Bound& to) const {
    return (prefix_.negative ? set_.FirstBetween(-to, -from, excluded_)
                             : set_.FirstBetween(from, to, excluded_))
        .has_value();
  }

  bool HasExponent() const {
    const Decimal magnitude = Decimal::Parse(prefix_.mantissa);
    const Decimal mantissa = prefix_.negative ? -magnitude : magnitude;
    int first = least_.value.order() - mantissa.order(),
        last = most_.value.order() - mantissa.order();
    if (set_.notation != Notation::kAny) {
      first = std::max(first, 0);
      last = std::min(last, kMaxExactDigits - mantissa.order());
    }
    if (prefix_.exponent_sign == '-') {
      last = std::min(last, 0);
    } else if (prefix_.exponent_sign || !prefix_.exponent.empty()) {
      first = std::max(first, 0);
    }
    if (set_.step && !mantissa.TimesPowerOfTen(last).IsMultipleOf(*set_.step)) return false;
    const std::string_view written = prefix_.exponent;
    const size_t zeros = std::min(written.find_first_not_of('0'), written.size());
    for (int power = first; power <= last; ++power) {
      const std::string text = power == 0 ? "" : std::to_string(std::abs(power));
      if (zeros + text.size() <= kMaxExponentDigits && text.starts_with(written.substr(zeros)) &&
          Fits(mantissa.TimesPowerOfTen(power))) {
        return true;
      }
    }
    return false;
  }

  const NumberSet& set_;
  const Prefix& prefix_;
  const std::span<const Decimal> excluded_;
  const Bound least_, most_;  // These bound the magnitude of a member that is not zero.
};

struct Verdict {
  bool is_prefix = false, is_whole = false;
};

Verdict JudgeListed(const NumberRule& rule, const std::string& text,
                    std::span<const Decimal> excluded) {
  using Entry = std::pair<std::string, Decimal>;
  auto entry = std::ranges::lower_bound(rule.spellings, text, {}, &Entry::first);
  for (; entry != rule.spellings.end() && entry->first.starts_with(text); ++entry) {
    if (!std::ranges::binary_search(excluded, entry->second)) return {true, entry->first == text};
  }
  return {};
}

Verdict Judge(const NumberRule& rule, const std::string& text, std::span<const Decimal> excluded) {
  if (rule.set.values) return JudgeListed(rule, text, excluded);
  const Prefix prefix = Split(text);
  constexpr size_t kSurelyInRange = 300;
  if (rule.has_no_constraint && excluded.empty() && !prefix.has_exponent &&
      text.size() < kSurelyInRange) {
    return {true, prefix.is_complete()};
  }
  const Search search(rule.set, prefix, excluded);
  if (prefix.is_complete()) {
    const Decimal number = Decimal::Parse(text);
    const bool is_inexact = prefix.has_exponent && rule.set.notation != Notation::kAny &&
                            number.order() > kMaxExactDigits;
    if (!is_inexact && search.Fits(number)) return {true, true};
  }
  return {search.Succeeds(), false};
}

}  // namespace

void NumberFrame::Step(uint8_t byte, const CallPtr& call, Stepper& stepper) const {
  const bool is_numeric = absl::ascii_isdigit(byte) || byte == '.' || byte == '-' || byte == '+' ||
                          byte == 'e' || byte == 'E';
  if (!is_numeric || stepper.special()) return;
  if (!rule->set.values && !SyntaxAllows(Split(text), byte, rule->set.notation)) return;
  std::string longer = text + static_cast<char>(byte);
  stepper.Spend(rule->set.step ? 64 + longer.size() * longer.size() / 4 : 32 + longer.size());
  const Verdict verdict = Judge(*rule, longer, excluded ? *excluded : std::span<const Decimal>());
  if (!verdict.is_prefix) return;
  JsonPtr value;
  if (verdict.is_whole && call->records) {
    value = std::make_shared<Json>(Json{.kind = Json::kNumber, .number = Decimal::Parse(longer)});
  }
  stepper.Keep(NumberFrame{rule, excluded, std::move(longer)}, call);
  if (verdict.is_whole) stepper.Return(call, value);
}

}  // namespace nibble::grammar
