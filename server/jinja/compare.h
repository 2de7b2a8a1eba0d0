// Python's comparisons. Marks play no part in them.
#pragma once

#include <compare>
#include <vector>

#include "server/jinja/value.h"

namespace nibble::jinja {

bool Equal(const Value& left, const Value& right);

// Fails for types that have no order.
std::partial_ordering Compare(const Value& left, const Value& right);

bool Contains(const Value& container, const Value& item);

// Sorts pairs of a key and an item by key. Equal keys keep their order, in reverse too.
void SortByKey(std::vector<Dict::Entry>& entries, bool reverse = false);

}  // namespace nibble::jinja
