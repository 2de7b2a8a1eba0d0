#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "server/jinja/value.h"

namespace nibble::jinja {

inline constexpr int kMaxJsonDepth = 100;

// What Python's json.loads gives, with every string and key marked as the caller's. The message of
// a failure continues the name of the text, as in "is not valid JSON". It charges the thread's
// Budget, and so throws if that runs out.
absl::StatusOr<Value> FromCallersJson(std::string_view json);

}  // namespace nibble::jinja
