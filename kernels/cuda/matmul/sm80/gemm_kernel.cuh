// y = x W^T on mma.sync. The weights are the 16-row operand and the tokens the 8-column one, so the
// GEMV is this kernel with one live column. GemmPlan describes how the work is divided.
#pragma once

#include "kernels/cuda/launch/launch.cuh"
#include "kernels/cuda/matmul/fragment.cuh"
#include "kernels/cuda/matmul/lookahead.cuh"
#include "kernels/cuda/matmul/sm80/gemm_finish.cuh"

namespace nibble::cuda {

// One warp's view of the ring of stages in shared memory. A stage holds, for each column warp, a
// swizzled 128-byte line of activations for each token, and then a unit of weights for each warp.
// A warp loads its own weights, and shares the activations with the warps above and below it.
template <class Fragment, int kOctets>
class WarpPipeline {
 public:
  using Sums = float[2][kOctets][4];

  __device__ WarpPipeline(const GemmLaunch& launch, const BlockShare& share, const int* x_rows,
                          std::byte* shared)
      : plan_(launch.plan),
        format_(Fragment::FormatOf(launch.gemm.matrix)),
        x_pitch_(launch.x_pitch),
        table_(Opaque(SharedAddress(shared) + 4 * LaneIndex())) {
    const TiledMatrix& matrix = launch.gemm.matrix;
    const int warp = WarpIndex(), lane = LaneIndex();
    const int row_warp = warp % plan_.row_warps, column_warp = warp / plan_.row_warps;

    const int first_tile = share.first_segment + column_warp;
    steps_ = CeilDiv(matrix.column_tiles() - first_tile, plan_.segments);
    idles_last_ = share.first_segment + steps_ * plan_.segments < matrix.column_tiles();
    // A warp past the last row repeats that row, and the epilogue ignores it.
    const int unit = min(share.first_unit + row_warp, matrix.row_units() - 1);
    next_weights_ = matrix.data + share.matrix * matrix.bytes() +
                    matrix.unit_offset(unit, first_tile) + 16 * lane;
    const int token = 8 * row_warp + lane / 8;
    tokens_left_ = share.tokens - token;
    next_x_ = launch.gemm.x + first_tile * kTileColumns + lane % 8 * 8;
    x_rows_ = x_rows + token;
    if (token < 8 * kOctets) first_x_rows_ = {x_rows_[0], x_rows_[4]};

    const uint32_t ring = SharedAddress(shared) + (Fragment::kNeedsTable ? kTableBytes : 0);
    const uint32_t lines = ring + column_warp * plan_.token_lines * 128;
    const int line = kOctets == 1 ? min(lane % 8, share.tokens - 1) : lane / 16 * 8 + lane % 8;
    const int chunk = kOctets == 1 ? lane / 8 : lane / 8 % 2;
    x_store_ = Opaque(lines + token * 128 + ((lane ^ token) & 7) * 16);
    x_load_ = Opaque(lines + line * 128 + (chunk ^ line % 8) * 16);
    unit_ =
        Opaque(ring + plan_.column_warps * plan_.token_lines * 128 + warp * format_.unit_bytes());
  }

  // These two fill all stages but one. The first needs nothing from earlier kernels.
  __device__ void StartWeights() {
#pragma unroll 1
    for (int step = 0; step < min(kStages - 1, steps_); ++step)
      LoadWeights(step * plan_.stage_bytes);
  }
  __device__ void StartActivations() {
#pragma unroll
    for (int step = 0; step < kStages - 1; ++step) {
      if (step < steps_) LoadActivations(step * plan_.stage_bytes);
      CommitCopies();
    }
  }

  __device__ void Run(Sums& sums) {
    const int last_stage = (kStages - 1) * plan_.stage_bytes;
    int stage = 0, free_stage = last_stage;
#pragma unroll 1
    for (int left = steps_; left > 0 || idles_last_; --left) {
      AwaitCopiesBut<kStages - 2>();
      if (plan_.row_warps == 1) {
        __syncwarp();
      } else {
        __syncthreads();
      }
      if (left == 0) break;
      const Fragment tiles[2] = {{unit_ + stage, format_.groups},
                                 {unit_ + stage + format_.tile_bytes(), format_.groups}};
      if (left >= kStages) {
        LoadWeights(free_stage);
        LoadActivations(free_stage);
      }
      CommitCopies();
      Multiply(tiles, stage, sums);
      free_stage = stage;
      stage = stage == last_stage ? 0 : stage + plan_.stage_bytes;
    }
  }

