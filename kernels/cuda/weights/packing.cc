#include "kernels/cuda/weights/packing.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "kernels/spec/quantize.h"

namespace nibble::cuda {
namespace {

std::array<float, 16> LoadedTable(const MatrixSource& source) {
  if (source.quantize != MatrixSource::Quantize::kNf4) return source.table;
  std::array<float, 16> table;
  for (int code = 0; code < 16; ++code) table[code] = Nf4Value(code);
  return table;
}

}  // namespace

TileFormat TileFormatFor(const MatrixShape& shape) {
  const WeightFormat& format = shape.format;
  if (format.kind == WeightFormat::Kind::kDense) return {Scheme::kDense, 16, 0};
  // A table's blocks may straddle rows, but begin at multiples of 16 columns.
  const int run = std::gcd(std::gcd(format.group, shape.columns), kTileColumns);
  return {SchemeFor(format.kind), format.bits, kTileColumns / run};
}

RoundedTable RoundTable(const std::array<float, 16>& table) {
  constexpr int kCandidates = 1024;
  RoundedTable best{};
  float least_error = std::numeric_limits<float>::infinity();
  for (int candidate = 0; candidate < kCandidates; ++candidate) {
    RoundedTable rounded{.factor = 1 + static_cast<float>(candidate) / kCandidates};
    float error = 0;
    for (int code = 0; code < 16; ++code) {
      rounded.values[code] = ToBf16(table[code] * rounded.factor);
      const float gap = ToFloat(rounded.values[code]) / rounded.factor - table[code];
      error += gap * gap;
    }
    if (candidate == 0 || error < least_error) {
      best = rounded;
      least_error = error;
    }
  }
  return best;
}

bool DecodeAlike(const MatrixSource& first, const MatrixSource& second) {
  const TileFormat format = TileFormatFor(first.loaded_shape());
  return second.shape.columns == first.shape.columns &&
         TileFormatFor(second.loaded_shape()) == format &&
         (!format.uses_table() || LoadedTable(second) == LoadedTable(first));
}

bool CanStack(std::span<const MatrixSource> parts) {
  if (parts.empty() || parts.size() > kMaxParts) return false;
  const std::vector<int32_t> order = parts.front().ColumnOrder();
  return std::ranges::all_of(parts.subspan(1), [&](const MatrixSource& part) {
    return DecodeAlike(parts.front(), part) && part.ColumnOrder() == order;
  });
}

Packer PackerFor(std::span<const MatrixSource> sources, RowOrder order) {
  const MatrixSource& first = sources.front();
  Packer packer{.order = order, .target = {}, .table_factor = 1};
  packer.target.format = TileFormatFor(first.loaded_shape());
  packer.target.columns = first.shape.columns;
  for (const MatrixSource& source : sources) packer.target.rows += source.shape.rows;
  if (packer.target.format.uses_table()) {
    const RoundedTable table = RoundTable(LoadedTable(first));
    std::ranges::copy(table.values, packer.target.table);
    packer.table_factor = table.factor;
  }
  return packer;
}

}  // namespace nibble::cuda
