// XGrammar passes over in silence what it does not understand, so it never sees a caller's schema.
// It gets a plain one: a few keywords, in combinations that it is known to enforce, and whose
// values are all valid under the caller's.
#pragma once

#include <string>

#include "base/status.h"
#include "server/grammar/output_format.h"

namespace nibble {

// INVALID_ARGUMENT names what is malformed, not supported or over a limit, and its place.
absl::StatusOr<std::string> PlainSchema(const JsonSchemaFormat& format);
absl::StatusOr<std::string> PlainSchema(const ToolCallFormat& format);

}  // namespace nibble
