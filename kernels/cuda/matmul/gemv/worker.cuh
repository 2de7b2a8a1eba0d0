// The GEMV's inner loop.
#pragma once

#include "kernels/cuda/arch/copy_target.cuh"
#include "kernels/cuda/arch/ptx.cuh"
#include "kernels/cuda/matmul/gemv/block.cuh"
#include "kernels/cuda/matmul/tile_reader.cuh"

namespace nibble::cuda {

// A worker is a warp that multiplies. It sums one segment of the block's row tiles r, r + row_warps
// and so on, where r is its row in the grid of workers. Loading runs kDepth stages ahead of
// multiplying, and goes on from one row tile into the next. A stage has two consecutive tiles of
// the segment, which halves the loop's overhead: the loop has hardly more issue slots than it needs
// to keep up with the memory. weights/tiles.h draws which weights of a tile each lane owns.
template <class Tiles, int kDepth>
class GemvWorker {
 public:
  // The constructor works out every address, so that none is left for after the PDL wait.
  __device__ GemvWorker(const GemvLaunch& launch, const GemvShare& share, const GemvMemory& memory)
      : launch_(launch), plan_(launch.plan), table_(memory.table + 4 * LaneIndex()) {
    const TiledMatrix& matrix = launch.gemm.matrix;
    const int warp = WarpIndex(), row_warp = warp / plan_.column_warps,
              part = warp % plan_.column_warps;
    const int first = part % plan_.segments, tiles = matrix.column_tiles();
    pick_ = part / plan_.segments;
    end_row_ = share.first_tile + share.tiles;
    steps_ = CeilDiv(tiles - first, plan_.segments);
    row_ = next_row_ = share.first_tile + row_warp;
    // A mixed matrix has no one stride, so NextRow moves on to the segment.
    weights_ = matrix.data + (Tiles::kMixed ? 0 : first * 2 * Tiles::kTileBytes) + 16 * LaneIndex();
    all_x_ = memory.x;
    x_source_ = Opaque(reinterpret_cast<const std::byte*>(launch.gemm.x) +
                       share.token * launch.bytes.x + 16 * threadIdx.x);
    // All eight rows of each ldmatrix matrix get the same address, so the mma's eight columns all
    // hold this token. A column tile of x is 128 bytes.
    x_ = all_x_ + (pick_ * tiles + first) * 128 + LaneIndex() / 8 * 16;
    ring_ = memory.rings + warp * kDepth * stage_bytes();
    sums_ = memory.sums + (warp * kTileRows + LaneIndex() / 4) * sizeof(float);
    NextRow();
    expert_bytes_ = matrix.bytes();
    next_ = Opaque(next_);
  }

  __device__ int pick() const { return pick_; }

  // Fills the ring, with one cp.async group for each stage.
  __device__ void StartWeights(int expert) {
    weights_ += expert * expert_bytes_;
    next_ += expert * expert_bytes_;
#pragma unroll 1
    for (int i = 0; i < kDepth; ++i) LoadStage(ring_ + i * stage_bytes());
    if (Tiles::HasFactors(launch_.gemm.matrix)) PrefetchFactors(LaneIndex() % 4);
  }

  // The workers copy x to shared memory between them, as one more cp.async group.
  __device__ void StartX() const {
    const int step = 16 * plan_.worker_threads();
    const std::byte* from = x_source_;
#pragma unroll 1
    for (int at = 16 * threadIdx.x; at < launch_.bytes.x; at += step, from += step)
      CopyAsync(all_x_ + at, from);
    CommitCopies();
  }

