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

// Of a request without its images. The protocols limit the whole.
inline constexpr int64_t kMaxBytesBesideImages = 8 << 20;
// Of one conversation. The pixels bound the time that decoding takes.
inline constexpr int kMaxImages = 256;
inline constexpr int64_t kMaxTotalPixels = 1 << 30;

// Tokenizing more than this can take seconds, and 40 times the text in memory.
inline constexpr int64_t kMaxShortTextBytes = 256 << 10;

// An answer that is sent whole: as much as gRPC's clients accept by default.
inline constexpr int64_t kMaxAnswerBytes = 4 << 20;
inline constexpr int64_t kMaxDeltaBytes = 512 << 10;

// The least memory for answers in which the largest one fits.
inline constexpr int kMinAnswerMib = 32;

struct OverloadLimits {
  int max_waiting = 1024;                   // Choices in flight, beyond one for each slot.
  int64_t max_in_flight_bytes = 256 << 20;  // Their memory together: see request_memory.h.
  int64_t max_backlog_bytes = 1 << 20;      // More unread output than this pauses a request.
  int answer_mib = 256;                     // The size of the AnswerBudget.
  // How long a reader may take over one delta, once its request is paused or complete, or over a
  // whole gRPC answer.
  std::chrono::milliseconds stall_timeout = std::chrono::seconds(30);
  // An HTTP stream that has been silent for this long sends a comment, so that proxies keep it.
  std::chrono::milliseconds keep_alive = std::chrono::seconds(10);
};

}  // namespace nibble
