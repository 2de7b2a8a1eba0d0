#include "kernels/cuda/weights/tiles.h"

#include <algorithm>

#include "base/check.h"

namespace nibble::cuda {
namespace {

Band::Tile TileOf(TileFormat format) {
  const auto* loop =
      std::ranges::find_if(kMixedLoops, [&](const MixedLoop& each) { return each.Takes(format); });
  NIBBLE_CHECK(loop != std::end(kMixedLoops));  // Every valid MatrixShape has one.
  return {format, format.tile_bytes(), static_cast<int>(loop - kMixedLoops)};
}

}  // namespace

TiledMatrix TiledMatrix::Of(TileFormat format, int rows, int columns) {
  const BandShape shape{rows, format, format};
  return OfBands({&shape, 1}, columns, /*crossed=*/false);
}

TiledMatrix TiledMatrix::OfBands(std::span<const BandShape> shapes, int columns, bool crossed) {
  NIBBLE_CHECK(shapes.size() <= kMaxBands);
  TiledMatrix matrix{.columns = columns, .format = shapes.front().upper, .crossed = crossed};
  bool has_factors = false;
  for (const BandShape& shape : shapes) {
    NIBBLE_CHECK(matrix.rows % kBandRows == 0);
    Band& band = matrix.bands[matrix.band_count++];
    band = {.first_supertile = matrix.row_supertiles(),
            .supertile_bytes = shape.upper.tile_bytes() + shape.lower.tile_bytes(),
            .offset = matrix.factors_at,
            .tiles = {TileOf(shape.upper), TileOf(shape.lower)}};
    matrix.rows += shape.rows;
    matrix.factors_at = matrix.SupertileOffset(band, matrix.row_supertiles());
    for (const Band::Tile& tile : band.tiles) {
      if (tile.bytes > matrix.format.tile_bytes()) matrix.format = tile.format;
      matrix.uses_table |= tile.format.uses_table();
      has_factors |= tile.format.has_factors();
    }
  }
  matrix.total_bytes = matrix.FactorOffset(has_factors ? 2 * matrix.row_supertiles() : 0, 0);
  const auto* own = std::ranges::find(kOwnKernelFormats, matrix.format);
  matrix.kernels =
      shapes.size() > 1 || crossed ? kMixedKernels : static_cast<int>(own - kOwnKernelFormats);
  return matrix;
}

}  // namespace nibble::cuda
