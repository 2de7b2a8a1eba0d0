// The end of a GEMV block: from the workers' sums to the epilogue.
#pragma once

#include "kernels/cuda/matmul/epilogue.cuh"
#include "kernels/cuda/matmul/gemv/block.cuh"

namespace nibble::cuda {

// The workers leave their sums as [row tile][part][row], where a part is a segment or, for
// kReduced, a segment of one pick. A thread adds up one row's parts from left to right, and stores
// the total in the place of the first.
class GemvSums {
 public:
  __device__ GemvSums(const GemvLaunch& launch, const GemvShare& share, uint32_t address)
      : launch_(launch), plan_(launch.plan), share_(share), address_(address) {}

  // Whether the block has so few rows that the assistant adds them up alone. It has worked out its
  // addresses by then, which the workers would have to do after they have multiplied.
  __device__ bool by_assistant() const { return share_.tiles <= kMostAssistantTiles; }

  __device__ uint32_t At(int tile, int row) const {
    return Opaque(address_ + tile * plan_.column_warps * kPartBytes + row * sizeof(float));
  }

  // The whole block calls this, once the workers have multiplied. With by_assistant(), the workers
  // only join its first barrier.
  __device__ __forceinline__ void AddUp(const GemvNotes& notes) const {
    uint32_t row = At(thread() / kTileRows, thread() % kTileRows);
    const uint32_t end = At(share_.tiles, 0), step = At(threads() / kTileRows, 0) - address_;
    if (__builtin_expect(launch_.gemm.routes.pick_biases != nullptr, false))
      return AddUpWithBiases(notes);
    __syncthreads();
#pragma unroll 1
    for (; row < end; row += step) {
      StoreShared(row, launch_.gemm.routes.routed == Routed::kReduced ? OfPicks(row, notes)
                                                                      : OfSegments(row));
    }
    Meet();
  }

 private:
  static constexpr int kMostAssistantTiles = 4;
  static_assert(kMostAssistantTiles <= kGemvFinishedTiles);
  static constexpr int kPartBytes = kTileRows * sizeof(float);

  // These are about the threads that add up.
  __device__ unsigned thread() const { return by_assistant() ? LaneIndex() : threadIdx.x; }
  __device__ unsigned threads() const { return by_assistant() ? 32 : blockDim.x; }
  __device__ void Meet() const { by_assistant() ? __syncwarp() : __syncthreads(); }

  __device__ static float Part(uint32_t row, int part, bool exists) {
    uint32_t bits = 0;
    if (exists) LoadShared<1>(&bits, row + part * kPartBytes);
    return __uint_as_float(bits);
  }

  // Adds up a row's segments from left to right. Their number is a power of two, so segments
  // `first` to 2 * `first` - 1 all exist if the first of them does, and one predicate serves them
  // all.
  __device__ float OfSegments(uint32_t row) const {
    float total = Part(row, 0, true);
#pragma unroll
    for (int first = 1; first < kMaxGemvWorkers; first *= 2) {
#pragma unroll
      for (int i = 0; i < kMaxGemvWorkers / 2; ++i) {
        if (i < first) total += Part(row, first + i, first < plan_.segments);
      }
    }
    return total;
  }

  // Adds up each pick's segments, rounds that to bf16, and adds it to the total with the pick's
  // weight.
  __device__ float OfPicks(uint32_t row, const GemvNotes& notes) const {
    constexpr int kBatch = 8;  // This many loads are in flight together.
    float sum = 0, total = 0;
#pragma unroll 1
    for (int first = 0; first < plan_.column_warps; first += kBatch) {
      const auto weights = reinterpret_cast<const Values<float, kBatch>&>(notes.weights[first]);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        sum += Part(row, first + i, i < plan_.column_warps - first);
        const bool ends_pick = ((first + i + 1) & (plan_.segments - 1)) == 0;
        const float with_pick = fmaf(weights[i], RoundedToBf16(sum), total);
        total = ends_pick ? with_pick : total;
        sum = ends_pick ? 0 : sum;
      }
    }
    return total;
  }

  // Gives what OfPicks would with each pick's bias as one more segment. The first biases are on
  // their way while the block waits for its slowest worker.
  __device__ __forceinline__ void AddUpWithBiases(const GemvNotes& notes) const {
    constexpr int kBatch = 4;
    const Gemm& gemm = launch_.gemm;
    const int picks = gemm.routes.top_k;
    float biases[kBatch];
    const auto load = [&](int row, int first) {
      const float* own =
          gemm.routes.pick_biases + min(share_.first_tile * kTileRows + row, gemm.matrix.rows - 1);
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        biases[i] = own[notes.experts[min(first + i, picks - 1)] * gemm.matrix.rows];
    };
    load(thread(), 0);
    __syncthreads();
#pragma unroll 1
    for (int row = thread(); row < share_.tiles * kTileRows; row += threads()) {
      const uint32_t parts = At(row / kTileRows, row % kTileRows);
      float total = 0;
#pragma unroll 1
      for (int first = 0; first < picks; first += kBatch) {
        if (first > 0 || row != thread()) load(row, first);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (first + i >= picks) break;
          const int part = (first + i) * plan_.segments;
          const float sum = OfSegments(parts + part * kPartBytes) + biases[i];
          total = fmaf(notes.weights[part], RoundedToBf16(sum), total);
        }
      }
      StoreShared(parts, total);
    }
    Meet();
  }

  const GemvLaunch& launch_;
  const GemvPlan& plan_;
  const GemvShare& share_;
  const uint32_t address_;
};

// These are the rows that a thread finishes in the epilogue. Four lanes take a row tile, so a warp
// takes kGemvFinishedTiles of them, and `turn` says which such group is the warp's. Worker w has
// group w + 1. The assistant has group 0, because it can fetch its operands while the workers
// multiply, and most blocks have no other group. A thread without a tile gets a row past the
// matrix, which the epilogue ignores.
struct GemvRows {
  int first_tile, tile;  // The warp's and the thread's, among the block's.
  FourRowEpilogue rows;
  FourRowEpilogue::Operands operands;

  __device__ GemvRows(const Gemm& gemm, const GemvShare& share, const GemvNotes& notes, int turn)
      : first_tile(turn * kGemvFinishedTiles),
        tile(first_tile + LaneIndex() / 4),
        rows(gemm,
             tile < share.tiles ? (share.first_tile + tile) * kTileRows + LaneIndex() % 4 * 2
                                : gemm.matrix.rows,
             gemm.routes.routed == Routed::kSelected ? notes.experts[0] : 0) {}
};

}  // namespace nibble::cuda
