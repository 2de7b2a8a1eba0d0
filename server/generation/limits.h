// The stated limits of docs/configuration.md that do not depend on the model or the protocol.
#pragma once

#include <chrono>
#include <cstdint>

namespace nibble {

inline constexpr int kMaxRequestIdBytes = 256;
inline constexpr int kMaxCacheSaltBytes = 1024;
inline constexpr int kMaxStopStrings = 64;
inline constexpr int kMaxStopStringBytes = 1024;
inline constexpr int kMaxStopTokens = 1024;
inline constexpr int kMaxChoices = 128;

// Tokenizing more than this can take seconds, and 40 times the text in memory.
inline constexpr int64_t kMaxShortTextBytes = 256 << 10;

// An answer that is sent whole: as much as gRPC's clients accept by default.
inline constexpr int64_t kMaxAnswerBytes = 4 << 20;
inline constexpr int64_t kMaxDeltaBytes = 512 << 10;

struct OverloadLimits {
  int max_waiting = 1024;                  // Choices in flight, beyond one for each slot.
  int64_t max_admitted_bytes = 256 << 20;  // Their sizes on the wire, together.
  int64_t max_backlog_bytes = 1 << 20;     // More unread output than this pauses a request.
  // How long a reader may take over one delta, once its request is paused or complete.
  std::chrono::milliseconds stall_timeout = std::chrono::seconds(30);
};

}  // namespace nibble
