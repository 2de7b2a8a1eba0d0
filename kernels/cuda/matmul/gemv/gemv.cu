// y = x W^T for one token, or for a few through their experts, with the bits of the other kernels.
// Its time is mostly latency, so it leaves as little as it can for after the kernel before: no
// block needs another, no warp waits for another between the arrival of x and the epilogue, and an
// expert's blocks find their own routes.
#include "kernels/cuda/launch/launch.cuh"
#include "kernels/cuda/matmul/fragment.cuh"
#include "kernels/cuda/matmul/gemm_epilogue.cuh"
#include "kernels/cuda/matmul/gemv/gemv_plan.h"
#include "kernels/cuda/matmul/lookahead.cuh"
#include "kernels/cuda/moe/router.cuh"

namespace nibble::cuda {
namespace {

using ZeroPointFragment = Fragment<Rule::kZeroPoint, 4, 1>;

struct GemvLaunch {
  Gemm gemm;
  GemmPlan plan;
  GemvBytes bytes;

  // Places in the shared memory that begins at `shared`.
  template <class Fragment>
  __device__ static uint32_t XAt(uint32_t shared) {
    return shared + (Fragment::kNeedsTable ? kTableBytes : 0);
  }
  template <class Fragment>
  __device__ uint32_t SumsAt(uint32_t shared) const {
    return XAt<Fragment>(shared) + bytes.x + bytes.rings;
  }
};

struct GemvNotes {
  int experts[kMaxGemvWarps];
  alignas(16) float weights[kMaxGemvWarps];  // For each part of a sum, that of its slot.
  float norm_scale;
};

// The block's tiles of rows, for one row of the output.
struct GemvShare {
  int output, token, slot;
  int first_tile, tiles;

  __device__ explicit GemvShare(const GemvLaunch& launch) {
    const ExpertRoutes& routes = launch.gemm.routes;
    const GemmPlan& plan = launch.plan;
    const int slots = routes.routed == Routed::kSelected ? routes.top_k : 1;
    output = blockIdx.x / plan.row_blocks;
    token = output / slots;
    slot = output % slots;
    first_tile = blockIdx.x % plan.row_blocks * plan.row_tiles;
    tiles = min(plan.row_tiles, CeilDiv(launch.gemm.matrix.rows, kTileRows) - first_tile);
  }
};

// One segment of every row_warps'th tile of rows, through a ring of the warp's own. It takes two
// tiles at a time, since there are hardly more instructions to spend than the memory needs.
template <class Fragment, int kDepth>
class GemvWorker {
 public:
  __device__ GemvWorker(const GemvLaunch& launch, const GemvShare& share, uint32_t shared)
      : launch_(launch), plan_(launch.plan), table_(shared + 4 * LaneIndex()) {
    const TiledMatrix& matrix = launch.gemm.matrix;
    const int warp = WarpIndex(), row_warp = warp / plan_.column_warps,
              part = warp % plan_.column_warps;
    const int segment = part % plan_.segments, tiles = matrix.column_tiles();
    slot_ = part / plan_.segments;
    rows_ = max(0, CeilDiv(share.tiles - row_warp, plan_.row_warps));
    steps_ = CeilDiv(tiles - segment, plan_.segments);
    unloaded_rows_ = rows_;
    next_row_ = share.first_tile + row_warp;
    weights_ = matrix.data + segment * 2 * kTileBytes + 16 * LaneIndex();
    all_x_ = GemvLaunch::XAt<Fragment>(shared);
    x_ = all_x_ + (slot_ * tiles + segment) * 128 + LaneIndex() / 8 * 16;
    ring_ = all_x_ + launch.bytes.x + warp * kDepth * kStageBytes;
    sums_ = launch.SumsAt<Fragment>(shared) + (warp * kTileRows + LaneIndex() / 4) * sizeof(float);
    NextRow();
    expert_bytes_ = matrix.bytes();
    next_ = Opaque(next_);
  }

  __device__ int slot() const { return slot_; }

  __device__ void StartWeights(int expert) {
    weights_ += expert * expert_bytes_;
    next_ += expert * expert_bytes_;
#pragma unroll 1
    for (int i = 0; i < kDepth; ++i) LoadStage(ring_ + i * kStageBytes);
  }

  __device__ void StartX(int token) const {
    const auto* x = reinterpret_cast<const std::byte*>(launch_.gemm.x) + token * launch_.bytes.x;
#pragma unroll 1
    for (int at = 16 * threadIdx.x; at < launch_.bytes.x; at += 16 * plan_.threads())
      CopyAsync(all_x_ + at, x + at);
    CommitCopies();
  }

