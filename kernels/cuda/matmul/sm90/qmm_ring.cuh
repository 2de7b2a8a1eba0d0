// The wgmma kernel's ring of stages, and the warpgroup that fills it.
#pragma once

#include "kernels/cuda/arch/sm90.cuh"
#include "kernels/cuda/matmul/gemm_share.cuh"
#include "kernels/cuda/matmul/lookahead.cuh"
#include "kernels/cuda/matmul/sm90/qmm_layout.h"
#include "kernels/cuda/matmul/sm90/tensor_map.h"

namespace nibble::cuda {

struct QmmLaunch : GemmLaunch {
  float4* split_sums;
  unsigned* arrivals;
  QmmMaps maps;
  const float* norm_scales;  // For each row of x, if a kernel before has worked them out.
  bool scales_come_late;     // Whether the loading warpgroup works them out, beside the products.
  Reuse weights_reuse;
  bool stores_lines;  // Whether the epilogue is simple enough for PieceFinisher::StoreLines.
};

// See Gemm::x_readable_signal. A larger block would find no room beside those kernels.
template <int kOctets>
__device__ bool RunsBesideAdapters(const QmmLaunch& launch) {
  return kOctets == kNarrowOctets && launch.gemm.x_readable_signal != nullptr;
}

// kQmmRows rows of some tokens, over one split's segments.
struct alignas(16) Piece {
  int first_unit, first_token;
  int tokens;  // 0 says that the block's work is done.
  int item;    // The splits of one piece are neighbours.
};

// A position in the ring. The first stage of each piece carries the Piece.
template <class Fragment, int kOctets>
class QmmRing {
 public:
  __device__ QmmRing(const GemmPlan& plan, std::byte* shared)
      : plan_(plan),
        first_(SharedAddress(shared) + QmmRingAt(Fragment::kWidest, kOctets == kNarrowOctets)),
        end_(first_ + plan.stages * plan.stage_bytes),
        at_(first_) {}

  __device__ uint32_t weights() const { return at_; }
  __device__ uint32_t lines() const { return at_ + kLinesAt; }
  __device__ Mbarrier full() const { return {at_ + kNoteAt}; }
  __device__ Mbarrier empty() const { return {at_ + kNoteAt + 8}; }
  __device__ Piece& piece() const {
    return *static_cast<Piece*>(__cvta_shared_to_generic(at_ + kNoteAt + 16));
  }

  __device__ void AwaitFull() const { full().Wait(parity_); }
  __device__ void AwaitEmpty() const { empty().Wait(parity_ ^ 1); }
  __device__ void Advance(bool moves = true) {
    at_ += moves ? plan_.stage_bytes : 0;
    const bool wraps = at_ == end_;
    at_ = wraps ? first_ : at_;
    parity_ ^= wraps;
  }

 private:
  static constexpr int kLinesAt = StageLinesAt(Fragment::kWidest);
  static constexpr int kNoteAt = kLinesAt - kStageNoteBytes;

  const GemmPlan& plan_;
  const uint32_t first_, end_;
  uint32_t at_;
  int parity_ = 0;
};

// The segments that an item sums.
__device__ inline int2 SegmentsOf(const GemmPlan& plan, int item) {
  const int each = plan.segments / plan.splits, first = item % plan.splits * each;
  return {first, first + each};
}

// Those of a piece whose sums its split adds up.
__device__ inline int2 OctetsToFinish(const GemmPlan& plan, const Piece& piece) {
  const int octets = CeilDiv(piece.tokens, 8), each = CeilDiv(octets, plan.splits);
  const int first = piece.item % plan.splits * each;
  return {first, min(octets, first + each)};
}

// The tiles of some segments, in the order in which they are summed.
class TileWalk {
 public:
  __device__ TileWalk(const GemmLaunch& launch, int2 segments) : launch_(launch), left_(segments) {}

  __device__ bool done() const { return left_.x == left_.y; }
  __device__ int tile() const { return tile_; }
  __device__ void Advance() {
    tile_ += launch_.plan.segments;
    if (tile_ * kTileColumns >= launch_.x_pitch) tile_ = ++left_.x;
  }

 private:
  const GemmLaunch& launch_;
  int2 left_;
  int tile_ = left_.x;
};

// The loading warpgroup. One thread has the copy engine bring the weights, and a dense product's
// activations; the other warps have time for the norm's scales. For a grouped product, the warps
// take the stages in turn, and copy each token from its own row.
template <class Fragment, int kOctets>
class QmmLoader {
  using Ring = QmmRing<Fragment, kOctets>;
  using Item = GroupedItem<kOctets>;

