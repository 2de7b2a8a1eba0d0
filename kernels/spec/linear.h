// The kernels that read a weight matrix. All spans are device memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/float16.h"
#include "kernels/spec/validated.h"
#include "kernels/spec/weights.h"

namespace nibble {

// A matrix that Device::Load has repacked. Only that device can use it.
class Matrix {
 public:
  virtual ~Matrix() = default;
  const MatrixShape& shape() const { return shape_; }  // MatrixSource::loaded_shape()
  virtual size_t bytes() const = 0;                    // Of device memory.

 protected:
  explicit Matrix(const MatrixShape& shape) : shape_(shape) {}

 private:
  MatrixShape shape_;
};

// y = x W^T + bias, summed in fp32. A device may round each weight, scale and table entry to bf16.
struct LinearParams {
  int tokens;
  MatrixShape matrix;
  bool has_bias = false;
  FloatType output = FloatType::kBf16;  // Or kF32.

  absl::Status Validate() const;
  size_t output_bytes() const;
};
using LinearSpec = Validated<LinearParams>;
struct LinearPlan;
struct LinearBuffers {
  std::span<const Bf16> x;  // [tokens][columns]
  const Matrix* weights;
  std::span<const float> bias;  // [rows], or empty
  std::span<std::byte> y;       // [tokens][rows] of `output`

  absl::Status Check(const LinearPlan& plan) const;
};

enum class LinearPath { kGemv, kQmm };

// What Device::Compile chose.
struct LinearPlan {
  using Buffers = LinearBuffers;
  static constexpr char kName[] = "linear";

  LinearSpec spec;
  LinearPath path;
};

// y[t] = row ids[t] of a matrix that has no ColumnOrder. A negative id stands for recent[-1 - id]:
// a token that the device sampled and the host has not seen, or token 0 if that sample failed and
// is negative too. The caller guarantees that both are in range.
struct EmbeddingParams {
  using Buffers = struct EmbeddingBuffers;
  static constexpr char kName[] = "embedding";

  int tokens;
  MatrixShape matrix;
  int recent_count = 0;
  float scale = 1;  // y = bf16(bf16(weight) * scale)

  absl::Status Validate() const;
  size_t output_elements() const;
};
using EmbeddingSpec = Validated<EmbeddingParams>;
struct EmbeddingBuffers {
  std::span<const int32_t> ids;     // [tokens]
  std::span<const int32_t> recent;  // [recent_count]
  const Matrix* weights;
  std::span<Bf16> y;  // [tokens][columns]

  absl::Status Check(const EmbeddingParams& params) const;
};

}  // namespace nibble
