// Weight matrices as checkpoints store them. Each device repacks them into a layout of its own.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/host_device.h"
#include "base/status.h"

namespace nibble {

enum class FloatType { kBf16, kF16, kF32 };

constexpr int BytesOf(FloatType type) { return type == FloatType::kF32 ? 4 : 2; }

struct WeightFormat {
  enum class Kind {
    kDense,      // One float a weight. Devices keep it as bf16.
    kTable,      // bitsandbytes, MXFP4: table[code] * absmax, in blocks over the flattened matrix.
    kAffine,     // MLX: scale * code + bias, in groups within a row.
    kZeroPoint,  // AWQ, GPTQ, compressed-tensors: scale * (code - zero), in the same groups.
    kSymmetric,  // int8, some GGUF types: scale * (code - 2^(bits - 1)), in the same groups.
    kFp8,        // scale * the code as E4M3, in the same groups. A row's last may be short.
    kNvfp4,      // global scale * an E4M3 scale * the code as E2M1, in groups of 16.
  };

  Kind kind = Kind::kDense;
  FloatType type = FloatType::kBf16;  // The type of the dense weights, or of the scales.
  int bits = 0;                       // The width of a code.
  int group = 0;                      // The number of weights that share a scale.
  // Only MatrixSource::loaded_shape sets this, for a table that is MXFP4's and has whole rows.
  bool is_mxfp4 = false;

  static constexpr WeightFormat Dense(FloatType type = FloatType::kBf16) {
    return {Kind::kDense, type, 0, 0};
  }
  static constexpr WeightFormat Table(int block = 64) {
    return {Kind::kTable, FloatType::kF32, 4, block};
  }
  static constexpr WeightFormat Affine(int bits = 4, int group = 64,
                                       FloatType type = FloatType::kBf16) {
    return {Kind::kAffine, type, bits, group};
  }
  static constexpr WeightFormat ZeroPoint(int bits = 4, int group = 128,
                                          FloatType type = FloatType::kF16) {
    return {Kind::kZeroPoint, type, bits, group};
  }
  static constexpr WeightFormat Symmetric(int bits, int group, FloatType type = FloatType::kF32) {
    return {Kind::kSymmetric, type, bits, group};
  }
  // With one scale for a row or for the whole matrix, the group is the number of columns.
  static constexpr WeightFormat Fp8(int group, FloatType type = FloatType::kF32) {
    return {Kind::kFp8, type, 8, group};
  }
  static constexpr WeightFormat Nvfp4() { return {Kind::kNvfp4, FloatType::kF32, 4, 16}; }

  // Whether each group has a bias or a zero point beside its scale.
  constexpr bool has_offsets() const { return kind == Kind::kAffine || kind == Kind::kZeroPoint; }
  friend bool operator==(const WeightFormat&, const WeightFormat&) = default;
};

// Rows are outputs and columns inputs.
struct MatrixShape {
  int rows = 0, columns = 0;
  WeightFormat format;

  absl::Status Validate() const;
  size_t data_bytes() const;   // The stored size of the dense weights or the codes.
  size_t scale_count() const;  // The number of blocks or groups, or 0 if dense.
  friend bool operator==(const MatrixShape&, const MatrixShape&) = default;
};

// How the producer of a checkpoint arranged the bytes. stored.h reads each layout.
enum class Layout {
  kBitsandbytesOrMlx,  // The first for a table, and the second for affine weights. Dense ones too.
  kMxfp4,              // A table whose scales are powers of two, of one byte each.
  // These four have zero points.
  kAwq,
  kGptq,  // Each zero point is stored less one.
  kGptqV2,
  kCompressed,  // compressed-tensors. If it stores no zero points, they are the middle code.
  // FP8 or signed int8, with a byte for each weight. The scales are a grid of blocks, each
  // MatrixSource::scale_rows high and one group wide.
  kBytes,
  kBytesE8m0,  // The same, with scales that are powers of two, of one byte each.
  kNvfp4,      // The first code of a byte is its low nibble, and a scale takes one byte.
  kGguf,       // Blocks that hold their own scales. GgufMatrix makes such a source.
};

enum class GgufType : int;  // gguf_blocks.h has the values.

// How a file has permuted the rows or the columns of a matrix. From index `first` on, every stretch
// that the model takes as [outer][inner][run] is stored as [inner][outer][run].
struct Transposition {
  int first = 0, outer = 1, inner = 1, run = 1;

