// y = x W^T on Hopper's wgmma, dense or grouped. A block stays on its multiprocessor and goes
// through pieces of 128 rows. The weights are dequantized in registers, as the 64-row operand; the
// tokens are the other one, read from shared memory, and each piece takes the width that it needs.
#pragma once

#include "kernels/cuda/launch/launch.cuh"
#include "kernels/cuda/matmul/fragment.cuh"
#include "kernels/cuda/matmul/sm90/qmm_finish.cuh"

namespace nibble::cuda {

// A warpgroup that multiplies.
template <class Fragment, int kOctets>
class QmmWorker {
 public:
  __device__ QmmWorker(const QmmLaunch& launch, QmmShared& common, std::byte* shared, int warp)
      : launch_(launch),
        common_(common),
        ring_(launch.plan, shared),
        format_(Fragment::FormatOf(launch.gemm.matrix)),
        group_(warp / 4),
        tile_(warp * format_.tile_bytes()),
        table_(SharedAddress(shared) + 4 * LaneIndex()) {}

  __device__ __forceinline__ void Run() {
    const float* scales = OwnNormScales();
    while (true) {
      ring_.AwaitFull();
      const Piece note = ring_.piece();
      const Piece piece{Uniform(note.first_unit), Uniform(note.first_token), Uniform(note.tokens),
                        Uniform(note.item)};
      const int octets = CeilDiv(piece.tokens, 8);
      if (octets == 0) return;
      const PieceFinisher finisher(launch_, common_, group_, piece, scales);
      RunPiece<kStep>(octets, SegmentsOf(launch_.plan, piece.item), finisher);
      if (launch_.plan.splits > 1) finisher.Merge();
    }
  }

 private:
  static constexpr int kBothGroupsBarrier = 3;
  static constexpr int kStep = OctetStep(kOctets);
  static constexpr int kRowsEach = kOctets == kNarrowOctets ? 2 : 4;  // As registers allow.

  __device__ const float* OwnNormScales() const {
    const Gemm& gemm = launch_.gemm;
    if (gemm.norm.squares == nullptr || launch_.norm_scales != nullptr || launch_.scales_come_late)
      return nullptr;
    ComputeNormScales<kOctets == kNarrowOctets ? 2 : 4>(
        gemm, gemm.x_rows(), [](int token) { return token; }, threadIdx.x, 2 * kWarpgroupThreads,
        common_.launch_scales);
    SyncThreadsAt<kBothGroupsBarrier>(2 * kWarpgroupThreads);
    return common_.launch_scales;
  }

  // With the fewest octets that suffice. Each width has its own sums from start to end, since ptxas
  // serializes wgmmas of several widths that share their registers.
  template <int kUsed>
  __device__ __forceinline__ void RunPiece(int octets, int2 segments,
                                           const PieceFinisher& finisher) {
    if constexpr (kUsed < kOctets) {
      if (octets > kUsed) return RunPiece<kUsed + kStep>(octets, segments, finisher);
    }
    if constexpr (kUsed > kSegmentedOctets) {
      float sums[kUsed][4] = {};
      SumSegment(0, sums);
      finisher.Finish<kRowsEach>(sums);
    } else {
      const bool split = launch_.plan.splits > 1;
      float totals[kUsed][4] = {};
#pragma unroll 1
      do {
        float sums[kUsed][4] = {};
        SumSegment(segments.x, sums);
        if (RunsBesideAdapters<kOctets>(launch_)) PdlWait();
        if (split) {
          finisher.StoreSegment(segments.x, sums);
        } else {
#pragma unroll
          for (int i = 0; i < 4 * kUsed; ++i) totals[i / 4][i % 4] += sums[i / 4][i % 4];
        }
      } while (++segments.x < segments.y);
      if (!split) finisher.Finish<kRowsEach>(totals);
    }
  }

  __device__ __forceinline__ Fragment AwaitTile() const {
    ring_.AwaitFull();
    // A grouped product's tokens came by cp.async, and a dense product's by TMA.
    if (launch_.gemm.routes.routed == Routed::kGrouped) FenceProxyAsync();
    return Fragment(ring_.weights() + tile_, format_.groups);
  }

  // One group dequantizes while the tensor cores work for the other. Nothing is in flight at the
  // end of a step, or ptxas would set registers aside for it throughout the kernel.
  template <int kUsed>
  __device__ __forceinline__ void SumSegment(int segment, float (&sums)[kUsed][4]) {
    Fragment tile = AwaitTile();
    int left = launch_.gemm.matrix.column_tiles() - segment;
#pragma unroll 1
    do {
      uint32_t a[4][4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        tile.Dequantize(a[j], j, table_);
        Pin<4>(a[j]);
      }
      BeginWgmmas();
#pragma unroll
      for (int j = 0; j < 4; ++j)
        Wgmma<kUsed>(sums, a[j], WgmmaDescriptor(ring_.lines() / 16 + 2 * j), true);
      CommitWgmmas();
      const Mbarrier used = ring_.empty();
      left -= launch_.plan.segments;
      ring_.Advance(left > 0);  // The last step loads its own tile again, which saves a branch.
      tile = AwaitTile();
      AwaitWgmmasBut<0>();
      if (LaneIndex() == 0) used.Arrive();
    } while (left > 0);
    ring_.Advance();
    Pin<kUsed>(sums);
  }

