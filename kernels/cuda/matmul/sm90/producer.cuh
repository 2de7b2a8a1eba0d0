// The producer warpgroup of the wgmma kernel, which chooses the block's work tiles and fills the
// ring.
#pragma once

#include "kernels/cuda/matmul/expert_runs.cuh"
#include "kernels/cuda/matmul/lookahead.cuh"
#include "kernels/cuda/matmul/norm_scales.cuh"
#include "kernels/cuda/matmul/sm90/ring.cuh"

namespace nibble::cuda {

// Goes through the column tiles of a range of segments in the order in which they are summed. With
// 3 segments that is 0, 3, 6 ... 1, 4, 7 ... 2, 5, 8 ...
class TileWalk {
 public:
  __device__ TileWalk(const WgmmaLaunch& launch, int2 segments)
      : launch_(launch), left_(segments) {}

  __device__ bool done() const { return left_.x == left_.y; }
  __device__ int tile() const { return tile_; }
  __device__ void Advance() {
    tile_ += launch_.plan.segments;
    if (tile_ * kTileColumns >= launch_.x_pitch) tile_ = ++left_.x;
  }

 private:
  const WgmmaLaunch& launch_;
  int2 left_;  // The segments [x, y) are still to be walked, and x is the current one.
  int tile_ = left_.x;
};

template <class Tiles, int kTokenTiles>
class Producer {
  using Ring = StageRing<Tiles, kTokenTiles>;
  using Item = GroupedItem<kTokenTiles>;

 public:
  __device__ Producer(const WgmmaLaunch& launch, WgmmaShared<kTokenTiles>& common,
                      std::byte* shared)
      : launch_(launch), plan_(launch.plan), common_(common), ring_(launch, shared) {}

  // Block b takes items b, b + gridDim.x and so on. One thread issues all the TMA loads, and the
  // other three warps have time for the norm scales.
  __device__ void LoadUnrouted() {
    if (warp() == 1) FetchAhead(launch_.gemm.lookahead);
    if (warp() > 0) return ComputeScales();
    if (thread() == 0) PrefetchTensorMap(launch_.x_map);
    const int x_bytes = plan_.token_lines * 128;
    WorkTile work = UnroutedWork(min(blockIdx.x, plan_.items() - 1));
    int started = blockIdx.x < plan_.items() ? StartWeights(work, 0, x_bytes) : 0;
    AwaitX();
    if (thread() != 0) return;
    for (int item = blockIdx.x; item < plan_.items(); item += gridDim.x) {
      if (item != blockIdx.x) work = UnroutedWork(item);
      for (TileWalk walk(launch_, SegmentRange(plan_, item)); !walk.done(); walk.Advance()) {
        // The weights of the first `started` stages were requested before the PDL wait.
        if (--started < 0) {
          ring_.AwaitEmpty();
          LoadWeights(ring_, work, 0, walk.tile(), x_bytes);
        }
        LoadX(walk.tile() * kTileColumns, work.first_token);
        ring_.Advance();
      }
    }
    End();
    // A block must not end while the other's consumers may still arrive at its mbarriers.
    for (int stage = 1; cluster() > 1 && stage < plan_.stages; ++stage) {
      ring_.Advance();
      ring_.AwaitEmpty();
    }
  }

  // Runs differ in length, so a block takes its next item from an atomic counter. The TMA cannot
  // gather rows, so unless x is sorted the four warps take the stages in turn and copy each token
  // by cp.async. Finding an item takes about as long as the ring lasts, so the last warp looks for
  // the next one while the others start on the current one. `turns_left` counts the stages before
  // this warp's next turn. Round r finds the block's item r, and loads item r - 1.
  __device__ void LoadGrouped() {
    int items = 0, turns_left = warp();
    for (int round = 0;; ++round) {
      Item &next = common_.items[round % 2], &current = common_.items[1 - round % 2];
      if (warp() == 3) items = FindItem(round == 0 ? blockIdx.x : TakeItem(items), next);
      if (round == 0) {
        PdlWait();
      } else if (current.matrix >= 0) {
        const int started = round == 1 ? plan_.stages : 0;
        MapsRuns<kTokenTiles>(launch_) ? LoadSortedRun(current, started)
                                       : LoadRun(current, started, turns_left);
      }
      SyncThreadsAt<kProducerBarrier>(kWarpgroupThreads);
      if (next.work.tokens == 0) break;
    }
    if (turns_left == 0) {
      End();
      // Beside cp.async, the mbarrier counts these 32 arrivals too.
      if (!MapsRuns<kTokenTiles>(launch_)) ring_.full().Arrive();
    }
  }

 private:
  static constexpr int kProducerBarrier = 4;

