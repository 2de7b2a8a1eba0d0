#include "backend/checkpoint/zero_point_formats.h"

#include "absl/strings/str_join.h"
#include "base/math.h"

namespace nibble {
namespace {

absl::Status Misfit(const Tensor& tensor, const WantedMatrix& wanted) {
  return tensor.Error("is ", tensor.Describe(), ", but config.json implies weights of shape [",
                      absl::StrJoin(wanted.shape, ", "),
                      "]; check that config.json belongs to these weights");
}

// Returns the size of a 2-D tensor along `axis`, and fails unless its other axis has the matrix's
// number of rows.
absl::StatusOr<int> SizeAcrossRows(const Tensor& tensor, int axis, const WantedMatrix& wanted) {
  const bool fits = wanted.shape.size() == 2 && tensor.shape.size() == 2 &&
                    tensor.shape[1 - axis] == wanted.rows && tensor.shape[axis] > 0 &&
                    tensor.shape[axis] <= wanted.columns;
  if (!fits) return Misfit(tensor, wanted);
  return static_cast<int>(tensor.shape[axis]);
}

absl::StatusOr<int> BitsOf(const Tensor& codes, int axis, const WantedMatrix& wanted) {
  ASSIGN_OR_RETURN(const int64_t words, SizeAcrossRows(codes, axis, wanted));
  if (words * 32 % wanted.columns != 0) return Misfit(codes, wanted);
  const auto bits = static_cast<int>(words * 32 / wanted.columns);
  if (bits != 4 && bits != 8) return codes.Error("has codes of ", bits, " bits", kUseAnother);
  return bits;
}

// The names of a layout's other tensors, after the module's.
struct Suffixes {
  const char *scales, *zeros, *column_groups;
};

absl::StatusOr<MatrixSource> Read(const Tensor& codes, int bits, Layout layout,
                                  const Suffixes& suffixes, const WantedMatrix& wanted) {
  const TensorTable& tensors = wanted.tensors;
  const bool compressed = layout == Layout::kCompressed;
  RETURN_IF_ERROR(RequireOfType(tensors, codes.name, "I32").status());
  ASSIGN_OR_RETURN(const Tensor* scales, tensors.Require(wanted.module + suffixes.scales));
  ASSIGN_OR_RETURN(const FloatType type, FloatTypeOf(*scales));
  ASSIGN_OR_RETURN(const int groups, SizeAcrossRows(*scales, compressed ? 1 : 0, wanted));
  if (wanted.columns % groups != 0) {
    return scales->Error("cuts ", wanted.columns, " columns into ", groups, " unequal groups",
                         kUseAnother);
  }
  MatrixSource source{.shape = {wanted.rows, wanted.columns,
                                WeightFormat::ZeroPoint(bits, wanted.columns / groups, type)},
                      .data = codes.bytes,
                      .scales = scales->bytes,
                      .layout = layout};

  if (const std::string name = wanted.module + suffixes.zeros; !compressed || tensors.Find(name)) {
    ASSIGN_OR_RETURN(const Tensor* zeros, RequireOfType(tensors, name, "I32"));
    const int words = CeilDiv(wanted.rows, 32 / bits);
    RETURN_IF_ERROR(CheckShape(*zeros, zeros->shape,
                               {compressed ? words : groups, compressed ? groups : words}));
    source.zeros = zeros->bytes;
  }
  if (const std::string name = wanted.module + suffixes.column_groups; tensors.Find(name)) {
    ASSIGN_OR_RETURN(const Tensor* column_groups, RequireOfType(tensors, name, "I32"));
    RETURN_IF_ERROR(CheckShape(*column_groups, column_groups->shape, {wanted.columns}));
    source.has_unread_column_groups = wanted.conventions.headers_only;
    if (!wanted.conventions.headers_only) source.column_groups = column_groups->bytes;
  }
  return source;
}

}  // namespace

absl::StatusOr<MatrixSource> ReadAwqOrGptq(const Tensor& codes, const WantedMatrix& wanted) {
  constexpr Suffixes kSuffixes{".scales", ".qzeros", ".g_idx"};
  // In a 32-bit word, AWQ packs consecutive rows and GPTQ consecutive columns.
  if (codes.shape == std::vector<int64_t>{wanted.columns, CeilDiv(wanted.rows, 8)}) {
    return Read(codes, 4, Layout::kAwq, kSuffixes, wanted);
  }
  ASSIGN_OR_RETURN(const int bits, BitsOf(codes, 0, wanted));
  return Read(codes, bits, wanted.conventions.gptq_v2 ? Layout::kGptqV2 : Layout::kGptq, kSuffixes,
              wanted);
}

absl::StatusOr<MatrixSource> ReadCompressed(const Tensor& codes, const WantedMatrix& wanted) {
  ASSIGN_OR_RETURN(const int bits, BitsOf(codes, 1, wanted));
  return Read(codes, bits, Layout::kCompressed,
              {".weight_scale", ".weight_zero_point", ".weight_g_idx"}, wanted);
}

}  // namespace nibble
