#include "server/jinja/compare.h"

#include <algorithm>

#include "server/jinja/limits.h"

namespace nibble::jinja {
namespace {

// A long double holds every 64-bit integer exactly.
long double Exact(const Value& number) {
  if (number.is_integral()) return static_cast<long double>(number.integer());
  return number.number();
}

std::strong_ordering CompareBytes(std::string_view left, std::string_view right) {
  Budget::ChargeBulk(std::min(left.size(), right.size()));
  return left <=> right;
}

bool EqualDicts(const Dict& left, const Dict& right) {
  return left.size() == right.size() &&
         std::all_of(left.begin(), left.end(), [&](const Dict::Entry& entry) {
           const Value* other = right.Find(entry.first);
           return other != nullptr && Equal(entry.second, *other);
         });
}

}  // namespace

bool Equal(const Value& left, const Value& right) {
  Budget::Charge(1);
  if (left.is_number() && right.is_number()) return Exact(left) == Exact(right);
  if (left.kind() != right.kind()) return false;
  switch (left.kind()) {
    case Kind::kUndefined:
      return true;
    case Kind::kString:
      return left.view().size() == right.view().size() &&
             CompareBytes(left.view(), right.view()) == 0;
    case Kind::kLongInt:
      return CompareBytes(left.digits(), right.digits()) == 0;
    case Kind::kList:
    case Kind::kTuple:
    case Kind::kRange:
    case Kind::kView:
      return std::equal(left.begin(), left.end(), right.begin(), right.end(), Equal);
    case Kind::kDict:
      return EqualDicts(left.dict(), right.dict());
    default:
      return left.IsSameAs(right);
  }
}

std::partial_ordering Compare(const Value& left, const Value& right) {
  Budget::Charge(1);
  if (left.is_number() && right.is_number()) return Exact(left) <=> Exact(right);
  if (left.kind() == right.kind()) {
    // UTF-8 sorts as its code points do.
    if (left.is(Kind::kString)) return CompareBytes(left.view(), right.view());
    if (left.is(Kind::kList) || left.is(Kind::kTuple)) {
      const auto [ours, theirs] =
          std::mismatch(left.begin(), left.end(), right.begin(), right.end(), Equal);
      if (ours != left.end() && theirs != right.end()) return Compare(*ours, *theirs);
      return left.items().size() <=> right.items().size();
    }
  }
  left.ExpectDefined();
  right.ExpectDefined();
  Fail("cannot order ", left.type_name(), " and ", right.type_name());
}

bool Contains(const Value& container, const Value& item) {
  if (container.is(Kind::kUndefined)) return false;
  if (container.is(Kind::kString)) return Find(container.view(), item.view()) != kNowhere;
  if (container.is(Kind::kDict)) return container.dict().Find(item) != nullptr;
  if (!container.has_items()) Fail("cannot look for a value in ", container.type_name());
  const auto matches = [&](const Value& other) { return Equal(item, other); };
  if (!container.is(Kind::kGenerator)) {
    return std::any_of(container.begin(), container.end(), matches);
  }
  for (std::vector<Value> next; !(next = container.Take(1)).empty();) {
    if (matches(next[0])) return true;
  }
  return false;
}

void SortByKey(std::vector<Dict::Entry>& entries, bool reverse) {
  std::stable_sort(entries.begin(), entries.end(), [&](const auto& left, const auto& right) {
    return (reverse ? Compare(right.first, left.first) : Compare(left.first, right.first)) < 0;
  });
}

}  // namespace nibble::jinja
