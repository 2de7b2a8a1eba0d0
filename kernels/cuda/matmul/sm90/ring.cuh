// The ring of stages between the wgmma kernel's producer and its consumers. A stage holds one
// column tile of a work tile, as layout.h draws it, and has two mbarriers:
//
// - `full` completes when the producer has arrived and the stage's bytes have landed.
// - `empty` completes when each of the eight consumer warps has finished with the stage. In a
//   cluster it waits for those of both blocks, since each producer writes to both rings.
//
// Every stage also carries its WorkTile. The consumers read it from the first stage of each item,
// so only the producer has to know how the work is divided.
#pragma once

#include "kernels/cuda/arch/sm90.cuh"
#include "kernels/cuda/matmul/sm90/launch.h"
#include "kernels/cuda/matmul/sm90/layout.h"
#include "kernels/cuda/matmul/tile_reader.cuh"

namespace nibble::cuda {

// The Tiles of a kernel whose x is in FP8, like its weights.
template <class Tiles>
struct WithFp8Inputs : Tiles {};
template <class Tiles>
constexpr bool kHasFp8Inputs = false;
template <class Tiles>
constexpr bool kHasFp8Inputs<WithFp8Inputs<Tiles>> = true;

// The blocks of a cluster. The half-SM kernel has no code for more than one.
template <int kTokenTiles>
__device__ int ClusterSize(const WgmmaPlan& plan) {
  return kTokenTiles == kHalfSmTokenTiles ? 1 : plan.cluster;
}

// See Gemm::x_readable_signal. Only the half-SM kernel has the code for it.
template <int kTokenTiles>
__device__ bool RunsBesideAdapters(const WgmmaLaunch& launch) {
  return kTokenTiles == kHalfSmTokenTiles && launch.gemm.x_readable_signal != nullptr;
}

// See WgmmaLaunch::maps_runs.
template <int kTokenTiles>
__device__ bool MapsRuns(const WgmmaLaunch& launch) {
  return kTokenTiles != kHalfSmTokenTiles && launch.maps_runs;
}

// A position in the ring, of which each thread keeps its own. `parity_` is the phase of the
// mbarriers on the current lap.
template <class Tiles, int kTokenTiles>
class StageRing {
 public:
  __device__ StageRing(const WgmmaLaunch& launch, std::byte* shared)
      : plan_(launch.plan),
        first_(SharedAddress(shared) + TableAt(kTokenTiles) +
               Tiles::TableBytes(launch.gemm.matrix)),
        end_(first_ + plan_.stages * plan_.stage_bytes),
        at_(first_) {}

  __device__ uint32_t weights() const { return at_; }
  __device__ uint32_t lines() const { return at_ + (Tiles::kMixed ? plan_.lines_at : kLinesAt); }
  __device__ Mbarrier full() const { return {header()}; }
  __device__ Mbarrier empty() const { return {header() + 8}; }
  __device__ WorkTile& work() const {
    return *static_cast<WorkTile*>(__cvta_shared_to_generic(header() + 16));
  }

  __device__ void AwaitFull() const { full().Wait(parity_); }
  // On the first lap this returns at once, since it waits for the phase before an mbarrier's first.
  __device__ void AwaitEmpty() const { empty().Wait(parity_ ^ 1); }
  // A consumer warp calls this with empty(), once it has finished with that stage. Lane 0,
  // which reads the WorkTile, arrives in its own block.
  __device__ void Release(Mbarrier stage) const {
    if constexpr (kTokenTiles == kHalfSmTokenTiles) {
      if (LaneIndex() == 0) stage.Arrive();
    } else if (LaneIndex() < plan_.cluster) {
      stage.ArriveInBlock(LaneIndex() ^ (blockIdx.x & (plan_.cluster - 1)));
    }
  }
  __device__ void Advance(bool moves = true) {
    at_ += moves ? plan_.stage_bytes : 0;
    const bool wraps = at_ == end_;
    at_ = wraps ? first_ : at_;
    parity_ ^= wraps;
  }

 private:
  static constexpr int kLinesAt = StageLinesAt(Tiles::kFormat, kHasFp8Inputs<Tiles>);

  __device__ uint32_t header() const { return lines() - kStageHeaderBytes; }

  const WgmmaPlan& plan_;
  const uint32_t first_, end_;
  uint32_t at_;
  int parity_ = 0;
};

// Returns the first segment that an item sums, and the one after its last.
__device__ inline int2 SegmentRange(const WgmmaPlan& plan, int item) {
  const int each = plan.segments / plan.splits, first = item % plan.splits * each;
  return {first, first + each};
}

// The splits of a work tile share its epilogue by tokens. Returns the range of token tiles that
// this split finishes.
__device__ inline int2 TokenTilesToFinish(const WgmmaPlan& plan, const WorkTile& work) {
  const int token_tiles = CeilDiv(work.tokens, 8), each = CeilDiv(token_tiles, plan.splits);
  const int first = work.item % plan.splits * each;
  return {first, min(token_tiles, first + each)};
}

}  // namespace nibble::cuda
