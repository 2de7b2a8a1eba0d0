#pragma once

#include <string_view>

#include "server/jinja/syntax.h"

namespace nibble::jinja {

// Throws an Error with its line.
Program ParseProgram(std::string_view source);

}  // namespace nibble::jinja
