#pragma once

#include <cstdint>
#include <span>

#include "kernels/reference/expected.h"
#include "kernels/spec/vision.h"

namespace nibble::reference {

Values Patches(const PatchesParams& params, std::span<const uint8_t> pixels,
               std::span<const PatchPlace> places);
Values AddPositions(const AddPositionsParams& params, std::span<const Bf16> table,
                    std::span<const PatchPlace> places, std::span<const Bf16> y);
Values LayerNorm(const LayerNormParams& params, std::span<const Bf16> x,
                 std::span<const float> weight, std::span<const float> bias);
Values Gelu(const GeluParams& params, std::span<const Bf16> x);
Values Clamp(const ClampParams& params, std::span<const Bf16> x);
Values AxialRope(const AxialRopeParams& params, std::span<const Bf16> x,
                 std::span<const int32_t> positions, std::span<const uint64_t> turns,
                 std::span<const int32_t> pair_axes);
Values Pool(const PoolParams& params, std::span<const Bf16> x, std::span<const float> scale,
            std::span<const float> shift);

}  // namespace nibble::reference
