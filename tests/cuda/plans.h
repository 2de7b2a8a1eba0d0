// What the tests ask about a plan of any kernel.
#pragma once

#include <variant>

#include "kernels/cuda/matmul/plan.h"

namespace nibble::test {

inline int SegmentsOf(const cuda::GemmPlan& plan) {
  return std::visit([](const auto& typed) { return typed.segments; }, plan);
}

// If this holds, the number of segments alone decides the bits.
inline bool SumsLeftToRight(const cuda::GemmPlan& plan) {
  const auto* mma = std::get_if<cuda::MmaPlan>(&plan);
  return mma == nullptr || mma->column_warps == 1 || mma->splits == 1;
}

}  // namespace nibble::test