  NIBBLE_HD constexpr bool moves() const { return outer > 1 && inner > 1; }
  // Returns where the file has the model's `index`.
  NIBBLE_HD constexpr int Stored(int index) const {
    if (!moves() || index < first) return index;
    const int place = (index - first) / run % (outer * inner);
    return index + (place % inner * outer + place / inner - place) * run;
  }
};

// How a file holds a matrix that is not stored by itself, row after row. Its row r is row
// r * parts + part of a matrix with `parts` times its rows, which the views cover whole.
struct Interleaving {
  int parts = 1, part = 0;
  bool by_column = false;  // That matrix is stored column after column.

  NIBBLE_HD constexpr bool moves() const { return parts > 1 || by_column; }
};

// A matrix to load: views of host memory at any alignment, which outlive only the load.
struct MatrixSource {
  struct Nested {
    int block = 256;
    std::span<const std::byte> absmax;  // fp32, one for each `block` scales
    std::span<const std::byte> table;   // 256 fp32
    float offset = 0;
  };
  // bf16 weights from RandomWeight() in quantize.h, in place of `data`.
  struct Random {
    uint64_t seed;
    float deviation;
  };
  // Formats that a dense matrix can take while it loads: see quantize.h.
  enum class Quantize { kNo, kNf4, kAffine4, kFp8, kNvfp4 };

  MatrixShape shape;                  // As stored.
  std::span<const std::byte> data;    // Dense weights, or codes.
  std::span<const std::byte> scales;  // `type`, or one byte each if nested or by the layout.
  std::span<const std::byte> biases;  // Affine: `type`.
  std::array<float, 16> table{};
  std::optional<Nested> nested;
  std::optional<Random> random;
  Quantize quantize = Quantize::kNo;  // Needs a dense format, and columns a multiple of 64.

  Layout layout = Layout::kBitsandbytesOrMlx;
  std::span<const std::byte> zeros;
  // With zero points, an int32 for each column: the group that it is in. Empty if groups are runs
  // of columns.
  std::span<const std::byte> column_groups;
  bool has_unread_column_groups = false;  // The file has them, but only its header was fetched.

  int scale_rows = 1;      // For kBytes and kBytesE8m0. The last block of rows may be short.
  float global_scale = 1;  // For NVFP4. It multiplies.
  GgufType gguf_type{};
  std::span<const std::byte> codebook;  // The vectors that the IQ3 types of GGUF choose from.
  // Only a dense or GGUF matrix may have these. A run of columns must consist of whole groups.
  Transposition stored_rows, stored_columns;
  // Only a dense or an MXFP4 matrix may have this, and only a dense one by column.
  Interleaving interleaving;

  // Checks the shape, the size of each view by name, and that every group has its share of columns.
  absl::Status Validate() const;
  // `shape`, with the format that `quantize` gives: Table(64), Affine(4, 64, kBf16), Fp8(columns)
  // or Nvfp4().
  MatrixShape loaded_shape() const;
  // Such as "bf16", "nf4", "affine4-g64", "awq4-g128" or "q4_k", after `quantize`.
  std::string format_name() const;
  // Returns the columns sorted by group, for GPTQ's activation order (act-order). Devices keep them
  // so, and reorder their inputs to match. It is empty if the columns are in that order already.
  std::vector<int32_t> ColumnOrder() const;
  size_t zero_bytes() const;   // The size of the zero points, where they are stored.
  size_t scale_bytes() const;  // The size that `scales` must have.
};

}  // namespace nibble
