#include "kernels/cpu/matrix.h"

#include <bit>
#include <cstring>
#include <numeric>

#include "base/host_limits.h"
#include "base/math.h"
#include "kernels/cpu/memory.h"
#include "kernels/spec/quantize.h"
#include "kernels/spec/stored.h"

namespace nibble::cpu {

static_assert(std::endian::native == std::endian::little);

using Kind = WeightFormat::Kind;

// Moves one row of a source into its lane of a panel.
class PanelMatrix::RowWriter {
 public:
  RowWriter(const PanelMatrix& matrix, const MatrixSource& source, int64_t row)
      : matrix_(matrix),
        source_(source),
        stored_(StoredMatrix::Of(source)),
        columns_(source.shape.columns),
        first_(row * columns_),
        lane_(row % matrix.panel_rows_),
        codes_(matrix.panel_memory(row / matrix.panel_rows_)),
        scales_(codes_ + matrix.code_bytes_),
        biases_(scales_ + matrix.scale_bytes_) {}

  void Write() const {
    if (matrix_.has_k_blocks_) {
      return WriteKBlocks(stored_, first_ / columns_, reinterpret_cast<uint32_t*>(codes_) + lane_,
                          matrix_.panel_rows_);
    }
    if (source_.quantize != MatrixSource::Quantize::kNo) return Quantize();
    if (matrix_.format_.kind == Kind::kDense) return CopyDense();
    if (source_.shape.format.kind == Kind::kZeroPoint) return ConvertZeroPoints();
    if (source_.layout == Layout::kGguf) return ConvertGguf();
    const WeightFormat& format = matrix_.format_;
    const std::byte* const codes = stored_.data + stored_.Place(first_) * format.bits / 8;
    PutCodes(0, codes, columns_ * format.bits / 32);
    if (format.kind == Kind::kNvfp4) Put(biases_, 0, stored_.global_scale);
    // The loops read FP8's NaN as a number, so the scales carry it.
    const bool has_nan =
        format.kind == Kind::kFp8 && (std::memchr(codes, 0x7f, columns_) != nullptr ||
                                      std::memchr(codes, 0xff, columns_) != nullptr);
    for (int64_t group = 0; group * format.group < columns_; ++group) {
      const int64_t index = first_ + group * format.group;
      if (!format.has_offsets()) {
        PutFloat(scales_, group, has_nan ? NAN : stored_.Scale(index));
      } else if (format.type == FloatType::kF32) {
        CopyScaleAndBias<uint32_t>(group, index / format.group);
      } else {
        CopyScaleAndBias<uint16_t>(group, index / format.group);
      }
    }
  }

 private:
  template <class T>
  static T Get(const std::byte* array, int64_t index) {
    T value;
    std::memcpy(&value, array + index * sizeof(T), sizeof(T));
    return value;
  }

  template <class T>
  void Put(std::byte* array, int64_t index, T value) const {
    std::memcpy(array + (index * matrix_.panel_rows_ + lane_) * sizeof(T), &value, sizeof(T));
  }

  // The value must be one that the format's type holds.
  void PutFloat(std::byte* array, int64_t index, float value) const {
    switch (matrix_.format_.type) {
      case FloatType::kBf16:
        return Put(array, index, ToBf16(value));
      case FloatType::kF16:
        return Put(array, index, ToF16(value));
      case FloatType::kF32:
        return Put(array, index, value);
    }
  }

  template <class Bits>
  void CopyScaleAndBias(int64_t group, int64_t stored_group) const {
    Put(scales_, group, Get<Bits>(stored_.scales, stored_group));
    Put(biases_, group, Get<Bits>(stored_.biases, stored_group));
  }

  void PutCodes(int64_t first_word, const std::byte* stored, int64_t words) const {
    const bool high_nibble_first =
        matrix_.format_.kind == Kind::kTable && source_.layout == Layout::kBitsandbytesOrMlx;
    for (int64_t i = 0; i < words; ++i) {
      auto word = Get<uint32_t>(stored, i);
      if (high_nibble_first) word = (word & 0x0f0f0f0f) << 4 | (word >> 4 & 0x0f0f0f0f);
      if (matrix_.format_.kind == Kind::kSymmetric) word ^= 0x80808080;
      Put(codes_, first_word + i, word);
    }
  }

  void ConvertZeroPoints() const {
    StoredMatrix stored = stored_;
    if (!matrix_.order_.empty()) stored.order = matrix_.order_.data();
    const int bits = matrix_.format_.bits, size = matrix_.format_.group;
    const int64_t row = first_ / columns_;
    for (int64_t column = 0, index = 0; column < columns_; ++index) {
      uint32_t word = 0;
      for (int shift = 0; shift < 32; shift += bits)
        word |= stored.ZeroPointCode(row, column++) << shift;
      Put(codes_, index, word);
    }
    for (int64_t group = 0; group < columns_ / size; ++group) {
      const float scale = stored.Scale(first_ + group * size);
      Put(scales_, group, scale);
      Put(biases_, group, -scale * static_cast<float>(stored.Zero(first_ + group * size)));
    }
  }

