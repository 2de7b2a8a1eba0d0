// Tells the format of each tensor from the tensors beside it. The configs' lists of unquantized
// modules are not used, because they are often wrong.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "backend/checkpoint/quantization_config.h"
#include "backend/checkpoint/safetensors.h"
#include "backend/checkpoint/tensor_checks.h"
#include "backend/model/model_spec.h"
#include "base/json_file.h"
#include "kernels/spec/experts.h"
#include "kernels/spec/weights.h"

namespace nibble {

// The tensor with the weights or the codes of the matrix `name`, in any format. Null if none.
const Tensor* FindWeights(const TensorTable& tensors, const std::string& name);

// A validated source that views `tensors`. `shape` is {rows, columns}.
absl::StatusOr<MatrixSource> ReadMatrix(const TensorTable& tensors, const Conventions& conventions,
                                        const std::string& name, const std::vector<int64_t>& shape);
// The same for a tensor that stacks `parts` matrices for each expert of a bank. The sources may
// also view scales that the call appends to `decoded`.
absl::StatusOr<Pieces> ReadStack(const TensorTable& tensors, const Conventions& conventions,
                                 const std::string& name, const BankShape& shape, int parts,
                                 DecodedScales& decoded);
// The values of a tensor, which must have this shape and be finite.
absl::StatusOr<std::vector<float>> ReadFloats(const Tensor& tensor,
                                              const std::vector<int64_t>& shape);
absl::StatusOr<std::vector<float>> ReadVector(const TensorTable& tensors, const VectorSpec& spec);

// MLX stores a convolution as [channels][width][1], and PyTorch as [channels][1][width].
bool IsMlxConvolution(const Tensor& tensor);

}  // namespace nibble
