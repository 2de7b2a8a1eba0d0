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

absl::Status LinearBuffers::Check(const LinearPlan& plan) const {
  const LinearParams& params = *plan.spec;
  if (plan.path == LinearPath::kGemv && params.tokens != 1) {
    return Invalid("linear: GEMV takes one token, but there are ", params.tokens);
  }
  const size_t biases = params.has_bias ? params.matrix.rows : 0;
  RETURN_IF_ERROR(CheckWeights(plan.kName, weights, params.matrix));
  return CheckBuffers(plan.kName, {{"x", x.size(), Elements(params.tokens, params.matrix.columns)},
                                   {"bias", bias.size(), biases},
                                   {"y", y.size(), params.output_bytes()}});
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

absl::Status EmbeddingBuffers::Check(const EmbeddingParams& params) const {
  const size_t tokens = params.tokens, recent_count = params.recent_count;
  RETURN_IF_ERROR(CheckWeights(params.kName, weights, params.matrix));
  return CheckBuffers(params.kName, {{"ids", ids.size(), tokens},
                                     {"recent", recent.size(), recent_count},
                                     {"y", y.size(), params.output_elements()}});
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
