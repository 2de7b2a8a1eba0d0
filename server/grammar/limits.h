// The stated limits of docs/structured-output.md, which bound the time and memory of a format.
#pragma once

#include <cstddef>
#include <cstdint>

namespace nibble::grammar {

inline constexpr size_t kMaxSchemaBytes = 1 << 20;
inline constexpr size_t kMaxPatternBytes = 32 << 10;
inline constexpr size_t kMaxChoicesBytes = 256 << 10;
// The deepest brackets in a schema's text, and the deepest groups in a pattern.
inline constexpr int kMaxNesting = 128;
// The longest chain of $ref, allOf and their kin that describes one value.
inline constexpr int kMaxReferenceChain = 256;
// The most alternatives for one value, once anyOf, oneOf and their kin are multiplied out.
inline constexpr size_t kMaxAlternatives = 4096;

// The work of compiling, in the steps of budget.h.
inline constexpr int64_t kQuickCompileSteps = 500'000;
inline constexpr int64_t kMaxCompileSteps = 16'000'000;

// These limits apply while an answer is written. A step of a mask is one byte offered to one
// thread.
inline constexpr int kMaxAnswerDepth = 512;
inline constexpr size_t kMaxThreads = 16'384;
inline constexpr int64_t kMaxMaskSteps = 8'000'000;

inline constexpr size_t kProgramCacheBytes = 64 << 20;
inline constexpr size_t kMaskCacheBytes = 64 << 20;

}  // namespace nibble::grammar
