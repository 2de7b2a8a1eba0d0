#include "kernels/cuda/weights/packing.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <optional>
#include <vector>

#include "kernels/spec/quantize.h"

namespace nibble::cuda {
namespace {

std::array<float, 16> LoadedTable(const MatrixSource& source) {
  if (source.quantize != MatrixSource::Quantize::kNf4) return source.table;
  std::array<float, 16> table;
  for (int code = 0; code < 16; ++code) table[code] = Nf4Value(code);
  return table;
}

TileFormat TileFormatOf(const MatrixSource& source) { return TileFormatFor(source.loaded_shape()); }

bool TakesFp8Inputs(const MatrixSource& source) {
  const MatrixShape shape = source.loaded_shape();
  return shape.format.kind == WeightFormat::Kind::kFp8 &&
         (shape.format.group >= shape.columns || shape.format.group % kFp8StepColumns == 0);
}

// Returns the first part that has a table, or null.
const MatrixSource* FirstWithTable(std::span<const MatrixSource> parts) {
  const auto found = std::ranges::find_if(parts, &TileFormat::uses_table, TileFormatOf);
  return found == parts.end() ? nullptr : &*found;
}

// Returns the layout of the stacked parts, if they have one.
std::optional<TiledMatrix> LayOut(std::span<const MatrixSource> parts, RowOrder order) {
  std::vector<TiledMatrix::BandShape> bands;
  for (const MatrixSource& part : parts) {
    const TileFormat format = TileFormatOf(part);
    if (bands.empty() || bands.back().upper != format) bands.push_back({0, format, format});
    bands.back().rows += part.shape.rows;
  }
  const bool crossed = order.kind == RowOrder::Kind::kPairedParts && bands.size() > 1;
  if (crossed) {
    if (bands[0].rows % kTileRows != 0) return std::nullopt;
    bands = {{2 * bands[0].rows, bands[0].upper, bands[1].upper}};
  }
  const auto ends_in_time = [](const auto& band) { return band.rows % kBandRows == 0; };
  if (bands.size() > kMaxBands || !std::all_of(bands.begin(), bands.end() - 1, ends_in_time)) {
    return std::nullopt;
  }
  TiledMatrix matrix = TiledMatrix::OfBands(bands, parts.front().shape.columns, crossed);
  matrix.takes_fp8_inputs = !matrix.is_mixed() && std::ranges::all_of(parts, TakesFp8Inputs);
  return matrix;
}

}  // namespace

TileFormat TileFormatFor(const MatrixShape& shape) {
  const WeightFormat& format = shape.format;
  if (format.kind == WeightFormat::Kind::kDense) return {Scheme::kDense, 16, 0};
  if (format.is_mxfp4) return {Scheme::kNvfp4, 4, 4};
  const Scheme scheme = SchemeFor(format.kind);
  // A table's blocks may straddle rows, but begin at multiples of 16 columns.
  const int run = scheme == Scheme::kTable ? std::gcd(format.group, shape.columns) : format.group;
  if (run >= shape.columns && scheme == Scheme::kFp8) return {scheme, format.bits, 0};
  if (run >= shape.columns && scheme == Scheme::kSymmetric && format.bits == 8) {
    return {scheme, format.bits, 1};
  }
  return {scheme, format.bits, kTileColumns / std::gcd(run, kTileColumns)};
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
         TakesFp8Inputs(first) == TakesFp8Inputs(second) &&
         (!format.uses_table() || LoadedTable(second) == LoadedTable(first));
}

bool CanStack(std::span<const MatrixSource> parts, RowOrder order) {
  if (parts.empty() || parts.size() > kMaxParts) return false;
  const std::vector<int32_t> column_order = parts.front().ColumnOrder();
  const auto fits = [&](const MatrixSource& part) {
    return part.shape.columns == parts.front().shape.columns &&
           part.ColumnOrder() == column_order &&
           (!TileFormatOf(part).uses_table() ||
            LoadedTable(part) == LoadedTable(*FirstWithTable(parts)));
  };
  return std::ranges::all_of(parts.subspan(1), fits) && LayOut(parts, order).has_value();
}

Packer PackerFor(std::span<const MatrixSource> sources, RowOrder order) {
  Packer packer{.order = order, .target = LayOut(sources, order).value(), .table_factor = 1};
  if (const MatrixSource* source = FirstWithTable(sources)) {
    const RoundedTable table = RoundTable(LoadedTable(*source));
    std::ranges::copy(table.values, packer.target.table);
    packer.table_factor = table.factor;
  }
  return packer;
}

}  // namespace nibble::cuda
