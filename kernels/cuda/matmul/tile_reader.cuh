// What a kernel knows about its matrix's tiles. Every kernel is a template over one of the two
// classes here. With OwnTiles all is a constant. MixedTiles reads it from the matrix's bands, and
// branches to the inner loop for each tile's format.
#pragma once

#include <type_traits>

#include "kernels/cuda/matmul/fragment.cuh"

namespace nibble::cuda {

// The tiles of one row tile.
struct TileRow {
  size_t offset;  // Of the first one, in the matrix's data.
  int bytes;
  int stride;  // The bytes from one column tile to the next.
  int groups, loop;
};

template <int kIndex>
struct OwnTiles {
  static constexpr bool kMixed = false;
  static constexpr TileFormat kFormat = kOwnKernelFormats[kIndex];  // TiledMatrix::kernel_format()
  static constexpr int kTileBytes = kFormat.tile_bytes(), kTableBytes = kFormat.table_bytes();
  static constexpr int kGroups = kFormat.groups;
  using Only = Fragment<kFormat.scheme, kFormat.bits, kGroups, true>;

  __device__ static int TableBytes(const TiledMatrix&) { return kTableBytes; }
  __device__ static bool HasFactors(const TiledMatrix&) { return kFormat.has_factors(); }
  __device__ static bool IsCrossed(const TiledMatrix&) { return false; }
  __device__ static int BandIndex(const TiledMatrix&, int /*row_supertile*/) { return 0; }
  __device__ static TileRow Row(const TiledMatrix& matrix, int row_supertile, int second) {
    const size_t first = static_cast<size_t>(row_supertile) * matrix.column_tiles();
    return {(2 * first + second) * kTileBytes, kTileBytes, 2 * kTileBytes, kGroups, 0};
  }
  // Calls `visit` with a std::type_identity of the Fragment for TileRow::loop.
  template <class Visit>
  __device__ __forceinline__ static void Choose(int /*loop*/, Visit visit) {
    visit(std::type_identity<Only>());
  }
};

struct MixedTiles {
  static constexpr bool kMixed = true;
  static constexpr TileFormat kFormat = kOwnKernelFormats[0];
  static constexpr int kTileBytes = kFormat.tile_bytes();  // No tile is larger.

  __device__ static int TableBytes(const TiledMatrix& matrix) { return matrix.table_bytes(); }
  __device__ static bool HasFactors(const TiledMatrix& matrix) { return matrix.has_factors(); }
  __device__ static bool IsCrossed(const TiledMatrix& matrix) { return matrix.crossed; }
  __device__ static int BandIndex(const TiledMatrix& matrix, int row_supertile) {
    return matrix.BandIndex(row_supertile);
  }
  __device__ static TileRow Row(const TiledMatrix& matrix, int row_supertile, int second) {
    const Band& band = matrix.bands[matrix.BandIndex(row_supertile)];
    const Band::Tile& tile = band.tiles[second];
    return {matrix.SupertileOffset(band, row_supertile) + second * band.tiles[0].bytes, tile.bytes,
            band.supertile_bytes, tile.format.groups, tile.loop};
  }
  template <int kFirst = 0, int kEnd = kMixedLoopCount, class Visit>
  __device__ __forceinline__ static void Choose(int loop, Visit visit) {
    if constexpr (constexpr int kMiddle = (kFirst + kEnd) / 2; kMiddle > kFirst) {
      loop < kMiddle ? Choose<kFirst, kMiddle>(loop, visit) : Choose<kMiddle, kEnd>(loop, visit);
    } else {
      visit(std::type_identity<LoopFragment<kFirst>>());
    }
  }

 private:
  template <int kLoop>
  using LoopFragment =
      Fragment<kMixedLoops[kLoop].widest.scheme, kMixedLoops[kLoop].widest.bits,
               kMixedLoops[kLoop].widest.groups,
               kMixedLoops[kLoop].least_groups == kMixedLoops[kLoop].widest.groups>;
};

// The class for TiledMatrix::kernels.
template <int kIndex>
using TilesOf = std::conditional_t<kIndex == kMixedKernels, MixedTiles, OwnTiles<kIndex>>;

// The whole block calls this. It returns whether it built a table, which then needs a barrier.
template <class Tiles>
__device__ __forceinline__ bool BuildAnyTable(const TiledMatrix& matrix, std::byte* shared) {
  if (Tiles::TableBytes(matrix) == 0) return false;
  BuildPairTable(matrix.table, reinterpret_cast<uint4*>(shared));
  return true;
}

// Returns the address of this lane's two factors in a row tile of the matrix that starts at `data`.
__device__ inline const float2* FactorsAt(const TiledMatrix& matrix, const std::byte* data,
                                          int row_tile) {
  return reinterpret_cast<const float2*>(data + matrix.FactorOffset(row_tile, LaneIndex() / 4));
}

// Multiplies the accumulators of an mma by the factors of their rows.
__device__ __forceinline__ void ApplyFactors(float2 factors, float (&sums)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] *= i < 2 ? factors.x : factors.y;
}

}  // namespace nibble::cuda