  void ConvertGguf() const {
    const WeightFormat &format = matrix_.format_, &stored = source_.shape.format;
    uint64_t pending = 0;
    for (int64_t column = 0, word = 0, filled = 0; column < columns_; column += stored.group) {
      const int64_t place = stored_.Place(first_ + column);
      const GgufBlock block = stored_.BlockAt(place);
      const auto within = static_cast<int>(place % stored_.block_weights);
      for (int i = within; i < within + stored.group; ++i) {
        pending |= uint64_t{block.Code(i)} << filled;
        filled += format.bits;
        if (filled < 32) continue;
        Put(codes_, word++, static_cast<uint32_t>(pending));
        pending >>= 32;
        filled -= 32;
      }
      const float scale = stored_.Scale(first_ + column);
      PutFloat(scales_, column / format.group, scale);
      if (!format.has_offsets()) continue;
      PutFloat(biases_, column / format.group,
               stored.has_offsets() ? stored_.Bias(first_ + column)
                                    : -scale * static_cast<float>(1 << (stored.bits - 1)));
    }
  }

  float DenseAt(int64_t column) const {
    const std::optional<MatrixSource::Random>& random = source_.random;
    if (!random) return stored_.Dense(first_ + column);
    return ToFloat(RandomWeight(random->seed, random->deviation, first_ + column));
  }

  void CopyDense() const {
    int64_t column = 0;
    if (!source_.random && source_.shape.format.type == FloatType::kBf16 &&
        !source_.stored_columns.moves() && !source_.interleaving.by_column) {
      PutCodes(0, stored_.data + stored_.Place(first_) * sizeof(Bf16), columns_ / 2);
      column = columns_ / 2 * 2;
    }
    for (; column < columns_; column += 2) {
      const Bf16 second = column + 1 < columns_ ? ToBf16(DenseAt(column + 1)) : Bf16{0};
      Put(codes_, column / 2, std::array{ToBf16(DenseAt(column)), second});
    }
  }

  void Quantize() const {
    std::vector<float> row(columns_);
    uint32_t largest = 0;
    for (int64_t i = 0; i < columns_; ++i) row[i] = DenseAt(i);
    for (const float weight : row) largest = std::max(largest, MagnitudeBits(weight));
    const float factor = RowFactor(largest, source_.quantize == MatrixSource::Quantize::kNvfp4);
    const int words = kQuantizeGroup * matrix_.format_.bits / 32;
    for (int64_t group = 0; group < columns_ / kQuantizeGroup; ++group) {
      std::byte codes[kQuantizeGroup];
      QuantizeGroup(group, &row[group * kQuantizeGroup], factor, codes);
      PutCodes(group * words, codes, words);
    }
  }

  // Returns the group's codes, and writes its scales.
  void QuantizeGroup(int64_t group, const float* weights, float factor, std::byte* codes) const {
    switch (source_.quantize) {
      case MatrixSource::Quantize::kNo:
        break;
      case MatrixSource::Quantize::kNf4:
        return Put(scales_, group, QuantizeNf4(weights, codes));
      case MatrixSource::Quantize::kAffine4: {
        const AffineGroup affine = QuantizeAffine4(weights, codes);
        Put(scales_, group, affine.scale);
        return Put(biases_, group, affine.bias);
      }
      case MatrixSource::Quantize::kFp8:
        QuantizeFp8(weights, factor, codes);
        return Put(scales_, 0, factor);
      case MatrixSource::Quantize::kNvfp4: {
        std::byte scales[4];
        QuantizeNvfp4(weights, factor, codes, scales);
        for (int i = 0; i < 4; ++i) {
          PutFloat(scales_, 4 * group + i, FromE4M3(static_cast<uint32_t>(scales[i])));
        }
        return Put(biases_, 0, factor);
      }
    }
  }