  __device__ static int thread() { return threadIdx.x % kWarpgroupThreads; }
  __device__ static int warp() { return WarpIndex() % 4; }

  __device__ int cluster() const { return ClusterSize<kTokenTiles>(plan_); }

  // Requests the current stage's lines. Each block of a cluster requests half of them, for both.
  __device__ void LoadX(int column, int token) const {
    if (cluster() == 1)
      return TmaLoad(ring_.lines(), launch_.x_map, int2{column, token}, ring_.full());
    const int skipped = blockIdx.x % 2 * (plan_.token_lines / 2);
    TmaLoadForPair(ring_.lines() + skipped * 128, launch_.x_map, {column, token + skipped},
                   ring_.full());
  }

  // Returns an item's work tile. A token block is the tokens of one work tile, and a band is
  // plan.band consecutive token blocks. Within a band, token blocks vary fastest, so thread blocks
  // that run together read the same weights. All the rows of a band come before the next band, so
  // its x stays in L2. The two blocks of a cluster count as one, with twice the rows.
  __device__ WorkTile UnroutedWork(int item) const {
    const int paired = cluster() - 1;
    const int index = item / plan_.splits >> paired,
              band_tiles = (plan_.row_blocks >> paired) * plan_.band;
    const int first = index / band_tiles * plan_.band, within = index % band_tiles;
    const int width = min(plan_.band, plan_.token_blocks - first);
    const int token_block = first + within % width, token = plan_.FirstToken(token_block);
    return {((within / width << paired) + (item & paired)) * kWorkSupertiles, token,
            min(plan_.FirstToken(token_block + 1), launch_.gemm.tokens) - token, item};
  }

  // One thread calls this. It posts the work tile, tells the mbarrier to expect the stage's weights
  // and `x_bytes` more from the TMA, and requests the weights.
  __device__ void LoadWeights(const Ring& ring, const WorkTile& work, int matrix, int tile,
                              int x_bytes) const {
    const int index = Tiles::BandIndex(launch_.gemm.matrix, work.first_supertile);
    const Band& band = launch_.gemm.matrix.bands[index];
    const int supertile = work.first_supertile - (Tiles::kMixed ? band.first_supertile : 0);
    constexpr int kTiles = StageTiles(kHasFp8Inputs<Tiles>);
    ring.work() = work;
    ring.full().ArriveExpecting(x_bytes + kWorkSupertiles * (Tiles::kMixed
                                                                 ? band.supertile_bytes
                                                                 : 2 * kTiles * Tiles::kTileBytes));
    TmaLoad(ring.weights(), launch_.weights_maps[index],
            int4{0, 2 * kTiles * tile, supertile, matrix}, ring.full(),
            launch_.rereads_weights ? Reuse::kLikely : Reuse::kNone);
  }

  // Waits until x may be read. Every warp of an unrouted product calls it once.
  __device__ void AwaitX() const {
    if (!RunsBesideAdapters<kTokenTiles>(launch_)) return PdlWait();
    AwaitSignal(launch_.gemm.x_readable_signal);
    SyncThreadsAt<kProducerBarrier>(kWarpgroupThreads);
    PdlLaunchDependents();
  }

  // Requests the weights of the first stages, which may be done before the PDL wait, and returns
  // how many stages those are. One warp calls it.
  __device__ int StartWeights(const WorkTile& work, int matrix, int x_bytes) const {
    Ring ring = ring_;
    int count = 0;
    for (TileWalk walk(launch_, SegmentRange(plan_, work.item));
         !walk.done() && count < plan_.stages; walk.Advance(), ring.Advance(), ++count) {
      if (LaneIndex() == 0) LoadWeights(ring, work, matrix, walk.tile(), x_bytes);
    }
    return count;
  }

  // Works out the norm scales of the tokens that this block will finish, or of all tokens if it may
  // take several items.
  __device__ void ComputeScales() const {
    if (launch_.norm_scales != NormScales::kByProducer) return AwaitX();
    int2 tokens = {0, launch_.gemm.tokens};
    if (plan_.items() <= gridDim.x) {
      const WorkTile work = UnroutedWork(min(blockIdx.x, plan_.items() - 1));
      const int2 token_tiles = TokenTilesToFinish(plan_, work);
      tokens = {work.first_token + 8 * token_tiles.x,
                work.first_token + min(8 * token_tiles.y, work.tokens)};
    }
    AwaitX();
    ComputeNormScales<1, 2>(
        launch_.gemm, tokens.y - tokens.x, [&](int i) { return tokens.x + i; }, thread() - 32,
        kWarpgroupThreads - 32, common_.launch_scales + tokens.x);
    Mbarrier{SharedAddress(&common_.scales_are_ready)}.Arrive();
  }

