// What the readers of the formats share.
#pragma once

#include <cstdint>
#include <list>
#include <string>
#include <vector>

#include "backend/checkpoint/quantization_config.h"
#include "backend/checkpoint/safetensors.h"
#include "kernels/spec/weights.h"

namespace nibble {

inline constexpr int kMxGroup = 32;  // The number of weights that share a scale in MXFP4 and MXFP8.

// Storage for the scales of a stack that have to be rewritten, because one spans two of its pieces.
using DecodedScales = std::list<std::vector<std::byte>>;

// The matrix, or stack of matrices, that the model calls for.
struct WantedMatrix {
  const TensorTable& tensors;
  const Conventions& conventions;
  std::string name;
  std::string module;          // `name` without ".weight".
  std::vector<int64_t> shape;  // {rows, columns}, or {experts, rows, columns} for a stack.
  int rows, columns;           // Of the whole stack.
  int parts = 1;               // It is 2 where each expert's rows are a gate and an up projection.
  DecodedScales* decoded = nullptr;  // Only a stack needs it.

  bool is_stack() const { return shape.size() == 3; }
  int experts() const { return is_stack() ? static_cast<int>(shape[0]) : 1; }
  int pieces() const { return experts() * parts; }
  int piece_rows() const { return rows / pieces(); }
  // Returns the shape of a tensor with an element for every `run` weights of a row.
  std::vector<int64_t> PackedShape(int run) const;
};

// The validated matrices of a WantedMatrix, in the order of their rows.
using Pieces = std::vector<MatrixSource>;

// Returns the scales of the tensor `weight`, or null. They multiply under either of their names.
const Tensor* FindScales(const TensorTable& tensors, const std::string& weight);
// Whether the scales are powers of two, of one byte each.
bool IsE8m0(const Tensor& scales);
bool IsAllZero(const Tensor& tensor);

absl::StatusOr<FloatType> FloatTypeOf(const Tensor& tensor);
absl::StatusOr<const Tensor*> RequireOfType(const TensorTable& tensors, const std::string& name,
                                            const std::string& dtype);
absl::Status CheckShape(const Tensor& tensor, const std::vector<int64_t>& found,
                        const std::vector<int64_t>& expected);
// Validates `source`, and names `codes` in the error.
absl::Status CheckLoadable(const MatrixSource& source, const Tensor& codes);

}  // namespace nibble
