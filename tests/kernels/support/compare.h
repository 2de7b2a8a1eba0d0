#pragma once

#include <gtest/gtest.h>

#include <span>

#include "base/float16.h"
#include "kernels/reference/expected.h"

namespace nibble::test {

// Whether every value is within its own tolerance. A failure counts the misses, and shows the first
// few by row and column.
testing::AssertionResult Matches(std::span<const float> got, const reference::Values& wanted,
                                 size_t columns);
testing::AssertionResult Matches(std::span<const Bf16> got, const reference::Values& wanted,
                                 size_t columns);

testing::AssertionResult SameBits(std::span<const Bf16> got, std::span<const Bf16> wanted,
                                  size_t columns);

}  // namespace nibble::test