  // Replaces the PDL wait and StartX for a matrix with a column order. Before the wait a thread
  // loads the places that its values must go to. After it, the thread loads the values and scatters
  // them.
  __device__ __forceinline__ void AwaitXInOrder(int token) const {
    const Gemm& gemm = launch_.gemm;
    using Eight = Values<uint32_t, 4>;
    const auto load = [&](const void* from, Eight(&runs)[kGemvOrderedRuns]) {
#pragma unroll
      for (int i = 0; i < kGemvOrderedRuns; ++i) {
        const int run = threadIdx.x + i * plan_.worker_threads();
        runs[i] = 8 * run < gemm.matrix.columns ? static_cast<const Eight*>(from)[run] : Eight{};
      }
    };
    Eight places[kGemvOrderedRuns], values[kGemvOrderedRuns];
    load(gemm.column_order + gemm.matrix.columns, places);
    PdlWait();
    load(gemm.x + token * gemm.matrix.columns, values);
#pragma unroll
    for (int i = 0; i < kGemvOrderedRuns; ++i) {
      if (8 * (threadIdx.x + i * plan_.worker_threads()) >= gemm.matrix.columns) break;
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const int shift = j % 2 * 16;
        StoreShared(all_x_ + sizeof(Bf16) * (places[i][j / 2] >> shift & 0xffff),
                    static_cast<uint16_t>(values[i][j / 2] >> shift));
      }
    }
  }

  // Multiplies, and leaves the sum of each row and segment in shared memory.
  __device__ __forceinline__ void Run() {
    const TiledMatrix& matrix = launch_.gemm.matrix;
    uint32_t stage = ring_;
#pragma unroll 1
    for (; row_ < end_row_; row_ += plan_.row_warps) {
      float2 factors{};
      if (Tiles::HasFactors(matrix)) {
        factors = __ldg(Factors(row_));
        PrefetchFactors(4);
      }
      float sums[4] = {};
      const TileRow tiles = Tiles::Row(matrix, row_ / 2, row_ % 2);
      Tiles::Choose(tiles.loop, [&](auto fragment) {
        SumRow<typename decltype(fragment)::type>(tiles.groups, stage, sums);
      });
      if (Tiles::HasFactors(matrix)) ApplyFactors(factors, sums);
      StoreSums(sums);
      sums_ += plan_.worker_threads() / 32 * kTileRows * sizeof(float);
    }
  }

 private:
  __device__ int tile_bytes() const {
    return Tiles::kMixed ? launch_.bytes.tile : Tiles::kTileBytes;
  }
  __device__ int stage_bytes() const { return 2 * tile_bytes(); }
  __device__ int segment() const { return Opaque(threadIdx.x) / 32 & (plan_.segments - 1); }
  // Prefetches the factors of the row tile that this worker takes `ahead` turns from now.
  __device__ void PrefetchFactors(int ahead) const {
    if (const int row = row_ + ahead * plan_.row_warps; row < end_row_) PrefetchToL2(Factors(row));
  }
  __device__ const float2* Factors(int row_tile) const {
    const int own = (Tiles::kMixed ? 0 : segment() * 2 * Tiles::kTileBytes) + 16 * LaneIndex();
    return FactorsAt(launch_.gemm.matrix, weights_ - own, row_tile);
  }

  template <class Fragment>
  __device__ __forceinline__ void SumRow(int groups, uint32_t& stage, float (&sums)[4]) {
    const int x_step = plan_.segments * 128;
    uint32_t x = x_;
#pragma unroll 1
    for (int left = steps_; left > 0; left -= 2, x += 2 * x_step) {
      // A lane reads bytes that other lanes copied, so the warp meets before it reads a stage and
      // again before it refills it.
      AwaitCopiesBut<kDepth - 1>();
      __syncwarp();
      const Fragment first(stage, groups);
      // Two large fragments at once would take more registers than there are.
      if constexpr (Tiles::kMixed || (Tiles::kTileBytes > 640 && Tiles::kTileBytes < 2048)) {
        Multiply(first, x, sums);
        if (left > 1) Multiply(Fragment(stage + tile_bytes(), groups), x + x_step, sums);
      } else if (const Fragment second(stage + tile_bytes(), groups); left > 1) {
        Multiply(first, x, sums);
        Multiply(second, x + x_step, sums);
      } else {
        Multiply(first, x, sums);
      }
      __syncwarp();
      LoadStage(stage);
      stage = stage == ring_ + (kDepth - 1) * stage_bytes() ? ring_ : stage + stage_bytes();
    }
  }

