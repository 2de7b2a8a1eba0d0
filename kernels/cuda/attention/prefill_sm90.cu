// Attention for rows of several tokens, on Hopper's wgmma, for heads of up to 128. A block stays on
// its multiprocessor and goes through tiles of 128 queries that share a KV head. One warpgroup
// loads, and two take turns on the tensor cores, so that one's softmax hides behind the other's
// products.
#include "kernels/cuda/arch/sm90.cuh"
#include "kernels/cuda/attention/flash.cuh"
#include "kernels/cuda/attention/prefill_sm90_loader.cuh"
#include "kernels/cuda/launch/launch.cuh"

namespace nibble::cuda {
namespace {

constexpr int kThreads = 3 * kWarpgroupThreads;

// A warpgroup's 64 queries. Lane 4g + t has its warp's query g (index 0) and query g + 8 (index 1).
template <int kDim>
class TileWorker {
 public:
  __device__ TileWorker(const Attention& a, std::byte* shared) : a_(a), ring_(shared) {}

  __device__ __forceinline__ void Run() {
    if (group_ == 1) PassTurn();
    while (true) {
      ring_.AwaitFull();
      if (Uniform(ring_.tile().row.tokens) == 0) break;
      RunTile();
    }
    if (group_ == 0) AwaitTurn();
  }

 private:
  using Scores = float[kLines / 8][4];
  using Weights = uint32_t[kLines / 16][4];
  using Output = float[kDim / 8][4];

  __device__ void AwaitTurn() const {
    group_ == 0 ? SyncThreadsAt<1>(2 * kWarpgroupThreads) : SyncThreadsAt<2>(2 * kWarpgroupThreads);
  }
  __device__ void PassTurn() const {
    group_ == 0 ? ArriveAt<2>(2 * kWarpgroupThreads) : ArriveAt<1>(2 * kWarpgroupThreads);
  }
  // For a slot that only wgmma has read.
  __device__ static void Release(Mbarrier slot) {
    if (LaneIndex() == 0) slot.ArriveForWarp();
  }

  __device__ __forceinline__ void RunTile() {
    const QueryTile& tile = ring_.tile();
    const int lane = LaneIndex(), first_line = threadIdx.x / 32 * 16;
    const int end = Uniform(tile.end);
    int key = Uniform(tile.begin / kLines * kLines);
    int64_t offsets[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int line = first_line + lane / 4 + 8 * i;
      offsets[i] = QueryOffset(a_, tile, line);
      positions_[i] = tile.row.first_position + (tile.first_query + line) / GroupOf(a_);
      best_[i] = kNoScore;
      share_[i] = 0;
    }
    uint32_t q[kDim / 16][4];
#pragma unroll
    for (int d = 0; d < kDim / 16; ++d) {
      LoadMatrices(q[d], ring_.lines() + d / 4 * kPartBytes + (first_line + lane % 16) * 128 +
                             ((2 * d + lane / 16) ^ lane) % 8 * 16);
    }
    ring_.empty().Arrive();  // By every lane, or racecheck would not see that each has loaded.
    ring_.Advance();

    Output out = {};
    Weights weights;
    float decay[2];
    {
      Scores scores;
      ring_.AwaitFull();
      const Mbarrier keys = StartScores(q, scores);
      AwaitWgmmasBut<0>();
      Release(keys);
      Softmax(key, scores, decay);
      ToWeights(scores, weights);
    }
#pragma unroll 1
    for (key += kLines; key < end; key += kLines) {
      Scores scores;
      ring_.AwaitFull();
      AwaitTurn();
      const Mbarrier keys = StartScores(q, scores);
      const Mbarrier values = StartOutput(weights, out);
      PassTurn();
      AwaitWgmmasBut<1>();
      Release(keys);
      Softmax(key, scores, decay);
      AwaitWgmmasBut<0>();
      Pin<kDim / 8>(out);
      Release(values);
      ToWeights(scores, weights);
#pragma unroll
      for (int i = 0; i < kDim / 2; ++i) out[i / 4][i % 4] *= decay[i / 2 % 2];
    }
    const Mbarrier values = StartOutput(weights, out);
    AwaitWgmmasBut<0>();
    Pin<kDim / 8>(out);
    Release(values);
    Store(out, offsets);
  }

  // These two return the barrier that frees their slot.
  __device__ __forceinline__ Mbarrier StartScores(const uint32_t (&q)[kDim / 16][4],
                                                  Scores& scores) {
    FenceProxyAsync();  // The keys came by cp.async.
    BeginWgmmas();
#pragma unroll
    for (int d = 0; d < kDim / 16; ++d) {
      Wgmma<kLines / 8>(scores, q[d],
                        WgmmaDescriptor(ring_.lines() / 16 + d / 4 * kPartBytes / 16 + d % 4 * 2),
                        d > 0);
    }
    CommitWgmmas();
    const Mbarrier slot = ring_.empty();
    ring_.Advance();
    return slot;
  }
  __device__ __forceinline__ Mbarrier StartOutput(const Weights& weights, Output& out) {
    ring_.AwaitFull();
    FenceProxyAsync();  // The values came by cp.async.
    BeginWgmmas();
#pragma unroll
    for (int n = 0; n < kLines / 16; ++n) {
      Wgmma<kDim / 8, true>(out, weights[n],
                            WgmmaDescriptor(ring_.lines() / 16 + n * 128, kPartBytes), true);
    }
    CommitWgmmas();
    const Mbarrier slot = ring_.empty();
    ring_.Advance();
    return slot;
  }