  // Returns the block's next item. The first gridDim.x items go to the blocks by index, and the
  // counter hands out the rest. A block increments it once after each item, and it wraps at
  // `items`, so the launch leaves it at zero.
  __device__ int TakeItem(int items) const {
    return gridDim.x + Uniform(LaneIndex() == 0 ? atomicInc(launch_.arrivals, items - 1) : 0);
  }

  // Describes an item in `found`, and returns the number of all items. For the block's first item
  // it also requests the first weights. One warp calls it.
  __device__ int FindItem(int item, Item& found) const {
    const ExpertRoutes& routes = launch_.gemm.routes;
    const ExpertRun run = FindRun(routes, item / plan_.row_blocks, plan_.token_lines);
    const int matrix = routes.indices != nullptr ? routes.indices[run.expert] : run.expert;
    const WorkTile work{item % plan_.row_blocks * kWorkSupertiles, run.first, run.tokens, matrix};
    if (LaneIndex() == 0) {
      found.work = work;
      found.matrix = matrix;
    }
    if (item == blockIdx.x && run.tokens > 0 && matrix >= 0)
      StartWeights(work, matrix, MapsRuns<kTokenTiles>(launch_) ? BoxBytes(work) : 0);
    int rows[kTokenTiles / 4];
#pragma unroll
    for (int n = 0; n < kTokenTiles / 4; ++n) {
      const int i = Opaque(LaneIndex()) + 32 * n, row = run.first + i;
      rows[n] = routes.x_by_token && i < run.tokens ? __ldcg(routes.sources + row) : row;
    }
#pragma unroll
    for (int n = 0; n < kTokenTiles / 4; ++n)
      found.x_rows[LaneIndex() % 4][LaneIndex() / 4 + 8 * n] = rows[n];
    return run.all_runs * plan_.row_blocks;
  }

  // Returns the bytes of x that the TMA brings to each stage of a sorted run.
  __device__ static int BoxBytes(const WorkTile& work) {
    return RoundUp(work.tokens, kRunBoxLines) * 128;
  }

  // Fills the stages of one item from a sorted x, in the first warp alone. The last box may reach
  // into the next run, whose sums are never stored.
  __device__ void LoadSortedRun(const Item& item, int started) {
    if (warp() != 0) return;
    const WorkTile work = item.work;
    for (TileWalk walk(launch_, {0, plan_.segments}); !walk.done();
         walk.Advance(), ring_.Advance(), --started) {
      if (LaneIndex() != 0) continue;
      ring_.AwaitEmpty();
      if (started <= 0) LoadWeights(ring_, work, work.item, walk.tile(), BoxBytes(work));
#pragma unroll 1
      for (int line = 0; line < work.tokens; line += kRunBoxLines) {
        TmaLoad(ring_.lines() + line * 128, launch_.x_map,
                int2{walk.tile() * kTileColumns, work.first_token + line}, ring_.full());
      }
    }
    __syncwarp();
  }

  // Fills the stages of one item. Eight lanes copy a line, and every fourth line after it, with the
  // swizzle that the TMA would apply. The weights of the first `started` stages have been requested
  // already.
  __device__ void LoadRun(const Item& item, int started, int& turns_left) {
    const WorkTile work = item.work;
    const int line = Opaque(LaneIndex()) / 8, chunk = Opaque(LaneIndex()) % 8;
    const int lines = work.tokens - line, pitch_bytes = launch_.x_pitch * sizeof(Bf16);
    // The swizzle puts chunk c of line l at chunk c ^ (l % 8). Four lines later l % 8 differs in
    // bit 2, so every other copy below flips 64 bytes of this offset.
    const uint32_t offset = line * 128 + (chunk ^ line) * 16;
    for (TileWalk walk(launch_, {0, plan_.segments}); !walk.done();
         walk.Advance(), ring_.Advance(), --started) {
      if (turns_left-- > 0) continue;
      turns_left = 3;
      ring_.AwaitEmpty();
      if (LaneIndex() == 0 && started <= 0)
        LoadWeights(ring_, work, item.matrix, walk.tile(), /*x_bytes=*/0);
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
      // cp.async writes through the generic proxy, and wgmma reads through the async one. The fence
      // between them is here, where this warp has three turns to spare, and not in the consumers'
      // loop.
      AwaitAllCopies();
      FenceProxyAsync();
      ring_.full().Arrive();
    }
  }

  // Posts a work tile without tokens, which ends the consumers.
  __device__ void End() const {
    ring_.AwaitEmpty();
    if (LaneIndex() != 0) return;
    ring_.work() = {};
    ring_.full().Arrive();
  }

  const WgmmaLaunch& launch_;
  const WgmmaPlan& plan_;
  WgmmaShared<kTokenTiles>& common_;
  Ring ring_;
};

}  // namespace nibble::cuda
