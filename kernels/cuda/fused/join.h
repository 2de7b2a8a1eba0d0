// The end of a block whose result does not go straight into the residual stream, as in Gemma. A
// norm of that result needs a whole row, which no block of a product holds, so it takes a launch.
// That launch then does all the rest up to the next block's products.
#pragma once

#include <array>
#include <span>

#include "base/float16.h"
#include "kernels/cuda/launch/queue.h"

namespace nibble::cuda {

// An RMSNorm, or with an empty weight none.
struct OptionalNorm {
  std::span<const float> weight;
  float eps = 0;
};

// Leaving out the parts that are empty:
//
//   sum = joint_norm(the sum over the branches of norm(x))
//   residual = (residual + residual_scale * sum) * output_scale
//   y = norm(residual), for each output
//
// Each x and y, and the residual stream, are [tokens][width].
struct BranchJoin {
  static constexpr int kMaxBranches = 2, kMaxOutputs = 3;
  // Rows wider than kMaxFullWidth may have only one branch and one output, and no joint norm.
  static constexpr int kMaxFullWidth = 4096, kMaxWidth = 8192;

  struct Branch {
    std::span<const Bf16> x;
    OptionalNorm norm;
  };
  struct Output {
    OptionalNorm norm;
    std::span<Bf16> y;
  };

  int tokens, width;  // The width is a multiple of 8.
  std::span<Bf16> residual;
  std::array<Branch, kMaxBranches> branches{};
  OptionalNorm joint_norm{};
  float residual_scale = 1, output_scale = 1;
  std::array<Output, kMaxOutputs> outputs{};
};

cudaError_t LaunchBranchJoin(const Queue& queue, const BranchJoin& join);

}  // namespace nibble::cuda