  // Turns scores into weights, and says by how much the output so far must shrink.
  __device__ __forceinline__ void Softmax(int key, Scores& scores, float (&decay)[2]) {
    Pin<kLines / 8>(scores);
    if (__any_sync(kAllLanes,
                   key + kLines - 1 > positions_[0] || key < FirstVisible(a_, positions_[1]))) {
#pragma unroll
      for (int query = 0; query < 2; ++query) {
        const int begin = FirstVisible(a_, positions_[query]);
        const unsigned first = key + LaneIndex() % 4 * 2 - begin, last = positions_[query] - begin;
#pragma unroll
        for (int i = 0; i < kLines / 4; ++i) {
          if (first + i / 2 * 8 + i % 2 > last) scores[i / 2][2 * query + i % 2] = -INFINITY;
        }
      }
    }
    const float log2_scale = a_.scale * kLog2E;
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      float highs[2] = {-INFINITY, -INFINITY}, sums[2] = {};
#pragma unroll
      for (int i = 0; i < kLines / 4; ++i) {
        highs[i % 2] = fmaxf(highs[i % 2], scores[i / 2][2 * query + i % 2]);
      }
      const float highest = fmaxf(best_[query], LaneMax<4>(fmaxf(highs[0], highs[1])) * log2_scale);
      decay[query] = Exp2(best_[query] - highest);
      best_[query] = highest;
#pragma unroll
      for (int i = 0; i < kLines / 4; ++i) {
        float& score = scores[i / 2][2 * query + i % 2];
        sums[i % 2] += score = Exp2(fmaf(score, log2_scale, -highest));
      }
      share_[query] = fmaf(share_[query], decay[query], sums[0] + sums[1]);
    }
    Pin<kLines / 8>(scores);
  }

  __device__ __forceinline__ static void ToWeights(const Scores& scores, Weights& weights) {
#pragma unroll
    for (int i = 0; i < kLines / 4; ++i) {
      weights[i / 4][i % 4] = Pack(scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]);
    }
  }

  // Neighbouring lanes swap pairs, so that four of them write a whole sector.
  __device__ __forceinline__ void Store(const Output& out, const int64_t (&offsets)[2]) const {
    const bool odd = LaneIndex() % 2;
    const int element = odd * 8 + LaneIndex() % 4 / 2 * 4;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float inverse = __frcp_rn(LaneSum<4>(share_[i]));
#pragma unroll
      for (int d = 0; d < kDim / 8; d += 2) {
        const uint32_t first = Pack(out[d][2 * i] * inverse, out[d][2 * i + 1] * inverse);
        const uint32_t second = Pack(out[d + 1][2 * i] * inverse, out[d + 1][2 * i + 1] * inverse);
        const uint32_t other = __shfl_xor_sync(kAllLanes, odd ? first : second, 1);
        if (offsets[i] < 0 || 8 * d + element >= a_.cache.head_dim) continue;
        *reinterpret_cast<uint2*>(a_.y + offsets[i] + 8 * d + element) =
            odd ? uint2{other, second} : uint2{first, other};
      }
    }
  }

  const Attention& a_;
  SlotRing<kDim> ring_;
  const int group_ = WarpIndex() / 4;
  int positions_[2];
  float best_[2];   // In units of log 2.
  float share_[2];  // This lane's part of the total weight.
};

template <int kDim>
__global__ void __launch_bounds__(kThreads, 1)
    WgmmaAttentionKernel(const __grid_constant__ Attention a, unsigned* counter) {
#if NIBBLE_HAS_WGMMA
  extern __shared__ __align__(1024) std::byte slots[];
  PdlLaunchDependents();
  if (threadIdx.x == 0) {
    SlotRing<kDim> ring(slots);
    for (int slot = 0; slot < kSlots; ++slot, ring.Advance()) {
      ring.full().Init(kWarpgroupThreads + 1);
      ring.empty().Init(2 * kWarpgroupThreads);
    }
  }
  __syncthreads();
  if (!a.history_readable_early) PdlWait();
  if (WarpIndex() >= 2 * kWarpgroupThreads / 32) {
    GiveUpRegisters<56>();
    TileLoader<kDim>(a, slots).Run(counter);
  } else {
    TakeRegisters<224>();
    PdlWait();
    TileWorker<kDim>(a, slots).Run();
  }
#endif
}

template <int kDim>
cudaError_t LaunchOf(const Queue& queue, const Attention& a) {
  const int64_t queries = int64_t{a.tokens - a.decode_rows} * GroupOf(a);
  const int64_t most_items = (queries / kLines + a.row_count - a.decode_rows) * a.cache.kv_heads;
  const Grid grid{dim3(std::min<int64_t>(most_items, queue.limits.sm_count)), kThreads,
                  kSlots * kSlotBytes<kDim> + static_cast<int>(sizeof(SlotNotes))};
  return Launch<WgmmaAttentionKernel<kDim>>(queue, grid, a, queue.arrivals);
}

}  // namespace

cudaError_t LaunchWgmmaAttention(const Queue& queue, const Attention& a) {
  return a.cache.head_dim <= 64 ? LaunchOf<64>(queue, a) : LaunchOf<kMaxWgmmaDim>(queue, a);
}

}  // namespace nibble::cuda
