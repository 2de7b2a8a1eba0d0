// The sizes of a GPU's steps when --max-batch-tokens is not given. See "Large steps" in
// docs/scheduling.md.
#pragma once

#include <cstddef>

namespace nibble {

// The tokens of a step while any request is generating.
inline constexpr int kPacedStepTokens = 4096;

// The tokens of a large step, which only reads prompts. A mixture needs more, since each expert
// gets only a share of them.
inline constexpr int kLargeDenseStepTokens = 8192;
inline constexpr int kLargeMixtureStepTokens = 16384;
// The floating-point operations of a large step. A newcomer or a cancel waits for up to two steps.
inline constexpr double kLargeStepOperations = 400e12;

// A large step's tokens are halved until its workspaces add at most this share of the memory that
// the cache would have had, and leave at least this much for the cache.
inline constexpr double kLargeStepMemoryShare = 0.08;
inline constexpr size_t kLargeStepLeastLeftBytes = size_t{24} << 30;

}  // namespace nibble
