#include "backend/checkpoint/four_bit_weights.h"

#include <cstring>

#include "backend/checkpoint/quantize_rule.h"
#include "base/host_limits.h"
#include "kernels/spec/stored.h"

namespace nibble {
namespace {

MatrixSource WithAffine4(const MatrixSource& source, MatrixSpec::Role role) {
  return WithQuantize(source, role, MatrixSource::Quantize::kAffine4);
}

// Whether the matrix has wider codes, and would be packed if it were dense.
bool NeedsRepacking(const MatrixSource& source, MatrixSpec::Role role) {
  const MatrixSource dense{.shape = {source.shape.rows, source.shape.columns}};
  return source.shape.format.bits > 4 &&
         WithAffine4(dense, role).quantize != MatrixSource::Quantize::kNo;
}

}  // namespace

void DequantizeRow(const MatrixSource& source, std::span<const int32_t> order, int row,
                   std::span<float> weights) {
  StoredMatrix stored = StoredMatrix::Of(source);
  if (!order.empty()) stored.order = order.data();
  const int64_t columns = source.shape.columns;
  for (int64_t i = 0; i < columns; ++i) {
    weights[order.empty() ? i : order[i]] = stored.Weight(row * columns + i, source.table);
  }
}

MatrixShape FourBitWeights::ShapeOf(const MatrixSource& stored, MatrixSpec::Role role) {
  return NeedsRepacking(stored, role) ? StackedShape(stored.shape.rows, stored.shape.columns)
                                      : WithAffine4(stored, role).loaded_shape();
}

MatrixShape FourBitWeights::StackedShape(int rows, int columns) {
  return {rows, columns,
          columns % kQuantizeGroup == 0 ? WeightFormat::Affine() : WeightFormat::Dense()};
}

absl::StatusOr<MatrixSource> FourBitWeights::Stacked(std::span<const MatrixSpec> parts) const {
  std::vector<MatrixSource> sources;
  MatrixSpec whole = parts.front();
  whole.rows = 0;
  for (const MatrixSpec& part : parts) {
    ASSIGN_OR_RETURN(sources.emplace_back(), stored_.Matrix(part));
    whole.rows += part.rows;
  }
  if (sources.front().random) return Matrix(whole);
  const std::lock_guard lock(mutex_);
  return Repack(sources);
}

absl::StatusOr<MatrixSource> FourBitWeights::Matrix(const MatrixSpec& spec) const {
  ASSIGN_OR_RETURN(const MatrixSource source, stored_.Matrix(spec));
  return Narrowed(source, spec.role, spec.name);
}

absl::StatusOr<BankSource> FourBitWeights::Bank(const BankSpec& spec) const {
  ASSIGN_OR_RETURN(BankSource bank, stored_.Bank(spec));
  int index = 0;
  for (std::vector<MatrixSource>* part : {&bank.experts, &bank.up}) {
    for (MatrixSource& source : *part) {
      ASSIGN_OR_RETURN(source, Narrowed(source, MatrixSpec::Role::kProjection,
                                        absl::StrCat(spec.name, "#", index++)));
    }
  }
  return bank;
}

absl::StatusOr<MatrixSource> FourBitWeights::Narrowed(const MatrixSource& source,
                                                      MatrixSpec::Role role,
                                                      const std::string& key) const {
  if (!NeedsRepacking(source, role)) return WithAffine4(source, role);
  const std::lock_guard lock(mutex_);
  if (const auto found = repacked_.find(key); found != repacked_.end()) return found->second;
  ASSIGN_OR_RETURN(const MatrixSource repacked, Repack({&source, 1}));
  return repacked_[key] = repacked;
}

absl::StatusOr<MatrixSource> FourBitWeights::Repack(std::span<const MatrixSource> parts) const {
  if (pool_ == nullptr) {
    ASSIGN_OR_RETURN(pool_, ThreadPool::Create(ReadHostLimits().cores));
  }
  int rows = 0;
  for (const MatrixSource& part : parts) rows += part.shape.rows;
  const MatrixShape shape = StackedShape(rows, parts.front().shape.columns);
  const std::span<std::byte> data = memory_.emplace_back(shape.data_bytes());
  const std::span<std::byte> scales = memory_.emplace_back(shape.scale_count() * sizeof(Bf16));
  const std::span<std::byte> biases = memory_.emplace_back(scales.size());
  const auto put = [](std::span<std::byte> array, size_t index, Bf16 value) {
    std::memcpy(&array[index * sizeof value], &value, sizeof value);
  };

  const size_t columns = shape.columns;
  std::vector<float> floats(pool_->threads() * columns);
  size_t first_row = 0;
  for (const MatrixSource& part : parts) {
    RETURN_IF_ERROR(part.Validate());
    const std::vector<int32_t> order = part.ColumnOrder();
    pool_->Run(part.shape.rows, [&](int64_t row, int thread) {
      const std::span<float> weights = std::span(floats).subspan(thread * columns, columns);
      DequantizeRow(part, order, static_cast<int>(row), weights);
      const size_t first = (first_row + row) * columns;
      if (scales.empty()) {
        for (size_t i = 0; i < columns; ++i) put(data, first + i, ToBf16(weights[i]));
        return;
      }
      for (size_t i = 0; i < columns; i += kQuantizeGroup) {
        const AffineGroup group = QuantizeAffine4(&weights[i], &data[(first + i) / 2]);
        put(scales, (first + i) / kQuantizeGroup, group.scale);
        put(biases, (first + i) / kQuantizeGroup, group.bias);
      }
    });
    first_row += part.shape.rows;
    stored_.Release(part);
  }
  return MatrixSource{.shape = shape, .data = data, .scales = scales, .biases = biases};
}

}  // namespace nibble