  const QmmLaunch& launch_;
  QmmShared& common_;
  QmmRing<Fragment, kOctets> ring_;
  const TileFormat format_;
  const int group_;
  const uint32_t tile_;  // Of this warp, within a stage.
  const uint32_t table_;
};

template <class Fragment, int kOctets>
__global__ void __launch_bounds__(kQmmThreads, kOctets == kNarrowOctets ? 2 : 1)
    QmmKernel(const __grid_constant__ QmmLaunch launch) {
#if NIBBLE_HAS_WGMMA
  extern __shared__ __align__(1024) std::byte qmm_shared[];
  constexpr bool kNarrow = kOctets == kNarrowOctets;
  auto& common = reinterpret_cast<QmmShared&>(qmm_shared[Fragment::kNeedsTable ? kTableBytes : 0]);
  const ExpertRoutes& routes = launch.gemm.routes;
  const bool grouped = routes.routed == Routed::kGrouped;
  if (threadIdx.x == 2 * kWarpgroupThreads) {
    PrefetchTensorMap(launch.maps.weights);
    QmmRing<Fragment, kOctets> ring(launch.plan, qmm_shared);
    for (int stage = 0; stage < launch.plan.stages; ++stage, ring.Advance()) {
      ring.full().Init(grouped ? 1 + 32 : 1);
      ring.empty().Init(2 * kWarpgroupThreads / 32);
    }
    Mbarrier{SharedAddress(&common.scales_are_ready)}.Init(kWarpgroupThreads - 32);
    FenceProxyAsync();
  }
  if constexpr (Fragment::kNeedsTable) {
    BuildPairTable(launch.gemm.matrix.table, reinterpret_cast<uint4*>(qmm_shared));
  }
  if (grouped && !routes.readable_early) PdlWait();
  if (!RunsBesideAdapters<kOctets>(launch)) PdlLaunchDependents();
  __syncthreads();

  if (WarpIndex() >= 2 * kWarpgroupThreads / 32) {
    GiveUpRegisters<kNarrow ? 32 : 40>();
    QmmLoader<Fragment, kOctets> loader(launch, common, qmm_shared);
    grouped ? loader.LoadGrouped() : loader.LoadDense();
  } else {
    TakeRegisters<kNarrow ? 104 : 232>();
    if (!RunsBesideAdapters<kOctets>(launch)) PdlWait();
    QmmWorker<Fragment, kOctets>(launch, common, qmm_shared, WarpIndex()).Run();
  }
#endif
}

template <Rule kRule, int kBits, int kMaxGroups, bool kFixedGroups>
cudaError_t LaunchQmmOf(const Queue& queue, const Gemm& gemm, const GemmPlan& plan) {
  using Tile = Fragment<kRule, kBits, kMaxGroups, kFixedGroups>;
  QmmLaunch launch{GemmLaunch::Of(queue, gemm, plan), static_cast<float4*>(queue.scratch),
                   queue.arrivals};
  if (const cudaError_t error = MakeQmmMaps(gemm, plan, launch.maps)) return error;
  const Epilogue& e = gemm.epilogue;
  launch.stores_lines =
      (e.kind == Epilogue::Kind::kBf16 || (e.kind == Epilogue::Kind::kGated && !e.gelu)) &&
      e.bias == nullptr && e.addend == nullptr && gemm.matrix.rows % kTileRows == 0 &&
      reinterpret_cast<uintptr_t>(e.y) % 16 == 0;
  if (gemm.norm.squares != nullptr && gemm.x_rows() > kOwnNormTokens) {
    if (const cudaError_t error = LaunchNormScales(queue, gemm)) return error;
    launch.norm_scales = queue.norm_scales;
  } else {
    launch.scales_come_late = gemm.norm.squares != nullptr && gemm.routes.routed == Routed::kNo;
  }
  // Up to four blocks of a dense product's tokens read a weight together, which counts as once.
  const bool rereads = gemm.routes.routed == Routed::kNo
                           ? plan.token_blocks > 4
                           : gemm.tokens / gemm.routes.experts * 2 > plan.token_lines;
  launch.weights_reuse = rereads ? Reuse::kLikely : Reuse::kNone;
  const Grid grid{dim3(plan.grid), kQmmThreads, plan.shared_bytes};
  if constexpr (IsCommon(Tile::kWidest)) {
    if (plan.kind == GemmKind::kNarrow)
      return Launch<QmmKernel<Tile, kNarrowOctets>>(queue, grid, launch);
  }
  return Launch<QmmKernel<Tile, kWideOctets>>(queue, grid, launch);
}

#define NIBBLE_COMPILE_QMM(...) \
  template cudaError_t LaunchQmmOf<__VA_ARGS__>(const Queue&, const Gemm&, const GemmPlan&)

}  // namespace nibble::cuda
