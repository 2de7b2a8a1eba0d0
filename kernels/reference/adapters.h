#pragma once

#include <span>

#include "kernels/reference/expected.h"
#include "kernels/spec/adapters.h"

namespace nibble::reference {

// One token's row of LowRankParams' y, which held `before`. The factors are in host memory.
Values LowRankRow(const LowRank& factors, std::span<const Bf16> x, std::span<const Bf16> before);

}  // namespace nibble::reference
