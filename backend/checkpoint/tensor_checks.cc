#include "backend/checkpoint/tensor_checks.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/math.h"

namespace nibble {

std::vector<int64_t> WantedMatrix::PackedShape(int run) const {
  std::vector<int64_t> packed = shape;
  packed.back() = CeilDiv(columns, run);
  return packed;
}

const Tensor* FindScales(const TensorTable& tensors, const std::string& weight) {
  const Tensor* scales = tensors.Find(weight + "_scale_inv");
  return scales != nullptr ? scales : tensors.Find(weight + "_scale");
}

bool IsE8m0(const Tensor& scales) { return scales.dtype == "U8" || scales.dtype == "F8_E8M0"; }

bool IsAllZero(const Tensor& tensor) {
  return std::ranges::all_of(tensor.bytes, [](std::byte byte) { return byte == std::byte{0}; });
}

absl::StatusOr<FloatType> FloatTypeOf(const Tensor& tensor) {
  if (tensor.dtype == "BF16") return FloatType::kBf16;
  if (tensor.dtype == "F16") return FloatType::kF16;
  if (tensor.dtype == "F32") return FloatType::kF32;
  return tensor.Error("is ", tensor.Describe(),
                      tensor.dtype.starts_with("F8") ? kUseEightBits : kUseAnother);
}

absl::Status CheckShape(const Tensor& tensor, const std::vector<int64_t>& found,
                        const std::vector<int64_t>& expected) {
  if (found == expected) return absl::OkStatus();
  return tensor.Error("has shape [", absl::StrJoin(found, ", "), "], but config.json implies [",
                      absl::StrJoin(expected, ", "),
                      "]; check that config.json belongs to these weights");
}

absl::StatusOr<const Tensor*> RequireOfType(const TensorTable& tensors, const std::string& name,
                                            const std::string& dtype) {
  ASSIGN_OR_RETURN(const Tensor* tensor, tensors.Require(name));
  if (tensor->dtype == dtype) return tensor;
  return tensor->Error("must be ", dtype, ", but is ", tensor->dtype, "; quantize the model again");
}

absl::Status CheckLoadable(const MatrixSource& source, const Tensor& codes) {
  const absl::Status status = source.Validate();
  if (status.ok()) return status;
  return codes.Error("cannot be loaded (", status.message(),
                     "); use another checkpoint of the model");
}

}  // namespace nibble