 private:
  static constexpr int kStages = StagesFor(Fragment::kWidest);

  __device__ void LoadWeights(int stage) {
    const uint32_t to = unit_ + stage + 16 * LaneIndex();
#pragma unroll
    for (int at = 0; at < Fragment::kMaxUnitBytes; at += 512) {
      if (at + 512 <= format_.unit_bytes() || at + 16 * LaneIndex() < format_.unit_bytes()) {
        CopyAsync<kOctets <= 4 ? Reuse::kNone : Reuse::kLikely>(to + at, next_weights_ + at);
      }
    }
    next_weights_ += plan_.segments * format_.unit_bytes();
  }

  // The row warps take the octets in turn. A lane copies one chunk of two tokens, four apart.
  __device__ void LoadActivations(int stage) {
    const auto copy = [&](int skipped, int2 rows) {
      const uint32_t to = x_store_ + stage + skipped * 128;
      if (skipped < tokens_left_) CopyAsync(to, next_x_ + int64_t{rows.x} * x_pitch_);
      if (skipped + 4 < tokens_left_) {
        CopyAsync((to ^ 64) + 4 * 128, next_x_ + int64_t{rows.y} * x_pitch_);
      }
    };
    copy(0, first_x_rows_);
    if constexpr (kOctets > 1) {
#pragma unroll 1
      for (int i = 8 * plan_.row_warps; i < tokens_left_; i += 8 * plan_.row_warps) {
        copy(i, {x_rows_[i], x_rows_[i + 4]});
      }
    }
    next_x_ += plan_.segments * kTileColumns;
  }

  // Lines past the last token hold anything, which reaches only sums that nobody reads.
  __device__ void Multiply(const Fragment (&tiles)[2], int stage, Sums& sums) const {
    uint32_t b[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      uint32_t a[2][4];
      tiles[0].Dequantize(a[0], j, table_);
      tiles[1].Dequantize(a[1], j, table_);
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        // A load brings the operands of two octets or, if there is only one, of two values of j.
        const int second = (kOctets == 1 ? j : octet) % 2;
        if (!second) LoadMatrices(b, ((x_load_ + stage) ^ 32 * j) + octet * 8 * 128);
        Mma(sums[0][octet], a[0], b[2 * second], b[2 * second + 1]);
        Mma(sums[1][octet], a[1], b[2 * second], b[2 * second + 1]);
      }
    }
  }

  const GemmPlan& plan_;
  const TileFormat format_;
  const int x_pitch_;
  const uint32_t table_;
  int steps_;
  bool idles_last_;  // The first column warp has one more step.
  // These count from the first token that this lane copies.
  int tokens_left_;
  const int* x_rows_;
  int2 first_x_rows_{};
  const std::byte* next_weights_;
  const Bf16* next_x_;
  uint32_t x_store_, x_load_, unit_;  // Addresses in stage 0.
};

// Leaves a warp's sums in `buffer`, as [column warp][token][row]. It reuses the ring.
template <int kOctets>
__device__ void StoreSums(const GemmPlan& plan, const float (&sums)[2][kOctets][4], float* buffer) {
  const int pitch = plan.sums_pitch(), lane = LaneIndex(), warp = threadIdx.x / 32;
  float* mine = buffer + (warp / plan.row_warps * 8 * kOctets + lane % 4 * 2) * pitch +
                warp % plan.row_warps * kUnitRows + lane / 4;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 8 * kOctets; ++i) {
    mine[(i / 8 * 8 + i % 2) * pitch + i % 8 / 2 * 8] = sums[i / 4 % 2][i / 8][i % 4];
  }
}

// Blackwell's code takes a few more registers, and would spill in the tightest kernels.
constexpr int LeastBlocks(TileFormat format, int octets) {
#if __CUDA_ARCH__ >= 1000
  if (octets == 8 || format.bits == 8) return 1;
#endif
  return BlocksThatFit(format, octets);
}

