#pragma once

#include <string_view>

#include "server/grammar/text/text_set.h"

namespace nibble::grammar {

// The strings of a `format`: one that JSON Schema defines, or one of Pydantic's for UUIDs and IP
// addresses. Returns null for any other name, which the standard says to ignore.
const TextSet* FindFormat(std::string_view name);

}  // namespace nibble::grammar
