// What a template can name without defining it. Each Find gives null for a name that it lacks.
#pragma once

#include <string_view>

#include "server/jinja/arguments.h"
#include "server/jinja/value.h"

namespace nibble::jinja {

Builtin FindFilter(std::string_view name);
Builtin FindTest(std::string_view name);
Builtin FindStringMethod(std::string_view name);
// Of functions that need no interpreter. They ignore their subject.
Builtin FindGlobal(std::string_view name);

// The part of FindFilter that takes lists and dicts.
Builtin FindCollectionFilter(std::string_view name);

// What `dict(...)` gives.
Dict MakeDict(const Arguments& arguments);

// A number without its fraction.
Value Truncate(const Value& number);

}  // namespace nibble::jinja
