#include "backend/checkpoint/fp4_formats.h"

#include <cmath>

#include "absl/strings/strip.h"
#include "backend/checkpoint/stacks.h"
#include "kernels/spec/stored.h"

namespace nibble {
namespace {

constexpr int kNvfp4Group = WeightFormat::Nvfp4().group;

// These turn each producer's global scale into the factor of the weights.
using ToFactor = float (*)(float stored);
float FromModelOpt(float factor) { return factor; }
float FromCompressed(float divisor) { return 1 / divisor; }
float FromMlx(float largest_weight) { return largest_weight / (kMaxE2M1 * kMaxE4M3); }

absl::StatusOr<Pieces> ReadMxfp4(const Tensor& codes, const Tensor& scales,
                                 const WantedMatrix& wanted) {
  RETURN_IF_ERROR(CheckShape(scales, scales.shape, wanted.PackedShape(kMxGroup)));
  return SplitStack({.shape = {wanted.rows, wanted.columns, WeightFormat::Table(kMxGroup)},
                     .data = codes.bytes,
                     .scales = scales.bytes,
                     .table = kE2M1,
                     .layout = Layout::kMxfp4},
                    codes, wanted);
}

// `global` has one value in all, one for each expert, or one for each piece.
absl::Status SetGlobalScales(const Tensor& global, ToFactor to_factor, const WantedMatrix& wanted,
                             Pieces& pieces) {
  ASSIGN_OR_RETURN(const FloatType type, FloatTypeOf(global));
  const int64_t count = std::ssize(global.bytes) / BytesOf(type);
  const bool by_expert = count == wanted.experts() || count == wanted.pieces();
  if (count != 1 && !(by_expert && global.shape[0] == wanted.experts())) {
    return global.Error("is ", global.Describe(), ", but must hold one global scale",
                        wanted.is_stack() ? " for each expert" : "", "; quantize the model again");
  }
  if (wanted.conventions.headers_only) return absl::OkStatus();
  for (int index = 0; index < wanted.pieces(); ++index) {
    const float stored = FloatAt(global.bytes.data(), type, index * count / wanted.pieces());
    const float factor = stored > 0 ? to_factor(stored) : 0;
    if (!std::isnormal(factor)) {
      return global.Error("holds ", stored, ", but a global scale must be positive and finite; ",
                          "use another checkpoint of the model");
    }
    pieces[index].global_scale = factor;
  }
  return absl::OkStatus();
}

// Without `global`, the global scale is 1.
absl::StatusOr<Pieces> ReadNvfp4(const Tensor& codes, const Tensor& scales, const Tensor* global,
                                 ToFactor to_factor, const WantedMatrix& wanted) {
  RETURN_IF_ERROR(CheckShape(scales, scales.shape, wanted.PackedShape(kNvfp4Group)));
  const MatrixSource stack{.shape = {wanted.rows, wanted.columns, WeightFormat::Nvfp4()},
                           .data = codes.bytes,
                           .scales = scales.bytes,
                           .layout = Layout::kNvfp4};
  ASSIGN_OR_RETURN(Pieces pieces, SplitStack(stack, codes, wanted));
  if (global != nullptr) RETURN_IF_ERROR(SetGlobalScales(*global, to_factor, wanted, pieces));
  return pieces;
}

}  // namespace

absl::StatusOr<Pieces> ReadFp4(const Tensor& codes, const WantedMatrix& wanted) {
  const TensorTable& tensors = wanted.tensors;
  const std::string stem(absl::StripSuffix(codes.name, "_packed"));
  const bool compressed = stem != codes.name;
  ASSIGN_OR_RETURN(const Tensor* scales, tensors.Require(stem + "_scale"));
  if (scales->dtype != "F8_E4M3" && !IsE8m0(*scales)) {
    return scales->Error("is ", scales->Describe(), " beside 4-bit codes, as in ModelOpt's INT4",
                         kUseAnother);
  }
  RETURN_IF_ERROR(CheckShape(codes, codes.shape, wanted.PackedShape(2)));
  if (IsE8m0(*scales)) return ReadMxfp4(codes, *scales, wanted);
  ASSIGN_OR_RETURN(const Tensor* global,
                   tensors.Require(stem + (compressed ? "_global_scale" : "_scale_2")));
  return ReadNvfp4(codes, *scales, global, compressed ? FromCompressed : FromModelOpt, wanted);
}

absl::StatusOr<Pieces> ReadMlxFp4(const Tensor& codes, const Tensor& scales,
                                  const WantedMatrix& wanted) {
  RETURN_IF_ERROR(CheckShape(codes, codes.shape, wanted.PackedShape(8)));
  if (scales.shape != wanted.PackedShape(kNvfp4Group)) return ReadMxfp4(codes, scales, wanted);
  const std::string name = wanted.module + ".global_scale";
  const Tensor* global = wanted.tensors.Find(name);
  if (global == nullptr && wanted.conventions.modules_with_global_scale.contains(wanted.module)) {
    return wanted.tensors.Require(name).status();
  }
  return ReadNvfp4(codes, scales, global, FromMlx, wanted);
}

}  // namespace nibble
