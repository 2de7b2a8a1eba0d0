#include "kernels/spec/weights.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/math.h"
#include "kernels/spec/buffer_check.h"
#include "kernels/spec/gguf_blocks.h"
#include "kernels/spec/quantize.h"
#include "kernels/spec/sizes.h"

namespace nibble {
namespace {

using Kind = WeightFormat::Kind;

constexpr int kNestedBlock = 256;

absl::Status CheckTable(const WeightFormat& format, int columns) {
  if (format.bits != 4 || format.type != FloatType::kF32) {
    return Invalid("matrix: a bitsandbytes matrix needs 4 bits and f32 absmax");
  }
  if (format.group < 32 || format.group > 4096 ||
      !std::has_single_bit(static_cast<unsigned>(format.group))) {
    return Invalid("matrix: the block must be a power of two from 32 to 4096, but is ",
                   format.group);
  }
  if (columns % 16 != 0) {
    return Invalid("matrix: a bitsandbytes matrix needs a multiple of 16 columns, but has ",
                   columns);
  }
  return absl::OkStatus();
}

absl::Status CheckAffine(const WeightFormat& format, int columns) {
  if (format.bits < 2 || format.bits > 8 || format.bits == 7) {
    return Invalid("matrix: affine bits must be 2, 3, 4, 5, 6 or 8, but are ", format.bits);
  }
  const bool is_q2_k = format.bits == 2 && format.group == 16;
  if (format.group != 32 && format.group != 64 && format.group != 128 && !is_q2_k) {
    return Invalid("matrix: the affine group must be 32, 64 or 128, but is ", format.group);
  }
  if (columns % format.group != 0) {
    return Invalid("matrix: the affine group (", format.group, ") does not divide the ", columns,
                   " columns");
  }
  return absl::OkStatus();
}

absl::Status CheckZeroPoint(const WeightFormat& format, int columns) {
  if (format.bits != 4 && format.bits != 8) {
    return Invalid("matrix: codes with zero points must have 4 or 8 bits, but have ", format.bits);
  }
  if (format.group <= 0 || format.group % 32 != 0 || columns % format.group != 0) {
    return Invalid("matrix: a group must be a multiple of 32 that divides the ", columns,
                   " columns, but is ", format.group);
  }
  return absl::OkStatus();
}

absl::Status CheckSymmetricOrFp8(const WeightFormat& format, int columns) {
  const bool is_k_quant = format.kind == Kind::kSymmetric && (format.bits == 3 || format.bits == 6);
  if (format.bits != 8 && !is_k_quant) {
    return Invalid(
        "matrix: symmetric codes must have 3, 6 or 8 bits and FP8 codes 8, but these have ",
        format.bits);
  }
  if (columns % 16 != 0) {
    return Invalid("matrix: 8-bit codes need a multiple of 16 columns, but there are ", columns);
  }
  if (is_k_quant ? format.group != 16
                 : format.group != columns && (format.group <= 0 || format.group % 32 != 0)) {
    return Invalid("matrix: a scale must cover ",
                   is_k_quant ? "16 columns" : "a whole row or a multiple of 32 columns",
                   ", but covers ", format.group);
  }
  return absl::OkStatus();
}

absl::Status CheckNvfp4(const WeightFormat& format, int columns) {
  if (format != WeightFormat::Nvfp4()) return Invalid("matrix: NVFP4 has 4 bits in groups of 16");
  if (columns % format.group != 0) {
    return Invalid("matrix: NVFP4 needs a multiple of 16 columns, but there are ", columns);
  }
  return absl::OkStatus();
}

bool LayoutFits(const MatrixSource& source) {
  const WeightFormat& format = source.shape.format;
  switch (source.layout) {
    case Layout::kBitsandbytesOrMlx:
      return format.kind == Kind::kDense || format.kind == Kind::kTable ||
             format.kind == Kind::kAffine;
    case Layout::kMxfp4:
      return format.kind == Kind::kTable && !source.nested;
    case Layout::kAwq:
    case Layout::kGptq:
    case Layout::kGptqV2:
    case Layout::kCompressed:
      return format.kind == Kind::kZeroPoint;
    case Layout::kBytes:
    case Layout::kBytesE8m0:
      return (format.kind == Kind::kFp8 || format.kind == Kind::kSymmetric) && format.bits == 8;
    case Layout::kNvfp4:
      return format.kind == Kind::kNvfp4;
    case Layout::kGguf:
      break;
  }
  const GgufTraits* traits = FindGgufType(static_cast<int>(source.gguf_type));
  return traits != nullptr && traits->format == format && !source.nested;
}

absl::Status CheckTransposition(const char* what, const Transposition& order, int size, int unit) {
  if (order.first < 0 || order.outer < 1 || order.inner < 1 || order.run < 1 ||
      order.first > size || int64_t{order.outer} * order.inner > size ||
      (size - order.first) % (int64_t{order.outer} * order.inner * order.run) != 0) {
    return Invalid("matrix: its ", size, " ", what, " do not divide into whole heads");
  }
  if (order.moves() && (order.first % unit != 0 || order.run % unit != 0)) {
    return Invalid("matrix: its heads of ", order.run, " ", what, " do not consist of groups of ",
                   unit);
  }
  return absl::OkStatus();
}

absl::Status CheckTranspositions(const MatrixSource& source) {
  const MatrixShape& shape = source.shape;
  if ((source.stored_rows.moves() || source.stored_columns.moves()) &&
      source.layout != Layout::kGguf && (shape.format.kind != Kind::kDense || source.random)) {
    return Invalid("matrix: only a stored dense or GGUF matrix can be permuted");
  }
  RETURN_IF_ERROR(CheckTransposition("rows", source.stored_rows, shape.rows, 1));
  return CheckTransposition("columns", source.stored_columns, shape.columns,
                            std::max(shape.format.group, 1));
}

absl::Status CheckInterleaving(const MatrixSource& source) {
  const auto [parts, part, by_column] = source.interleaving;
  if (part < 0 || part >= parts) return Invalid("matrix: it is part ", part, " of ", parts);
  if (!source.interleaving.moves()) return absl::OkStatus();
  const bool is_dense = source.shape.format.kind == Kind::kDense && !source.random;
  const bool has_blocks_by_row =
      source.layout == Layout::kMxfp4 && source.shape.columns % source.shape.format.group == 0;
  if (is_dense || (has_blocks_by_row && !by_column)) return absl::OkStatus();
  return Invalid("matrix: only a stored dense or MXFP4 matrix can be interleaved");
}

absl::Status CheckGguf(const MatrixSource& source) {
  const GgufTraits& traits = TraitsOf(source.gguf_type);
  const MatrixShape& shape = source.shape;
  if (shape.columns % traits.block_weights != 0) {
    return Invalid("matrix: ", traits.name, " needs a multiple of ", traits.block_weights,
                   " columns, but there are ", shape.columns);
  }
  const size_t blocks = static_cast<size_t>(shape.rows) * (shape.columns / traits.block_weights);
  return CheckBuffers("matrix", {{"data", source.data.size(), blocks * traits.block_bytes},
                                 {"scales", source.scales.size(), 0},
                                 {"biases", source.biases.size(), 0},
                                 {"codebook", source.codebook.size(),
                                  GgufMatrix(traits.type, 0, 0, {}).codebook.size()}});
}

absl::Status CheckLayout(const MatrixSource& source) {
  const WeightFormat& format = source.shape.format;
  if (!LayoutFits(source)) return Invalid("matrix: its layout is not one of its format");
  if (source.scale_rows < 1) return Invalid("matrix: a scale must cover at least one row");
  if (!std::isfinite(source.global_scale)) {
    return Invalid("matrix: its global scale is ", source.global_scale);
  }
  if (source.layout == Layout::kAwq && format.bits != 4) {
    return Invalid("matrix: AWQ codes must have 4 bits, but have ", format.bits);
  }
  return absl::OkStatus();
}

std::vector<int32_t> ColumnGroups(const MatrixSource& source) {
  std::vector<int32_t> groups(source.column_groups.size() / sizeof(int32_t));
  std::ranges::copy(source.column_groups, reinterpret_cast<std::byte*>(groups.data()));
  return groups;
}

absl::Status CheckColumnGroups(const MatrixSource& source) {
  const MatrixShape& shape = source.shape;
  const size_t bytes = shape.format.kind == Kind::kZeroPoint ? shape.columns * sizeof(int32_t) : 0;
  RETURN_IF_ERROR(CheckBuffers("matrix", {{"column groups", source.column_groups.size(), bytes}}));
  std::vector<int> counts(shape.columns / shape.format.group);
  for (const int32_t group : ColumnGroups(source)) {
    if (group < 0 || group >= std::ssize(counts) || ++counts[group] > shape.format.group) {
      return Invalid("matrix: its g_idx does not put ", shape.format.group, " columns in each of ",
                     counts.size(), " groups");
    }
  }
  return absl::OkStatus();
}

bool IsNf4(const std::array<float, 16>& table) {
  for (int code = 0; code < 16; ++code) {
    if (std::fabs(table[code] - Nf4Value(code)) > 1e-2f) return false;
  }
  return true;
}

}  // namespace

absl::Status MatrixShape::Validate() const {
  RETURN_IF_ERROR(CheckExtents("matrix", {{"rows", rows}, {"columns", columns}}));
  switch (format.kind) {
    case Kind::kDense:
      break;
    case Kind::kTable:
      return CheckTable(format, columns);
    case Kind::kAffine:
      return CheckAffine(format, columns);
    case Kind::kZeroPoint:
      return CheckZeroPoint(format, columns);
    case Kind::kSymmetric:
    case Kind::kFp8:
      return CheckSymmetricOrFp8(format, columns);
    case Kind::kNvfp4:
      return CheckNvfp4(format, columns);
  }
  return absl::OkStatus();
}

size_t MatrixShape::data_bytes() const {
  const int bits = format.kind == Kind::kDense ? 8 * BytesOf(format.type) : format.bits;
  return static_cast<size_t>(rows) * columns * bits / 8;
}

size_t MatrixShape::scale_count() const {
  if (format.kind == Kind::kDense) return 0;
  if (format.kind != Kind::kTable) return rows * CeilDiv<size_t>(columns, format.group);
  return CeilDiv<size_t>(static_cast<size_t>(rows) * columns, format.group);
}

absl::Status MatrixSource::Validate() const {
  RETURN_IF_ERROR(shape.Validate());
  RETURN_IF_ERROR(CheckLayout(*this));
  RETURN_IF_ERROR(CheckTranspositions(*this));
  RETURN_IF_ERROR(CheckInterleaving(*this));
  if (!column_groups.empty()) RETURN_IF_ERROR(CheckColumnGroups(*this));
  const Kind kind = shape.format.kind;
  if (kind != Kind::kDense && (random || quantize != Quantize::kNo)) {
    return Invalid("matrix: only a dense matrix can be ", random ? "random" : "quantized");
  }
  if (random && !(std::isfinite(random->deviation) && random->deviation >= 0)) {
    return Invalid("matrix: the deviation of random weights must be finite and not negative");
  }
  if (quantize != Quantize::kNo && shape.columns % kQuantizeGroup != 0) {
    return Invalid("matrix: quantizing needs a multiple of ", kQuantizeGroup,
                   " columns, but there are ", shape.columns);
  }
  if (layout == Layout::kGguf) return CheckGguf(*this);
  const size_t count = shape.scale_count();
  if (nested) {
    if (kind != Kind::kTable) return Invalid("matrix: only a bitsandbytes matrix can be nested");
    if (nested->block != kNestedBlock) {
      return Invalid("matrix: the nested block must be ", kNestedBlock, ", but is ", nested->block);
    }
    RETURN_IF_ERROR(CheckBuffers("matrix", {{"nested absmax", nested->absmax.size(),
                                             CeilDiv<size_t>(count, kNestedBlock) * 4},
                                            {"nested table", nested->table.size(), 256 * 4}}));
  }
  const size_t float_bytes = count * BytesOf(shape.format.type);
  const bool symmetric = layout == Layout::kCompressed && zeros.empty();
  // AWQ packs rows into words.
  const MatrixShape stored{RoundUp(shape.rows, layout == Layout::kAwq ? 8 : 1), shape.columns,
                           shape.format};
  const size_t data_bytes = random ? 0 : stored.data_bytes() * interleaving.parts;
  return CheckBuffers("matrix", {{"data", data.size(), data_bytes},
                                 {"scales", scales.size(), scale_bytes()},
                                 {"biases", biases.size(), kind == Kind::kAffine ? float_bytes : 0},
                                 {"zeros", zeros.size(), symmetric ? 0 : zero_bytes()}});
}

size_t MatrixSource::scale_bytes() const {
  if (layout == Layout::kGguf) return 0;
  const bool grid = layout == Layout::kBytes || layout == Layout::kBytesE8m0;
  const size_t count = grid ? CeilDiv<size_t>(shape.rows, scale_rows) *
                                  CeilDiv<size_t>(shape.columns, shape.format.group)
                            : shape.scale_count();
  const bool one_byte = nested || layout == Layout::kMxfp4 || layout == Layout::kBytesE8m0 ||
                        layout == Layout::kNvfp4;
  return count * interleaving.parts * (one_byte ? 1 : BytesOf(shape.format.type));
}

size_t MatrixSource::zero_bytes() const {
  if (shape.format.kind != Kind::kZeroPoint) return 0;
  const auto words = CeilDiv<size_t>(shape.rows, 32 / shape.format.bits);
  return words * sizeof(uint32_t) * (shape.columns / shape.format.group);
}

std::vector<int32_t> MatrixSource::ColumnOrder() const {
  const std::vector<int32_t> groups = ColumnGroups(*this);
  if (std::ranges::is_sorted(groups)) return {};
  std::vector<int32_t> order(groups.size()), counts(groups.size() / shape.format.group);
  for (int32_t column = 0; column < std::ssize(groups); ++column) {
    order[groups[column] * shape.format.group + counts[groups[column]]++] = column;
  }
  return order;
}

MatrixShape MatrixSource::loaded_shape() const {
  MatrixShape loaded = shape;
  if (quantize == Quantize::kNf4) loaded.format = WeightFormat::Table(kQuantizeGroup);
  if (quantize == Quantize::kAffine4) loaded.format = WeightFormat::Affine(4, kQuantizeGroup);
  if (quantize == Quantize::kFp8) loaded.format = WeightFormat::Fp8(shape.columns);
  if (quantize == Quantize::kNvfp4) loaded.format = WeightFormat::Nvfp4();
  loaded.format.is_mxfp4 =
      (layout == Layout::kMxfp4 || (layout == Layout::kGguf && gguf_type == GgufType::kMxfp4)) &&
      shape.columns % shape.format.group == 0;
  return loaded;
}

std::string MatrixSource::format_name() const {
  const WeightFormat format = loaded_shape().format;
  if (layout == Layout::kGguf) return TraitsOf(gguf_type).name;
  if (layout == Layout::kMxfp4) return "mxfp4";
  if (layout == Layout::kCompressed) return absl::StrCat("w", format.bits, "a16-g", format.group);
  switch (format.kind) {
    case Kind::kDense:
      break;
    case Kind::kTable:
      return quantize == Quantize::kNf4 || IsNf4(table) ? "nf4" : "fp4";
    case Kind::kAffine:
      return absl::StrCat("affine", format.bits, "-g", format.group);
    case Kind::kZeroPoint:
      return absl::StrCat(layout == Layout::kAwq ? "awq" : "gptq", format.bits, "-g", format.group);
    case Kind::kSymmetric:
      return absl::StrCat("int", format.bits);
    case Kind::kFp8:
      return layout == Layout::kBytesE8m0 && format.group == 32 && scale_rows == 1 ? "mxfp8"
                                                                                   : "fp8";
    case Kind::kNvfp4:
      return "nvfp4";
  }
  if (format.type == FloatType::kBf16) return "bf16";
  return format.type == FloatType::kF16 ? "f16" : "f32";
}

}  // namespace nibble
