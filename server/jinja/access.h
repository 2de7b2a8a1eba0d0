// Reading the parts of a value, as Jinja's immutable sandbox does.
#pragma once

#include <cstdint>

#include "server/jinja/value.h"

namespace nibble::jinja {

// value.name prefers a method to a dict's entry, and value[key] the entry. What is missing is
// undefined, but looking inside an undefined value fails.
Value GetAttribute(const Value& value, const Value& name);
Value GetItem(const Value& value, const Value& key);

// A bound that is left out is none.
Value Slice(const Value& value, const Value& start, const Value& stop, const Value& step);

int64_t Length(const Value& value);

bool IsIterable(const Value& value);
// What a loop over the value visits, as something that has items().
Value Iterate(const Value& value);

// A dict's keys and values, as tuples.
std::vector<Value> Pairs(const Dict& dict);

}  // namespace nibble::jinja
