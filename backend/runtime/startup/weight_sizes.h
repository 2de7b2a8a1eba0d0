// The device memory that a checkpoint's weights will take, worked out without loading them.
#pragma once

#include <cstddef>
#include <set>
#include <span>
#include <string>

#include "backend/checkpoint/adapter_set.h"
#include "backend/checkpoint/weights.h"

namespace nibble {

struct WeightSizes {
  size_t bytes = 0;            // Of the matrices, the experts and the adapters.
  size_t quantized_bytes = 0;  // What those would take with --quantize affine4.
  std::set<std::string> formats;
  // Whether any matrix, experts aside, is or may be in activation order.
  bool has_column_order = false;
};

// A matrix's size without a device's padding. Devices keep dense weights, scales, biases and zero
// points in at least 16 bits each.
size_t LeastBytes(const MatrixShape& shape);

absl::StatusOr<WeightSizes> MeasureWeights(const ModelSpec& spec, const Weights& weights,
                                           const AdapterSet& adapters = {},
                                           size_t (*bytes_of)(const MatrixShape&) = LeastBytes);

}  // namespace nibble