  // In place of the wait and StartX.
  __device__ __forceinline__ void AwaitXInOrder(int token) const {
    const Gemm& gemm = launch_.gemm;
    using Eight = Values<uint32_t, 4>;
    const auto load = [&](const void* from, Eight(&runs)[kGemvOrderedRuns]) {
#pragma unroll
      for (int i = 0; i < kGemvOrderedRuns; ++i) {
        const int run = threadIdx.x + i * plan_.threads();
        runs[i] = 8 * run < gemm.matrix.columns ? static_cast<const Eight*>(from)[run] : Eight{};
      }
    };
    Eight places[kGemvOrderedRuns], values[kGemvOrderedRuns];
    load(gemm.column_order + gemm.matrix.columns, places);
    PdlWait();
    load(gemm.x + token * gemm.matrix.columns, values);
#pragma unroll
    for (int i = 0; i < kGemvOrderedRuns; ++i) {
      if (8 * (threadIdx.x + i * plan_.threads()) >= gemm.matrix.columns) break;
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const int shift = j % 2 * 16;
        StoreShared(all_x_ + sizeof(Bf16) * (places[i][j / 2] >> shift & 0xffff),
                    static_cast<uint16_t>(values[i][j / 2] >> shift));
      }
    }
  }

  __device__ __forceinline__ void Run() {
    uint32_t stage = ring_;
    const int x_step = plan_.segments * 128;
#pragma unroll 1
    for (; rows_ > 0; --rows_, sums_ += plan_.threads() / 32 * kTileRows * sizeof(float)) {
      float sums[4] = {};
      uint32_t x = x_;
#pragma unroll 1
      for (int left = steps_; left > 0; left -= 2, x += 2 * x_step) {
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

  __device__ void NextRow() {
    unloaded_ = unloaded_rows_-- > 0 ? steps_ : 0;
    next_ =
        weights_ + launch_.gemm.matrix.unit_offset(next_row_ / 2, 0) + next_row_ % 2 * kTileBytes;
    next_row_ += plan_.row_warps;
  }

  // Commits a group even past the last tile, so that the count of groups in flight stays the same.
  __device__ __forceinline__ void LoadStage(uint32_t stage) {
    const uint32_t to = stage + 16 * LaneIndex();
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
  const GemmPlan& plan_;
  const uint32_t table_;
  int slot_, rows_, steps_;
  int unloaded_ = 0, unloaded_rows_,
      next_row_;  // Tiles of the row that is being loaded, and rows after it.
  const std::byte *weights_, *next_ = nullptr;
  size_t expert_bytes_;
  uint32_t all_x_, x_, ring_, sums_;
};

// The workers leave [tile of rows][part][row], where the parts are the segments of each slot. A
// thread adds up one row from left to right, into its first part.
class GemvSums {
 public:
  __device__ GemvSums(const GemvLaunch& launch, uint32_t address)
      : launch_(launch), plan_(launch.plan), address_(address) {}

  __device__ uint32_t At(int tile, int row) const {
    return Opaque(address_ + tile * plan_.column_warps * kPartBytes + row * sizeof(float));
  }

  // The whole block calls this, once it has multiplied.
  __device__ __forceinline__ void AddUp(int tiles, const GemvNotes& notes) const {
    uint32_t row = At(threadIdx.x / kTileRows, threadIdx.x % kTileRows);
    const uint32_t end = At(tiles, 0), step = At(blockDim.x / kTileRows, 0) - address_;
    __syncthreads();
#pragma unroll 1
    for (; row < end; row += step) {
      StoreShared(row, launch_.gemm.routes.routed == Routed::kReduced ? OfSlots(row, notes)
                                                                      : OfSegments(row));
    }
    __syncthreads();
  }

 private:
  static constexpr int kPartBytes = kTileRows * sizeof(float);

  __device__ static float Part(uint32_t row, int part, bool exists) {
    uint32_t bits = 0;
    if (exists) LoadShared<1>(&bits, row + part * kPartBytes);
    return __uint_as_float(bits);
  }

  // Their number is a power of two.
  __device__ float OfSegments(uint32_t row) const {
    float total = Part(row, 0, true);
#pragma unroll
    for (int first = 1; first < kMaxGemvWarps; first *= 2) {
#pragma unroll
      for (int i = 0; i < kMaxGemvWarps / 2; ++i) {
        if (i < first) total += Part(row, first + i, first < plan_.segments);
      }
    }
    return total;
  }

  __device__ float OfSlots(uint32_t row, const GemvNotes& notes) const {
    constexpr int kBatch = 8;  // Loads that travel together.
    float sum = 0, total = 0;
#pragma unroll 1
    for (int first = 0; first < plan_.column_warps; first += kBatch) {
      const auto weights = reinterpret_cast<const Values<float, kBatch>&>(notes.weights[first]);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        sum += Part(row, first + i, i < plan_.column_warps - first);
        const bool ends_slot = ((first + i + 1) & (plan_.segments - 1)) == 0;
        const float with_slot = fmaf(weights[i], RoundedToBf16(sum), total);
        total = ends_slot ? with_slot : total;
        sum = ends_slot ? 0 : sum;
      }
    }
    return total;
  }

  const GemvLaunch& launch_;
  const GemmPlan& plan_;
  const uint32_t address_;
};

// A thread's rows in the epilogue. Each warp has one turn of kGemvFinishedTiles, and the last the
// first.
struct GemvRows {
  int tile;
  RowQuartet rows;
  RowQuartet::Operands operands;

  __device__ GemvRows(const Gemm& gemm, const GemvShare& share, int turn)
      : tile(turn * kGemvFinishedTiles + LaneIndex() / 4),
        rows(gemm, tile < share.tiles ? (share.first_tile + tile) * kTileRows + LaneIndex() % 4 * 2
                                      : gemm.matrix.rows) {}
};

NIBBLE_HD bool AwaitsRoutes(const ExpertRoutes& routes) {
  return routes.routed != Routed::kNo && !routes.readable_early;
}

template <int kEach>
__device__ __forceinline__ void FindRoutes(const GemvLaunch& launch, const GemvShare& share,
                                           GemvNotes& notes) {
  const ExpertRoutes& routes = launch.gemm.routes;
  const int lane = LaneIndex();
  const bool reduces = routes.routed == Routed::kReduced;
  const TopExperts<kEach> top(routes.scores + share.token * routes.experts, routes.experts,
                              reduces ? routes.top_k : share.slot + 1);
  if (lane >= share.slot && lane - share.slot < kMaxGemvWarps)
    notes.experts[lane - share.slot] = top.expert();
  SyncThreadsAt<0>(blockDim.x);  // The routes are known.
  if (reduces) {
    const float weight =
        __shfl_sync(kAllLanes, top.Weight(routes.renormalize), lane / launch.plan.segments);
    if (lane < kMaxGemvWarps) notes.weights[lane] = weight;
  } else if (share.first_tile == 0 && lane == share.slot) {
    routes.chosen[share.output] = top.expert();
  }
}

// The last warp does all that needs no weights. It joins every barrier, though it needs no x:
// compute-sanitizer's racecheck loses track of a warp that passes one by.
__device__ __forceinline__ GemvRows Assist(const GemvLaunch& launch, const GemvShare& share,
                                           GemvNotes& notes) {
  const Gemm& gemm = launch.gemm;
  const ExpertRoutes& routes = gemm.routes;
  const int lane = LaneIndex();
  if (AwaitsRoutes(routes)) {
    PdlWait();
    PdlLaunchDependents();
  }
  if (routes.routed != Routed::kNo) {
    if (routes.experts <= 128) {
      FindRoutes<4>(launch, share, notes);
    } else {
      FindRoutes<kMaxGemvExperts / 32>(launch, share, notes);
    }
  }
  GemvRows mine(gemm, share, 0);
  if (gemm.x_readable_signal != nullptr) {
    AwaitSignal(gemm.x_readable_signal);
    SyncThreadsAt<0>(blockDim.x);
    PdlLaunchDependents();
  }
  SyncThreadsAt<0>(blockDim.x);  // x has arrived.
  PdlWait();
  mine.operands = mine.rows.Fetch(share.output);
  if (gemm.norm.squares != nullptr) {
    ComputeNormScales<1>(
        gemm, 1, [&](int) { return share.token; }, lane, 32, &notes.norm_scale);
  } else if (lane == 0) {
    notes.norm_scale = 1;
  }
  // Any sooner, it would hold up the loads that the kernel before and this one are waiting for.
  FetchAhead(gemm.lookahead);
  return mine;
}

template <class Fragment, int kDepth>
__device__ __forceinline__ GemvRows Multiply(const GemvLaunch& launch, const GemvShare& share,
                                             const GemvNotes& notes, uint32_t shared) {
  const ExpertRoutes& routes = launch.gemm.routes;
  GemvWorker<Fragment, kDepth> worker(launch, share, shared);
  if (AwaitsRoutes(routes)) {
    PdlWait();
    PdlLaunchDependents();
    worker.StartX(share.token);
  }
  if (routes.routed != Routed::kNo) SyncThreadsAt<0>(blockDim.x);
  worker.StartWeights(routes.routed != Routed::kNo ? notes.experts[worker.slot()] : 0);
  if (AwaitsRoutes(routes)) {
    AwaitCopiesBut<kDepth>();
  } else if (std::is_same_v<Fragment, ZeroPointFragment> && launch.gemm.column_order != nullptr) {
    worker.AwaitXInOrder(share.token);
  } else {
    if (launch.gemm.x_readable_signal != nullptr) {
      SyncThreadsAt<0>(blockDim.x);
      PdlLaunchDependents();
    } else {
      PdlWait();
    }
    worker.StartX(share.token);
    AwaitCopiesBut<0>();
  }
  SyncThreadsAt<0>(blockDim.x);
  worker.Run();
  if (launch.gemm.x_readable_signal != nullptr) PdlWait();
  GemvRows mine(launch.gemm, share, WarpIndex() + 1);
  mine.operands = mine.rows.Fetch(share.output);
  return mine;
}

template <class Fragment, int kDepth>
__global__ void __launch_bounds__((kMaxGemvWarps + 1) * 32, 2)
    GemvKernel(const __grid_constant__ GemvLaunch launch) {
  extern __shared__ __align__(128) std::byte shared[];
  __shared__ GemvNotes notes;
  const Gemm& gemm = launch.gemm;
  const bool assists = WarpIndex() == launch.plan.threads() / 32;
  const bool idles = blockIdx.x >= launch.plan.blocks();
  if (!AwaitsRoutes(gemm.routes) && (idles || gemm.x_readable_signal == nullptr))
    PdlLaunchDependents();
  if (idles) {
    PdlWait();
    if (assists) FetchAhead(gemm.lookahead);
    return;
  }
  if constexpr (Fragment::kNeedsTable) {
    BuildPairTable(gemm.matrix.table, reinterpret_cast<uint4*>(shared));
    __syncthreads();
  }
  const GemvShare share(launch);
  const GemvRows mine =
      assists ? Assist(launch, share, notes)
              : Multiply<Fragment, kDepth>(launch, share, notes, SharedAddress(shared));
  const GemvSums sums(launch, launch.SumsAt<Fragment>(SharedAddress(shared)));
  const uint32_t own = sums.At(min(mine.tile, share.tiles - 1), LaneIndex() % 4 * 2);
  const bool finishes = Uniform(mine.tile) < share.tiles;
  sums.AddUp(share.tiles, notes);
  if (!finishes) return;
  RowQuartet::Sums totals;
  for (const int half : {0, 1})
    LoadShared<2>(reinterpret_cast<uint32_t*>(&totals[2 * half]), own + 8 * half * sizeof(float));
  mine.rows.FinishIf(true, share.output, totals, notes.norm_scale, mine.operands);
}

template <class Fragment>
cudaError_t LaunchOf(const Queue& queue, const Gemm& gemm, const GemmPlan& plan) {
  const GemvLaunch launch{gemm, plan, {plan, gemm.matrix}};
  const Grid grid{dim3(plan.grid), plan.threads() + 32, plan.shared_bytes,
                  AwaitsRoutes(gemm.routes)};
  switch (plan.stages) {
    case kGemvStages[0]:
      return Launch<GemvKernel<Fragment, kGemvStages[0]>>(queue, grid, launch);
    case kGemvStages[1]:
      return Launch<GemvKernel<Fragment, kGemvStages[1]>>(queue, grid, launch);
    default:
      return Launch<GemvKernel<Fragment, kGemvStages[2]>>(queue, grid, launch);
  }
}

}  // namespace

cudaError_t LaunchGemv(const Queue& queue, const Gemm& gemm, const GemmPlan& plan) {
  switch (gemm.matrix.format.rule) {
    case Rule::kDense:
      return LaunchOf<Fragment<Rule::kDense, 16, 0>>(queue, gemm, plan);
    case Rule::kTable:
      return gemm.matrix.format.groups == 1
                 ? LaunchOf<Fragment<Rule::kTable, 4, 1>>(queue, gemm, plan)
                 : LaunchOf<Fragment<Rule::kTable, 4, 2>>(queue, gemm, plan);
    case Rule::kZeroPoint:
      return LaunchOf<ZeroPointFragment>(queue, gemm, plan);
    default:
      return LaunchOf<Fragment<Rule::kAffine, 4, 1>>(queue, gemm, plan);
  }
}

}  // namespace nibble::cuda
