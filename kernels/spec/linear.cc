#include "kernels/spec/linear.h"

#include "kernels/spec/buffer_check.h"
#include "kernels/spec/sizes.h"

namespace nibble {

absl::Status LinearParams::Validate() const {
  RETURN_IF_ERROR(matrix.Validate());
  RETURN_IF_ERROR(CheckExtents("linear", {{"tokens", tokens}, {"rows", matrix.rows}}));
  RETURN_IF_ERROR(CheckExtents("linear", {{"tokens", tokens}, {"columns", matrix.columns}}));
  if (output == FloatType::kF16) return Invalid("linear: output must be bf16 or f32, but is f16");
  return absl::OkStatus();
}

size_t LinearParams::output_bytes() const {
  return static_cast<size_t>(tokens) * matrix.rows * BytesOf(output);
}

absl::Status EmbeddingParams::Validate() const {
  RETURN_IF_ERROR(matrix.Validate());
  RETURN_IF_ERROR(CheckExtents("embedding", {{"tokens", tokens}, {"columns", matrix.columns}}));
  if (recent_count < 0) {
    return Invalid("embedding: recent_count must not be negative, but is ", recent_count);
  }
  return CheckFinite("embedding", "scale", scale);
}

size_t EmbeddingParams::output_elements() const {
  return static_cast<size_t>(tokens) * matrix.columns;
}

absl::Status CheckWeights(const char* kernel, const Matrix* weights, const MatrixShape& expected) {
  if (weights == nullptr) return Invalid(kernel, ": buffer 'weights' is null");
  const MatrixShape& actual = weights->shape();
  if (actual == expected) return absl::OkStatus();
  return Invalid(kernel, ": buffer 'weights' is ", actual.rows, " x ", actual.columns,
                 actual.format == expected.format ? "" : " in another format", ", but needs ",
                 expected.rows, " x ", expected.columns);
}

}  // namespace nibble