 public:
  __device__ QmmLoader(const QmmLaunch& launch, QmmShared& common, std::byte* shared)
      : launch_(launch), plan_(launch.plan), common_(common), ring_(launch.plan, shared) {}

  __device__ void LoadDense() {
    if (warp() == 1) FetchAhead(launch_.gemm.lookahead);
    if (warp() > 0) return ComputeScales();
    if (thread() == 0) PrefetchTensorMap(launch_.maps.x);
    const int bytes = WeightBytes() + plan_.token_lines * 128;
    Piece piece = DensePiece(min(blockIdx.x, plan_.blocks() - 1));
    int started = blockIdx.x < plan_.blocks() ? StartWeights(piece, 0, bytes) : 0;
    AwaitX();
    if (thread() != 0) return;
    for (int item = blockIdx.x; item < plan_.blocks(); item += gridDim.x) {
      if (item != blockIdx.x) piece = DensePiece(item);
      for (TileWalk walk(launch_, SegmentsOf(plan_, item)); !walk.done(); walk.Advance()) {
        if (--started < 0) {
          ring_.AwaitEmpty();
          LoadWeights(ring_, piece, 0, walk.tile(), bytes);
        }
        TmaLoad(ring_.lines(), launch_.maps.x, int2{walk.tile() * kTileColumns, piece.first_token},
                ring_.full());
        ring_.Advance();
      }
    }
    End();
  }

  // Runs differ in length, so a block takes its next item from a counter. Finding an item takes
  // about as long as the ring lasts, so the last warp does it while the others start on the one
  // before.
  __device__ void LoadGrouped() {
    Item* const both = reinterpret_cast<Item*>(&common_ + 1);
    int items = 0, turns_left = warp();
    for (int round = 0;; ++round) {
      Item &next = both[round % 2], &current = both[1 - round % 2];
      if (warp() == 3) items = FindItem(round == 0 ? blockIdx.x : TakeItem(items), next);
      if (round == 0) {
        PdlWait();
      } else if (current.matrix >= 0) {
        LoadRun(current, round == 1 ? plan_.stages : 0, turns_left);
      }
      SyncThreadsAt<kLoaderBarrier>(kWarpgroupThreads);
      if (next.tokens == 0) break;
    }
    if (turns_left == 0) {
      End();
      ring_.full().ArriveAfterCopies();
    }
    AwaitAllCopies();
  }

 private:
  static constexpr int kLoaderBarrier = 4;

  __device__ static int thread() { return threadIdx.x % kWarpgroupThreads; }
  __device__ static int warp() { return WarpIndex() % 4; }
  __device__ int WeightBytes() const {
    return kQmmUnits * Fragment::FormatOf(launch_.gemm.matrix).unit_bytes();
  }

  // Tokens vary fastest, within a band that stays in L2.
  __device__ Piece DensePiece(int item) const {
    const int index = item / plan_.splits, band_pieces = plan_.row_blocks * plan_.band;
    const int first = index / band_pieces * plan_.band, within = index % band_pieces;
    const int width = min(plan_.band, plan_.token_blocks - first);
    const int token = (first + within % width) * plan_.token_lines;
    return {within / width * kQmmUnits, token, min(plan_.token_lines, launch_.gemm.tokens - token),
            item};
  }

  __device__ void LoadWeights(const Ring& ring, const Piece& piece, int matrix, int tile,
                              int bytes) const {
    ring.piece() = piece;
    ring.full().ArriveExpecting(bytes);
    TmaLoad(ring.weights(), launch_.maps.weights, int4{0, 2 * tile, piece.first_unit, matrix},
            ring.full(), launch_.weights_reuse);
  }

  // Every warp of a dense product calls it once.
  __device__ void AwaitX() const {
    if (!RunsBesideAdapters<kOctets>(launch_)) return PdlWait();
    AwaitSignal(launch_.gemm.x_readable_signal);
    SyncThreadsAt<kLoaderBarrier>(kWarpgroupThreads);
    PdlLaunchDependents();
  }

  // Starts the first stages' weights while the kernel before may still run. One warp calls it.
  // Returns how many those are.
  __device__ int StartWeights(const Piece& piece, int matrix, int bytes) const {
    Ring ring = ring_;
    int count = 0;
    for (TileWalk walk(launch_, SegmentsOf(plan_, piece.item));
         !walk.done() && count < plan_.stages; walk.Advance(), ring.Advance(), ++count) {
      if (LaneIndex() == 0) LoadWeights(ring, piece, matrix, walk.tile(), bytes);
    }
    return count;
  }

