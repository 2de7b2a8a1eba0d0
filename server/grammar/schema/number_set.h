#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "server/grammar/budget.h"
#include "server/grammar/schema/decimal.h"

namespace nibble::grammar {

// A reader with doubles would take a greater magnitude as infinity, and a lesser one as zero.
const Decimal& LargestMagnitude();
const Decimal& SmallestMagnitude();

struct Bound {
  Decimal value;
  bool exclusive = false;

  Bound operator-() const { return {-value, exclusive}; }
  bool operator==(const Bound&) const = default;
};

// These return the stricter of two lower bounds, and of two upper bounds.
const Bound& Higher(const Bound& a, const Bound& b);
const Bound& Lower(const Bound& a, const Bound& b);

// The numbers that meet all of some constraints.
struct NumberSet {
  // The spellings of a number, from the most to the fewest.
  enum class Notation { kAny, kInteger, kDigitsOnly };

  bool Contains(const Decimal& number) const;
  // The least member within two bounds that is not in the sorted list `excluded`. Where the members
  // are dense and so have no least one, it returns the lower bound. `values` must be unset.
  std::optional<Decimal> FirstBetween(const Bound& from, const Bound& to,
                                      std::span<const Decimal> excluded) const;
  bool empty() const { return values ? values->empty() : !FirstBetween(low, high, {}); }
  // The number of members, or kMany if there are more than an answer would list.
  int64_t Count(Budget& budget) const;

  NumberSet Intersection(const NumberSet& other, Budget& budget) const;
  // The result's sets do not overlap.
  std::vector<NumberSet> Without(const NumberSet& other, Budget& budget) const;

  // If this sorted list is set, it alone gives the members.
  std::optional<std::vector<Decimal>> values = {};
  Bound low{-LargestMagnitude()}, high{LargestMagnitude()};
  std::optional<Decimal> step = {};     // Every member is a multiple of this.
  std::vector<Decimal> non_steps = {};  // No member is a multiple of one of these.
  Notation notation = Notation::kAny;
};

}  // namespace nibble::grammar
