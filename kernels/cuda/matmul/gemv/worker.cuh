// The GEMV's inner loop.
#pragma once

#include "kernels/cuda/arch/ptx.cuh"
#include "kernels/cuda/matmul/gemv/block.cuh"

namespace nibble::cuda {

// A worker is a warp that multiplies. It sums one segment of the block's row tiles r, r + row_warps
// and so on, where r is its row in the grid of workers. Loading runs kDepth stages ahead of
// multiplying, and goes on from one row tile into the next. A stage has two consecutive tiles of
// the segment, which halves the loop's overhead: the loop has hardly more issue slots than it needs
// to keep up with the memory. weights/tiles.h draws which weights of a tile each lane owns.
template <class Fragment, int kDepth>
class GemvWorker {
 public:
  // The constructor works out every address, so that none is left for after the PDL wait.
  __device__ GemvWorker(const GemvLaunch& launch, const GemvShare& share, const GemvMemory& memory)
      : launch_(launch), plan_(launch.plan), table_(memory.table + 4 * LaneIndex()) {
    const TiledMatrix& matrix = launch.gemm.matrix;
    const int warp = WarpIndex(), row_warp = warp / plan_.column_warps,
              part = warp % plan_.column_warps;
    const int segment = part % plan_.segments, tiles = matrix.column_tiles();
    pick_ = part / plan_.segments;
    rows_ = max(0, CeilDiv(share.tiles - row_warp, plan_.row_warps));
    steps_ = CeilDiv(tiles - segment, plan_.segments);
    unloaded_rows_ = rows_;
    next_row_ = share.first_tile + row_warp;
    weights_ = matrix.data + segment * 2 * kTileBytes + 16 * LaneIndex();
    all_x_ = memory.x;
    // All eight rows of each ldmatrix matrix get the same address, so the mma's eight columns all
    // hold this token. A column tile of x is 128 bytes.
    x_ = all_x_ + (pick_ * tiles + segment) * 128 + LaneIndex() / 8 * 16;
    ring_ = memory.rings + warp * kDepth * kStageBytes;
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
    for (int i = 0; i < kDepth; ++i) LoadStage(ring_ + i * kStageBytes);
  }

  // The workers copy x to shared memory between them, as one more cp.async group.
  __device__ void StartX(int token) const {
    const auto* x = reinterpret_cast<const std::byte*>(launch_.gemm.x) + token * launch_.bytes.x;
#pragma unroll 1
    for (int at = 16 * threadIdx.x; at < launch_.bytes.x; at += 16 * plan_.worker_threads())
      CopyAsync(all_x_ + at, x + at);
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
    uint32_t stage = ring_;
    const int x_step = plan_.segments * 128;
#pragma unroll 1
    for (; rows_ > 0; --rows_, sums_ += plan_.worker_threads() / 32 * kTileRows * sizeof(float)) {
      float sums[4] = {};
      uint32_t x = x_;
#pragma unroll 1
      for (int left = steps_; left > 0; left -= 2, x += 2 * x_step) {
        // A lane reads bytes that other lanes copied, so the warp meets before it reads a stage and
        // again before it refills it.
        AwaitCopiesBut<kDepth - 1>();
        __syncwarp();
        const Fragment first(stage, Fragment::kWidest.groups),
            second(stage + kTileBytes, Fragment::kWidest.groups);
        if (left > 1) {
          Multiply(first, x, sums);
          Multiply(second, x + x_step, sums);
        } else {
          Multiply(first, x, sums);
        }
        __syncwarp();
        LoadStage(stage);
        stage = stage == ring_ + (kDepth - 1) * kStageBytes ? ring_ : stage + kStageBytes;
      }
      // The mma's eight columns are equal. Lane 4g stores the first, for rows g and g + 8.
      if (LaneIndex() % 4 == 0) {
        StoreShared(sums_, sums[0]);
        StoreShared(sums_ + 8 * sizeof(float), sums[2]);
      }
    }
  }

 private:
  static constexpr int kTileBytes = Fragment::kWidest.tile_bytes(), kStageBytes = 2 * kTileBytes;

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
    unloaded_ = unloaded_rows_-- > 0 ? steps_ : 0;
    next_ = weights_ + launch_.gemm.matrix.supertile_offset(next_row_ / 2, 0) +
            next_row_ % 2 * kTileBytes;
    next_row_ += plan_.row_warps;
  }

  // Starts the copies of the segment's next two tiles. It commits a group even past the last tile,
  // so that the number of groups in flight stays the same.
  __device__ __forceinline__ void LoadStage(uint32_t stage) {
    const uint32_t to = stage + 16 * LaneIndex();
    // kStageBytes is also the size of a supertile, and so the stride between column tiles.
    const std::byte* second = next_ + plan_.segments * kStageBytes;
#pragma unroll
    for (int at = 0; at < kTileBytes; at += 512) {
      const bool inside = at + 512 <= kTileBytes || at + 16 * LaneIndex() < kTileBytes;
      CopyAsyncIf(inside && unloaded_ > 0, to + at, next_ + at);
      CopyAsyncIf(inside && unloaded_ > 1, to + kTileBytes + at, second + at);
    }
    CommitCopies();
    next_ = second + plan_.segments * kStageBytes;
    unloaded_ -= 2;
    if (unloaded_ <= 0 && unloaded_rows_ > 0) NextRow();
  }

  const GemvLaunch& launch_;
  const GemvPlan& plan_;
  const uint32_t table_;
  int pick_;
  int rows_;                      // The row tiles that are still to be multiplied.
  int steps_;                     // The tiles in this worker's segment of a row.
  int unloaded_ = 0;              // The tiles that are still to be loaded in the current row tile.
  int unloaded_rows_, next_row_;  // The number of row tiles after that one, and the first of them.
  const std::byte* weights_;      // This lane's bytes of the segment's first tile in row tile 0.
  const std::byte* next_ = nullptr;  // This lane's bytes of the next tile to load.
  size_t expert_bytes_;
  uint32_t all_x_, x_, ring_, sums_;  // All but the first point at this worker's share.
};

}  // namespace nibble::cuda
