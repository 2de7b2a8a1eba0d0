#pragma once

#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

namespace nibble {

// Debian's Abseil has a string_view of its own, which StrCat needs in place of the standard one.
inline absl::string_view Text(std::string_view text) { return {text.data(), text.size()}; }

// An INVALID_ARGUMENT whose message is the pieces joined.
template <class... Pieces>
absl::Status Invalid(const Pieces&... pieces) {
  return absl::InvalidArgumentError(absl::StrCat(pieces...));
}

// The same status, with "context: " before its message.
inline absl::Status InContext(std::string_view context, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(Text(context), ": ", status.message())};
}

}  // namespace nibble

#define NIBBLE_JOIN_INNER(a, b) a##b
#define NIBBLE_JOIN(a, b) NIBBLE_JOIN_INNER(a, b)

#define RETURN_IF_ERROR(...)                                                                   \
  do {                                                                                         \
    if (absl::Status nibble_status = (__VA_ARGS__); !nibble_status.ok()) return nibble_status; \
  } while (false)

// ASSIGN_OR_RETURN(const auto value, MakeValue());
#define ASSIGN_OR_RETURN(target, ...) \
  NIBBLE_ASSIGN_OR_RETURN(NIBBLE_JOIN(nibble_result_, __LINE__), target, __VA_ARGS__)
#define NIBBLE_ASSIGN_OR_RETURN(result, target, ...) \
  auto result = (__VA_ARGS__);                       \
  if (!result.ok()) return result.status();          \
  target = *std::move(result)
