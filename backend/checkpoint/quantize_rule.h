#pragma once

#include <spdlog/spdlog.h>

#include "backend/model/model_spec.h"
#include "kernels/spec/quantize.h"
#include "kernels/spec/weights.h"

namespace nibble {

// `source` with --quantize applied. Each format packs the matrices that its producer packs.
inline MatrixSource WithQuantize(MatrixSource source, MatrixSpec::Role role,
                                 MatrixSource::Quantize quantize) {
  const bool packable = source.shape.format.kind == WeightFormat::Kind::kDense &&
                        source.shape.columns % kQuantizeGroup == 0;
  const bool exempt =
      role == MatrixSpec::Role::kRouter ||  // It is small, and errors change the routing.
      source.shape.rows == 1 ||             // So is a shared expert's gate.
      (quantize != MatrixSource::Quantize::kAffine4 && role != MatrixSpec::Role::kProjection);
  if (packable && !exempt) source.quantize = quantize;
  return source;
}

inline void WarnThatQuantizeHasNoEffect() {
  spdlog::warn(
      "--quantize has no effect: the matrices are quantized already, or their columns are not a "
      "multiple of {}",
      kQuantizeGroup);
}

}  // namespace nibble