template <class Fragment, int kOctets>
__global__ void __launch_bounds__(kMaxWarps * 32, LeastBlocks(Fragment::kWidest, kOctets))
    GemmKernel(const __grid_constant__ GemmLaunch launch) {
  extern __shared__ __align__(128) std::byte shared[];
  __shared__ BlockNotes<kOctets> notes;
  BlockShare& share = notes.share;
  int* const x_rows = notes.x_rows;
  const auto build_table = [&] {
    if constexpr (Fragment::kNeedsTable) {
      BuildPairTable(launch.gemm.matrix.table, reinterpret_cast<uint4*>(shared));
    }
  };
  // Routes say which weights to load, so the table is all that can be done while waiting for them.
  const ExpertRoutes& routes = launch.gemm.routes;
  const bool awaits_routes = routes.routed != Routed::kNo && !routes.readable_early;
  if (awaits_routes) {
    build_table();
    PdlWait();
  }
  PdlLaunchDependents();
  if (WarpIndex() == blockDim.x / 32 - 1) FetchAhead(launch.gemm.lookahead);
  if (blockIdx.x >= launch.plan.blocks()) return PdlWait();
  if (threadIdx.x < 32) FindShare<kOctets>(launch, share, x_rows);
  __syncthreads();
  if (share.tokens == 0) return PdlWait();

  WarpPipeline<Fragment, kOctets> pipeline(launch, share, x_rows, shared);
  pipeline.StartWeights();

  if (threadIdx.x < launch.plan.row_warps * kUnitRows) {
    RowQuartet::Prefetch(launch.gemm, share.first_unit * kUnitRows + threadIdx.x);
  }
  if (Fragment::kNeedsTable && !awaits_routes) {
    build_table();
    __syncthreads();
  }

  PdlWait();
  pipeline.StartActivations();

  if (routes.routed == Routed::kReduced && threadIdx.x < routes.top_k) {
    CopyWordAsync(SharedAddress(notes.slot_weights + threadIdx.x),
                  routes.weights + share.first_token * routes.top_k + threadIdx.x);
  }
  // One token's time is mostly latency, and it has registers to spare.
  using Finisher = BlockFinisher<kOctets>;
  auto early = [&] {
    if constexpr (kOctets == 1)
      return Finisher(launch, notes);
    else
      return nullptr;
  }();
  if (launch.gemm.norm.squares != nullptr) {
    ComputeNormScales<kOctets == 1 ? 1 : 2>(
        launch.gemm, share.tokens, [&](int token) { return x_rows[token]; }, threadIdx.x,
        blockDim.x, notes.norm_scales);
  }
  float sums[2][kOctets][4] = {};
  pipeline.Run(sums);
  StoreSums(launch.plan, sums, reinterpret_cast<float*>(shared));
  AwaitAllCopies();
  if constexpr (kOctets == 1) {
    early.Run(reinterpret_cast<float*>(shared));
  } else {
    Finisher(launch, notes).Run(reinterpret_cast<float*>(shared));
  }
}

template <Rule kRule, int kBits, int kMaxGroups, bool kFixedGroups>
cudaError_t LaunchGemmOf(const Queue& queue, const Gemm& gemm, const GemmPlan& plan) {
  using Tile = Fragment<kRule, kBits, kMaxGroups, kFixedGroups>;
  const GemmLaunch launch = GemmLaunch::Of(queue, gemm, plan);
  const Grid grid{dim3(plan.grid), plan.threads(), plan.shared_bytes};
  switch (plan.octets) {
    case 1:
      return Launch<GemmKernel<Tile, 1>>(queue, grid, launch);
    case 2:
      return Launch<GemmKernel<Tile, 2>>(queue, grid, launch);
    case 4:
      return Launch<GemmKernel<Tile, 4>>(queue, grid, launch);
    case 8:
      return Launch<GemmKernel<Tile, 8>>(queue, grid, launch);
    default:
      return Launch<GemmKernel<Tile, 16>>(queue, grid, launch);
  }
}

#define NIBBLE_COMPILE_GEMM(...) \
  template cudaError_t LaunchGemmOf<__VA_ARGS__>(const Queue&, const Gemm&, const GemmPlan&)

}  // namespace nibble::cuda
