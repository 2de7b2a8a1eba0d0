// The ranges of the server's settings, for the flags that read them and the code that uses them.
#pragma once

#include <cstdint>

namespace nibble {

inline constexpr int kMinContext = 2;

// Far above what is useful, and low enough that a step's indices fit an int.
inline constexpr int kMaxThreads = 4096;
inline constexpr int kMaxSlots = 4096;
inline constexpr int kMaxAdapterPlaces = 1024;
inline constexpr int kMaxBatchTokens = 1 << 18;
inline constexpr int kMaxImageTokens = 16384;
inline constexpr int64_t kMaxCacheTokens = (1 << 30) - 1;

}  // namespace nibble
