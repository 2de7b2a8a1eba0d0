// What the readers of the formats share.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "backend/checkpoint/quantization_config.h"
#include "backend/checkpoint/safetensors.h"
#include "kernels/spec/weights.h"

namespace nibble {

// The matrix, or stack of matrices, that the model calls for.
struct WantedMatrix {
  const TensorTable& tensors;
  const Conventions& conventions;
  std::string name;
  std::string module;  // `name` without ".weight".
  std::vector<int64_t> shape;
  int rows, columns;  // Of the whole stack.
};

absl::StatusOr<FloatType> FloatTypeOf(const Tensor& tensor);
absl::StatusOr<const Tensor*> RequireOfType(const TensorTable& tensors, const std::string& name,
                                            const std::string& dtype);
absl::Status CheckShape(const Tensor& tensor, const std::vector<int64_t>& found,
                        const std::vector<int64_t>& expected);

}  // namespace nibble
