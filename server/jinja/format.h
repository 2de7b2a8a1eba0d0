// Python's two ways to fill a pattern, with plain fields only: no widths or precisions.
#pragma once

#include "server/jinja/arguments.h"
#include "server/jinja/value.h"

namespace nibble::jinja {

// %s, %r and %d. `values` is a tuple, or the one value.
String FormatWithPercent(const String& pattern, const Value& values);

// {}, {0} and {name}.
String FormatWithBraces(const String& pattern, const Arguments& arguments);

}  // namespace nibble::jinja
