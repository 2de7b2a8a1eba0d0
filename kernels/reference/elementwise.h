#pragma once

#include <cstdint>
#include <span>

#include "kernels/reference/expected.h"
#include "kernels/spec/elementwise.h"
#include "kernels/spec/rope.h"

namespace nibble::reference {

// The number that a bit pattern stands for.
double Decode(uint32_t bits, FloatType type);
// The nearest number of that type, ties to even.
double Round(double value, FloatType type);

// `weight` is empty for the unit form.
Values RmsNorm(const RmsNormParams& params, std::span<const Bf16> x, std::span<const float> weight);
Values GatedActivation(Activation activation, std::span<const Bf16> gate, std::span<const Bf16> up);
// One element of GatedActivation, from inputs that a device knows only within their tolerances.
Expected Gate(Activation activation, Expected gate, Expected up);
Values SigmoidGate(const SigmoidGateParams& params, std::span<const Bf16> gate,
                   std::span<const Bf16> y);
Values Add(const AddParams& params, std::span<const Bf16> x, std::span<const Bf16> y);
Values SoftCap(double cap, std::span<const float> logits);
Values Gather(int columns, std::span<const Bf16> x, std::span<const int32_t> indices);
// Rotates one pair of exact elements in place.
void Turn(double angle, double magnitude, Expected& first, Expected& second);
Values Rope(const RopeParams& params, std::span<const Bf16> x, std::span<const int32_t> positions);

}  // namespace nibble::reference
