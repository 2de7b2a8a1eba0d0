// The methods of Python's str that filters also use.
#pragma once

#include <vector>

#include "server/jinja/arguments.h"
#include "server/jinja/value.h"

namespace nibble::jinja {

Value Strip(const Value& text, const Arguments& arguments);

// A negative `count` replaces all.
String Replace(const String& text, std::string_view old, const String& replacement, int64_t count);

std::vector<Value> SplitLines(const String& text, bool keep_ends);

}  // namespace nibble::jinja
