#pragma once

#include <memory>

#include "base/status.h"
#include "server/grammar/budget.h"
#include "server/grammar/grammar.h"
#include "server/grammar/schema/rules.h"

namespace nibble::grammar {

// Compiles a value's schema, whatever its `lenient` says. INVALID_ARGUMENT names what is malformed,
// not supported or over a limit, and its place. Other codes are the budget's.
absl::StatusOr<std::unique_ptr<const SchemaRules>> CompileSchema(const Grammar::Value& value,
                                                                 Budget& budget);

}  // namespace nibble::grammar
