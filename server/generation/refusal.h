// The causes of a refusal that clients tell apart, beyond its status code.
#pragma once

#include <optional>
#include <string>

#include "absl/strings/cord.h"
#include "base/status.h"

namespace nibble {

enum class RefusalCause : char {
  kContextLength,    // The prompt does not fit, so an agent may shorten it and try again.
  kUnknownResponse,  // An earlier response is not kept, so an agent may send its messages instead.
};

inline constexpr char kRefusalCauseUrl[] = "nibble/RefusalCause";

inline absl::Status WithCause(RefusalCause cause, absl::Status refusal) {
  refusal.SetPayload(kRefusalCauseUrl, absl::Cord(std::string(1, static_cast<char>(cause))));
  return refusal;
}

inline std::optional<RefusalCause> CauseOf(const absl::Status& status) {
  const auto payload = status.GetPayload(kRefusalCauseUrl);
  if (!payload) return std::nullopt;
  return static_cast<RefusalCause>((*payload)[0]);
}

}  // namespace nibble
