#pragma once

#include <span>
#include <vector>

#include "kernels/reference/expected.h"
#include "kernels/spec/drafting.h"

namespace nibble::reference {

// One half of one row of a join. A device knows `x` only within its tolerances.
Values InnerNormed(const Values& x, const InnerNorm& norm);

Values BlockConvolution(const BlockConvolutionParams& params, std::span<const Bf16> x,
                        std::span<const float> base, std::span<const Bf16> dynamic,
                        std::span<const Bf16> y);

// The logits from which SelectDraftsParams samples a draft. Tokens that are no candidates get
// -kLargestLogit. The codebooks are [vocabulary][rank].
std::vector<float> SelectorLogits(std::span<const float> logits, std::span<const int> candidates,
                                  int before, std::span<const Bf16> hidden,
                                  const Values& predecessors, const Values& successors,
                                  double pair_scale);

// One row.
Values KeepClusters(int kept, std::span<const float> scores, std::span<const int32_t> tokens,
                    std::span<const float> logits);

}  // namespace nibble::reference
