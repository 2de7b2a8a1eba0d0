// The ways in which a request can end, each of which is counted.
#pragma once

namespace nibble {

enum class Outcome { kOk, kCancelled, kRefused, kError };
inline constexpr const char* kOutcomeNames[] = {"ok", "cancelled", "refused", "error"};
// Why one choice of a successful request ended.
enum class Ending { kEos, kStop, kLength, kToolCalls };
enum class Refusal {
  kInvalid,
  kUnauthenticated,
  kUnknownModel,
  kUnsupported,
  kQueueFull,
  kTooLarge,
  kUnavailable,
  kBrokenAdapter
};

}  // namespace nibble
