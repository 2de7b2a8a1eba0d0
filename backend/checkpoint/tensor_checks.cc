#include "backend/checkpoint/tensor_checks.h"

#include "absl/strings/str_join.h"

namespace nibble {

absl::StatusOr<FloatType> FloatTypeOf(const Tensor& tensor) {
  if (tensor.dtype == "BF16") return FloatType::kBf16;
  if (tensor.dtype == "F16") return FloatType::kF16;
  if (tensor.dtype == "F32") return FloatType::kF32;
  if (tensor.dtype.starts_with("F8")) return tensor.Error("is FP8", kUseEightBits);
  return tensor.Error("is ", tensor.Describe(), kUseAnother);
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

}  // namespace nibble
