#pragma once

#include <cmath>

#include "kernels/spec/elementwise.h"

namespace nibble::cuda {

// Every Activation as one formula, so that a kernel needs no branch for it:
//
//     g / (1 + exp(cubic * g^3 + linear * g)) * (u + shift)
//
// where g = min(gate, limit) and u = clamp(up, -limit, limit).
struct GateFormula {
  static GateFormula Of(Activation activation) {
    switch (activation.kind) {
      case Activation::Kind::kSilu:
        break;
      case Activation::Kind::kGeluTanh:  // (1 + tanh v) / 2 is sigmoid(2v), which cannot cancel.
        return {.cubic = -1.59576912f * 0.044715f, .linear = -1.59576912f};
      case Activation::Kind::kClampedSilu:
        return {.linear = -activation.gain, .limit = activation.limit, .shift = 1};
    }
    return {};
  }

  float cubic = 0, linear = -1, limit = INFINITY, shift = 0;
};

}  // namespace nibble::cuda
