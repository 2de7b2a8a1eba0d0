// The causes of a refusal that clients tell apart, beyond its status code.
#pragma once

#include <optional>
#include <string>

#include "absl/strings/cord.h"
#include "base/status.h"
#include "server/generation/limits.h"

namespace nibble {

enum class RefusalCause : char {
  kContextLength,    // The prompt does not fit, so an agent may shorten it and try again.
  kUnknownResponse,  // An earlier response is not kept, so an agent may send its messages instead.
  kTooLarge,         // The request passes a limit on its size.
};

inline constexpr char kRefusalCauseUrl[] = "nibble/RefusalCause";

inline absl::Status WithCause(RefusalCause cause, absl::Status refusal) {
  refusal.SetPayload(kRefusalCauseUrl, absl::Cord(std::string(1, static_cast<char>(cause))));
  return refusal;
}

// Refuses a request that has too many bytes outside its images.
inline absl::Status CheckBytesBesideImages(int64_t bytes) {
  if (bytes <= kMaxBytesBesideImages) return absl::OkStatus();
  return WithCause(RefusalCause::kTooLarge,
                   absl::ResourceExhaustedError(
                       absl::StrCat("a request is limited to ", kMaxBytesBesideImages,
                                    " bytes beside its images, but has at least ", bytes)));
}

inline std::optional<RefusalCause> CauseOf(const absl::Status& status) {
  const auto payload = status.GetPayload(kRefusalCauseUrl);
  if (!payload) return std::nullopt;
  return static_cast<RefusalCause>((*payload)[0]);
}

}  // namespace nibble