  // Of the tokens that this block will finish.
  __device__ void ComputeScales() const {
    if (!launch_.scales_come_late) return AwaitX();
    int2 tokens = {0, launch_.gemm.tokens};
    if (plan_.blocks() <= gridDim.x) {
      const Piece piece = DensePiece(min(blockIdx.x, plan_.blocks() - 1));
      const int2 octets = OctetsToFinish(plan_, piece);
      tokens = {piece.first_token + 8 * octets.x,
                piece.first_token + min(8 * octets.y, piece.tokens)};
    }
    AwaitX();
    ComputeNormScales<1, 2>(
        launch_.gemm, tokens.y - tokens.x, [&](int i) { return tokens.x + i; }, thread() - 32,
        kWarpgroupThreads - 32, common_.launch_scales + tokens.x);
    Mbarrier{SharedAddress(&common_.scales_are_ready)}.Arrive();
  }

  // Every item is followed by one turn of the counter, so the last leaves it at zero.
  __device__ int TakeItem(int items) const {
    return gridDim.x + Uniform(LaneIndex() == 0 ? atomicInc(launch_.arrivals, items - 1) : 0);
  }

  // One warp calls it. It starts the weights of the block's first item, and returns the number of
  // all items.
  __device__ int FindItem(int item, Item& found) const {
    const ExpertRoutes& routes = launch_.gemm.routes;
    const ExpertRun run = FindRun(routes, item / plan_.row_blocks, plan_.token_lines);
    const int matrix = routes.indices != nullptr ? routes.indices[run.expert] : run.expert;
    const Piece piece{item % plan_.row_blocks * kQmmUnits, run.first, run.tokens};
    if (LaneIndex() == 0) {
      found.first_unit = piece.first_unit;
      found.first_token = piece.first_token;
      found.tokens = piece.tokens;
      found.matrix = matrix;
    }
    if (item == blockIdx.x && run.tokens > 0 && matrix >= 0)
      StartWeights(piece, matrix, WeightBytes());
    int rows[kOctets / 4];
#pragma unroll
    for (int n = 0; n < kOctets / 4; ++n) {
      const int i = Opaque(LaneIndex()) + 32 * n, row = run.first + i;
      rows[n] = routes.x_by_token && i < run.tokens ? __ldcg(routes.sources + row) : row;
    }
#pragma unroll
    for (int n = 0; n < kOctets / 4; ++n)
      found.x_rows[LaneIndex() % 4][LaneIndex() / 4 + 8 * n] = rows[n];
    return run.all_runs * plan_.row_blocks;
  }

  // Eight lanes copy a line, and every fourth after it. The weights of the first `started` stages
  // are on their way already.
  __device__ void LoadRun(const Item& item, int started, int& turns_left) {
    const Piece piece{item.first_unit, item.first_token, item.tokens};
    const int line = Opaque(LaneIndex()) / 8, chunk = Opaque(LaneIndex()) % 8;
    const int lines = piece.tokens - line, pitch_bytes = launch_.x_pitch * sizeof(Bf16);
    const uint32_t offset = line * 128 + (chunk ^ line) * 16;
    for (TileWalk walk(launch_, {0, plan_.segments}); !walk.done();
         walk.Advance(), ring_.Advance(), --started) {
      if (turns_left-- > 0) continue;
      turns_left = 3;
      ring_.AwaitEmpty();
      if (LaneIndex() == 0 && started <= 0)
        LoadWeights(ring_, piece, item.matrix, walk.tile(), WeightBytes());
      const auto* x = reinterpret_cast<const std::byte*>(launch_.gemm.x + 8 * chunk) +
                      walk.tile() * kTileColumns * sizeof(Bf16);
#pragma unroll 1
      for (int j = 0; 4 * j < lines; j += 4) {
        const auto four = reinterpret_cast<const Values<int, 4>&>(item.x_rows[line][j]);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (4 * (j + i) < lines) {
            CopyAsync(ring_.lines() + (offset ^ i % 2 * 64) + (j + i) * 4 * 128,
                      x + int64_t{four[i]} * pitch_bytes);
          }
        }
      }
      ring_.full().ArriveAfterCopies();
    }
  }

  __device__ void End() const {
    ring_.AwaitEmpty();
    if (LaneIndex() != 0) return;
    ring_.piece() = {};
    ring_.full().Arrive();
  }

  const QmmLaunch& launch_;
  const GemmPlan& plan_;
  QmmShared& common_;
  Ring ring_;
};

}  // namespace nibble::cuda