  const PanelMatrix& matrix_;
  const MatrixSource& source_;
  const StoredMatrix stored_;
  const int64_t columns_, first_, lane_;
  std::byte *const codes_, *const scales_, *const biases_;
};

namespace {

// Returns the format of a source's Panels.
WeightFormat PanelFormat(const MatrixSource& source, int padded_columns) {
  WeightFormat format = source.loaded_shape().format;
  switch (format.kind) {
    case Kind::kDense:
      return {Kind::kDense, FloatType::kBf16, 16, padded_columns};
    case Kind::kTable:
      // A block that straddles rows is cut into groups that do not, each with a copy of its scale.
      format.group = std::gcd(format.group, padded_columns);
      break;
    case Kind::kAffine:
      break;
    case Kind::kZeroPoint:
      return WeightFormat::Affine(format.bits, format.group, FloatType::kF32);
    case Kind::kSymmetric:
      // A group of Q3_K's codes would not fill whole words.
      if (format.bits < 8 && !HasKBlocks(source)) {
        return WeightFormat::Affine(std::max(format.bits, 4), format.group, FloatType::kF32);
      }
      [[fallthrough]];
    case Kind::kFp8:
      if (source.layout != Layout::kGguf) format.type = FloatType::kF32;
      break;
    case Kind::kNvfp4:
      format.type = FloatType::kBf16;  // That holds every E4M3.
  }
  return format;
}

}  // namespace

PanelMatrix::PanelMatrix(const MatrixSource& source, int panel_rows)
    : Matrix(source.loaded_shape()),
      panel_rows_(panel_rows),
      padded_columns_(RoundUp(shape().columns, 2)),
      has_k_blocks_(HasKBlocks(source)),
      format_(PanelFormat(source, padded_columns_)),
      table_(format_.kind == Kind::kNvfp4 ? kE2M1 : source.table),
      order_(source.ColumnOrder()) {
  const size_t rows = panel_rows;
  if (has_k_blocks_) {
    code_bytes_ = rows * (padded_columns_ / kKBlockColumns) * KBlock{format_.bits}.words() * 4;
    return;
  }
  code_bytes_ = rows * padded_columns_ * format_.bits / 8;
  if (format_.kind != Kind::kDense) {
    scale_bytes_ = rows * CeilDiv(padded_columns_, format_.group) * BytesOf(format_.type);
  }
  if (format_.kind == Kind::kAffine) bias_bytes_ = scale_bytes_;
  if (format_.kind == Kind::kNvfp4) bias_bytes_ = rows * sizeof(float);
  if (source.quantize == MatrixSource::Quantize::kNf4) {
    for (int code = 0; code < 16; ++code) table_[code] = Nf4Value(code);
  }
}

absl::StatusOr<PanelMatrix::List> PanelMatrix::Load(const std::vector<const MatrixSource*>& sources,
                                                    int panel_rows, ThreadPool& pool) {
  List matrices;
  std::vector<size_t> starts = {0};
  for (const MatrixSource* source : sources) {
    matrices.emplace_back(new PanelMatrix(*source, panel_rows));
    starts.push_back(starts.back() +
                     RoundUp(matrices.back()->bytes(), static_cast<size_t>(kAlignment)));
  }
  // Every page is written at once, so the room must be there now.
  ASSIGN_OR_RETURN(const auto block, AllocateHost(starts.back(), ReadHostLimits().available_bytes));
  for (size_t i = 0; i < matrices.size(); ++i) {
    matrices[i]->memory_ = {block, static_cast<std::byte*>(block.get()) + starts[i]};
  }
  const int64_t panels = matrices.front()->panels();
  pool.Run(std::ssize(matrices) * panels, [&](int64_t task, int) {
    const PanelMatrix& matrix = *matrices[task / panels];
    const int64_t panel = task % panels;
    std::memset(matrix.panel_memory(panel), 0, matrix.panel_bytes());
    const int64_t end = std::min<int64_t>((panel + 1) * panel_rows, matrix.shape().rows);
    for (int64_t row = panel * panel_rows; row < end; ++row) {
      RowWriter(matrix, *sources[task / panels], row).Write();
    }
  });
  return matrices;
}

int64_t PanelMatrix::panels() const { return CeilDiv<int64_t>(shape().rows, panel_rows_); }

std::byte* PanelMatrix::panel_memory(int64_t index) const {
  return static_cast<std::byte*>(memory_.get()) + index * panel_bytes();
}

Panel PanelMatrix::panel(int64_t index) const {
  const std::byte* codes = panel_memory(index);
  return {format_, reinterpret_cast<const uint32_t*>(codes), codes + code_bytes_,
          codes + code_bytes_ + scale_bytes_, table_.data()};
}

absl::StatusOr<std::unique_ptr<Bank>> PanelBank::Load(const BankSource& source, int panel_rows,
                                                      ThreadPool& pool) {
  std::vector<const MatrixSource*> sources;
  for (const MatrixSource& matrix : source.experts) sources.push_back(&matrix);
  for (const MatrixSource& matrix : source.up) sources.push_back(&matrix);
  ASSIGN_OR_RETURN(auto matrices, PanelMatrix::Load(sources, panel_rows, pool));
  return std::make_unique<PanelBank>(source.shape(), std::move(matrices), source.biases);
}

size_t PanelBank::bytes() const {
  size_t total = biases_.size() * sizeof(float);
  for (const auto& matrix : matrices_) total += matrix->bytes();
  return total;
}

}  // namespace nibble::cpu
