#include "server/grammar/schema/number_set.h"

#include <algorithm>
#include <utility>

#include "server/grammar/text/text_set.h"

namespace nibble::grammar {
namespace {

// Arithmetic on long numbers is slow, so it is charged by the square of their digits.
int64_t StepsFor(const NumberSet& set) {
  if (!set.step) return 8 + 8 * set.non_steps.size();
  const int64_t digits = set.step->digits().size() + std::abs(set.step->order());
  return (60 + digits * digits / 16) * (1 + 8 * set.non_steps.size());
}

bool IsBelow(const Decimal& number, const Bound& high) {
  return high.exclusive ? number < high.value : number <= high.value;
}

}  // namespace

const Decimal& LargestMagnitude() {
  static const auto* const largest = new Decimal(Decimal::Parse("1.7976931348623158e308"));
  return *largest;
}

const Decimal& SmallestMagnitude() {
  static const auto* const smallest = new Decimal(Decimal::Parse("4.9e-324"));
  return *smallest;
}

const Bound& Higher(const Bound& a, const Bound& b) {
  return (a.value == b.value ? a.exclusive : a.value > b.value) ? a : b;
}

const Bound& Lower(const Bound& a, const Bound& b) {
  return (a.value == b.value ? a.exclusive : a.value < b.value) ? a : b;
}

bool NumberSet::Contains(const Decimal& number) const {
  if (values) return std::ranges::binary_search(*values, number);
  const auto divides = [&](const Decimal& divisor) { return number.IsMultipleOf(divisor); };
  return (low.exclusive ? number > low.value : number >= low.value) && IsBelow(number, high) &&
         (!step || divides(*step)) && std::ranges::none_of(non_steps, divides);
}

std::optional<Decimal> NumberSet::FirstBetween(const Bound& from, const Bound& to,
                                               std::span<const Decimal> excluded) const {
  const Bound &first = Higher(low, from), &last = Lower(high, to);
  if (!IsBelow(first.value, last)) return std::nullopt;
  const auto fits = [&](const Decimal& number) {
    return Contains(number) && !std::ranges::binary_search(excluded, number);
  };
  if (!first.exclusive && fits(first.value)) return first.value;
  if (first.value == last.value) return std::nullopt;
  if (!step) return first.value;
  if (std::ranges::any_of(non_steps, [&](const Decimal& d) { return step->IsMultipleOf(d); })) {
    return std::nullopt;
  }
  for (Decimal next = first.value; IsBelow(next = next.NextMultiple(*step), last);) {
    if (fits(next)) return next;
  }
  return std::nullopt;
}

int64_t NumberSet::Count(Budget& budget) const {
  constexpr int64_t kMostCounted = 4096;
  if (values) return values->size();
  if (!step) return empty() ? 0 : low.value == high.value ? 1 : kMany;
  if (std::max(low.value.order(), high.value.order()) >= LargestMagnitude().order()) return kMany;
  int64_t count = 0;
  for (auto next = FirstBetween(low, high, {}); next;
       next = FirstBetween({*next, true}, high, {})) {
    if (++count > kMostCounted || !budget.Spend(StepsFor(*this))) return kMany;
  }
  return count;
}

NumberSet NumberSet::Intersection(const NumberSet& other, Budget& budget) const {
  NumberSet both{.notation = std::max(notation, other.notation)};
  if (values || other.values) {
    const bool fewer = values && (!other.values || values->size() < other.values->size());
    const NumberSet& filter = fewer ? other : *this;
    both.values.emplace();
    for (const Decimal& value : fewer ? *values : *other.values) {
      if (budget.Spend(StepsFor(filter)) && filter.Contains(value)) both.values->push_back(value);
    }
    return both;
  }
  if (!budget.Spend(StepsFor(*this) + StepsFor(other))) return {.values = std::vector<Decimal>()};
  both.low = Higher(low, other.low);
  both.high = Lower(high, other.high);
  both.step = step ? step : other.step;
  if (step && other.step) both.step = Decimal::LeastCommonMultiple(*step, *other.step);
  both.non_steps = non_steps;
  both.non_steps.insert(both.non_steps.end(), other.non_steps.begin(), other.non_steps.end());
  return both;
}

std::vector<NumberSet> NumberSet::Without(const NumberSet& other, Budget& budget) const {
  if (values) {
    if (!budget.Spend(values->size() * StepsFor(other))) return {};
    NumberSet left = *this;
    std::erase_if(*left.values, [&](const Decimal& value) { return other.Contains(value); });
    return {std::move(left)};
  }
  std::vector<NumberSet> parts;
  NumberSet rest = *this;
  // This splits off the members of `rest` that are outside a constraint.
  const auto split = [&](const NumberSet& outside, const NumberSet& inside) {
    parts.push_back(rest.Intersection(outside, budget));
    rest = rest.Intersection(inside, budget);
  };
  if (other.values) {
    for (const Decimal& value : *other.values)
      split({.high = {value, true}}, {.low = {value, true}});
    parts.push_back(std::move(rest));
    return parts;
  }
  split({.high = {other.low.value, !other.low.exclusive}}, {.low = other.low});
  split({.low = {other.high.value, !other.high.exclusive}}, {.high = other.high});
  if (other.step) split({.non_steps = {*other.step}}, {.step = other.step});
  for (const Decimal& divisor : other.non_steps) split({.step = divisor}, {.non_steps = {divisor}});
  return parts;
}

}  // namespace nibble::grammar
