// Under `uniqueItems`, a value may be begun only if it can end up unlike the earlier items. That is
// so while it has more endings than there are earlier items that begin the same way.
#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "server/grammar/schema/rules.h"

namespace nibble::grammar {

bool Allows(const ValueRule& rule, const Json& value);
bool Allows(const ArrayRule& rule, const Json& array);
bool Allows(const ObjectRule& rule, const Json& object);

// These count the ways to finish an array that has `size` items, and an object that has the keys
// for which `has_key` holds. They stop at kMany, and never count too few.
int64_t CountEndings(const ArrayRule& rule, int size);
int64_t CountEndings(const ObjectRule& rule, absl::FunctionRef<bool(const std::string&)> has_key);

// Sets `count` in every rule that describes a unique item or a part of one.
void CountUniqueItems(SchemaRules& rules, Budget& budget);

}  // namespace nibble::grammar