  // The mma's eight columns are equal. Lane 4g stores the first, for rows g and g + 8.
  __device__ __forceinline__ void StoreSums(const float (&sums)[4]) const {
    uint32_t upper = sums_, lower = sums_ + 8 * sizeof(float);
    if (Tiles::IsCrossed(launch_.gemm.matrix)) {
      const int next_tile = plan_.column_warps * kTileRows * sizeof(float);
      upper = row_ % 2 ? lower - next_tile : upper;
      lower = upper + next_tile;
    }
    if (LaneIndex() % 4 == 0) {
      StoreShared(upper, sums[0]);
      StoreShared(lower, sums[2]);
    }
  }

  template <class Fragment>
  __device__ __forceinline__ void Multiply(const Fragment& tile, uint32_t x,
                                           float (&sums)[4]) const {
    uint32_t b[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      uint32_t a[4];
      if (j % 2 == 0) LoadMatrices(b, x + 32 * j);
      tile.Dequantize(a, j, table_);
      Mma(sums, a, b[j % 2 * 2], b[j % 2 * 2 + 1]);
    }
  }

  // Moves the loading on to this worker's next row tile.
  __device__ void NextRow() {
    unloaded_ = next_row_ < end_row_ ? steps_ : 0;
    const TileRow tiles = Tiles::Row(launch_.gemm.matrix, next_row_ / 2, next_row_ % 2);
    next_ = weights_ + tiles.offset;
    if constexpr (Tiles::kMixed) {
      next_ += segment() * tiles.stride;
      next_bytes_ = tiles.bytes - 16 * LaneIndex();
      next_step_ = plan_.segments * tiles.stride;
    }
    next_row_ += plan_.row_warps;
  }

  // Starts the copies of the segment's next two tiles. It commits a group even past the last tile,
  // so that the number of groups in flight stays the same.
  __device__ __forceinline__ void LoadStage(uint32_t stage) {
    const uint32_t to = CopyTarget(stage + 16 * LaneIndex());
    const uint32_t second_to = Tiles::kMixed ? CopyTarget(to + tile_bytes()) : to + tile_bytes();
    const int step = Tiles::kMixed ? next_step_ : plan_.segments * 2 * Tiles::kTileBytes;
    const std::byte* second = next_ + step;
#pragma unroll
    for (int at = 0; at < Tiles::kTileBytes; at += 512) {
      if (Tiles::kMixed && at == 1024 && tile_bytes() <= at) break;
      const bool inside = Tiles::kMixed ? at < next_bytes_
                                        : at + 512 <= Tiles::kTileBytes ||
                                              at + 16 * LaneIndex() < Tiles::kTileBytes;
      CopyAsyncIf(inside && unloaded_ > 0, to + at, next_ + at);
      CopyAsyncIf(inside && unloaded_ > 1, second_to + at, second + at);
    }
    CommitCopies();
    next_ = second + step;
    unloaded_ -= 2;
    if (unloaded_ <= 0 && next_row_ < end_row_) NextRow();
  }

  const GemvLaunch& launch_;
  const GemvPlan& plan_;
  const uint32_t table_;
  int pick_;
  int row_, end_row_;  // The row tile that is being multiplied, and the one after the block's last.
  int steps_;          // The tiles in this worker's segment of a row.
  int unloaded_ = 0;   // The tiles that are still to be loaded in the row tile that is loading.
  int next_row_;       // The row tile after that one.
  const std::byte* weights_;         // This lane's bytes of the segment's first tile in row tile 0.
  const std::byte* next_ = nullptr;  // This lane's bytes of the next tile to load.
  // In a mixed matrix: that tile's bytes from this lane's on, and the way to the segment's next.
  int next_bytes_ = 0, next_step_ = 0;
  size_t expert_bytes_;
  const std::byte* x_source_;         // This thread's first bytes of x in global memory.
  uint32_t all_x_, x_, ring_, sums_;  // All but the first point at this worker's share.
};

}  // namespace nibble::cuda
