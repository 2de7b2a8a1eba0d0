#pragma once

#include <cstdint>
#include <span>

#include "kernels/reference/expected.h"
#include "kernels/spec/linear.h"

namespace nibble::reference {

// The [rows][columns] weights of a valid source, after `random` and `quantize`. The tolerances
// allow for rounding each scale, bias, table entry and weight to bf16, and for affine codes that
// are counted from the middle of their range.
Values Weights(const MatrixSource& source);

// `weights` come from Weights(), and `bias` may be empty. The signs of x should be random.
Values Linear(const LinearParams& params, std::span<const Bf16> x, const Values& weights,
              std::span<const float> bias);

Values Embedding(int columns, std::span<const int32_t> ids, std::span<const int32_t> recent,
                 const Values& weights);

}  // namespace nibble::reference
