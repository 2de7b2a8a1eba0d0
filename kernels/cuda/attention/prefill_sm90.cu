// Prefill attention on Hopper's wgmma, for heads of up to 128, in the manner of FlashAttention-3.
//
// The grid is persistent, with at most one block on each SM, and a block goes through one QueryTile
// after another. Its third warpgroup is the producer, which fills a ring of stages in shared memory
// (prefill_sm90_ring.cuh). The other two are consumers. Each holds 64 of the tile's 128 queries in
// registers, and runs the online softmax of online_softmax.cuh over steps of 128 keys.
//
// The softmax is hidden behind the tensor cores in two ways. A consumer issues step n's scores
// together with step n - 1's output, and computes the softmax while the latter runs. And the two
// consumers take turns to issue ("ping-pong"), by named barriers 1 and 2:
//
//   consumer 0:  | Q K1, P0 V0 | softmax 1   | Q K2, P1 V1 | softmax 2   |
//   consumer 1:                | Q K1, P0 V0 | softmax 1   | Q K2, P1 V1 |
#include "kernels/cuda/arch/sm90.cuh"
#include "kernels/cuda/attention/prefill_sm90_ring.cuh"
#include "kernels/cuda/launch/launch.cuh"

namespace nibble::cuda {
namespace {

constexpr int kThreads = 3 * kWarpgroupThreads;

// One consumer warpgroup. Each warp has 16 queries, and its lane 4g + t works on queries g and g +
// 8, which have the indices 0 and 1 in every array of two.
template <int kDim>
class TileConsumer {
 public:
  __device__ TileConsumer(const Attention& a, std::byte* shared) : a_(a), ring_(shared) {}

  __device__ __forceinline__ void Run() {
    if (warpgroup_ == 1) PassTurn();
    while (true) {
      ring_.AwaitFull();
      if (Uniform(ring_.tile().row.tokens) == 0) break;
      RunTile();
    }
    if (warpgroup_ == 0) AwaitTurn();
  }

 private:
  using Scores = float[kLines / 8][4];
  using Weights = uint32_t[kLines / 16][4];
  using Output = float[kDim / 8][4];

  __device__ void AwaitTurn() const {
    warpgroup_ == 0 ? SyncThreadsAt<1>(2 * kWarpgroupThreads)
                    : SyncThreadsAt<2>(2 * kWarpgroupThreads);
  }
  __device__ void PassTurn() const {
    warpgroup_ == 0 ? ArriveAt<2>(2 * kWarpgroupThreads) : ArriveAt<1>(2 * kWarpgroupThreads);
  }
  // Hands a stage back to the producer, once the wgmmas that read it have finished.
  __device__ static void Release(Mbarrier stage) {
    if (LaneIndex() == 0) stage.ArriveForWarp();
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
      positions_[i] = tile.row.first_position + (tile.first_query + line) / GqaGroupSize(a_);
      max_score_[i] = kNoScore;
      lane_total_[i] = 0;
    }
    uint32_t q[kDim / 16][4];
#pragma unroll
    for (int d = 0; d < kDim / 16; ++d) {
      LoadMatrices(q[d], ring_.lines() + d / 4 * kPartBytes + (first_line + lane % 16) * 128 +
                             ((2 * d + lane / 16) ^ lane) % 8 * 16);
    }
    // Every lane arrives here, or racecheck could not tell that each has loaded its queries.
    ring_.empty().Arrive();
    ring_.Advance();

    Output out = {};
    Weights weights;
    float rescale[2];
    {
      Scores scores;
      ring_.AwaitFull();
      const Mbarrier keys = StartScores(q, scores);
      AwaitWgmmasBut<0>();
      Release(keys);
      Softmax(key, scores, rescale);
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
      Softmax(key, scores, rescale);
      AwaitWgmmasBut<0>();
      Pin<kDim / 8>(out);
      Release(values);
      ToWeights(scores, weights);
#pragma unroll
      for (int i = 0; i < kDim / 2; ++i) out[i / 4][i % 4] *= rescale[i / 2 % 2];
    }
    const Mbarrier values = StartOutput(weights, out);
    AwaitWgmmasBut<0>();
    Pin<kDim / 8>(out);
    Release(values);
    Store(out, offsets);
  }

  // These two issue the wgmmas for the ring's next stage, and return the barrier that releases it.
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
    const Mbarrier stage = ring_.empty();
    ring_.Advance();
    return stage;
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
    const Mbarrier stage = ring_.empty();
    ring_.Advance();
    return stage;
  }

  // Masks the scores of the step that starts at `key`, and replaces them by their weights.
  // `rescale` receives the factor by which the output so far must be multiplied.
  __device__ __forceinline__ void Softmax(int key, Scores& scores, float (&rescale)[2]) {
    Pin<kLines / 8>(scores);
    if (__any_sync(kAllLanes,
                   key + kLines - 1 > positions_[0] || key < FirstVisible(a_, positions_[1]))) {
#pragma unroll
      for (int query = 0; query < 2; ++query) {
        const int begin = FirstVisible(a_, positions_[query]);
        // One unsigned comparison finds the keys before the window and those after the query.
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
      const float new_max =
          fmaxf(max_score_[query], LaneMax<4>(fmaxf(highs[0], highs[1])) * log2_scale);
      rescale[query] = Exp2(max_score_[query] - new_max);
      max_score_[query] = new_max;
#pragma unroll
      for (int i = 0; i < kLines / 4; ++i) {
        float& score = scores[i / 2][2 * query + i % 2];
        sums[i % 2] += score = Exp2(fmaf(score, log2_scale, -new_max));
      }
      lane_total_[query] = fmaf(lane_total_[query], rescale[query], sums[0] + sums[1]);
    }
    Pin<kLines / 8>(scores);
  }

  __device__ __forceinline__ static void ToWeights(const Scores& scores, Weights& weights) {
#pragma unroll
    for (int i = 0; i < kLines / 4; ++i) {
      weights[i / 4][i % 4] = Pack(scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]);
    }
  }

  // Normalizes and writes the output. Neighbouring lanes swap pairs first, so that a row's four
  // lanes write a whole 32-byte sector.
  __device__ __forceinline__ void Store(const Output& out, const int64_t (&offsets)[2]) const {
    const bool odd = LaneIndex() % 2;
    const int element = odd * 8 + LaneIndex() % 4 / 2 * 4;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float inverse = __frcp_rn(LaneSum<4>(lane_total_[i]));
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
  StageRing<kDim> ring_;
  const int warpgroup_ = WarpIndex() / 4;
  int positions_[2];
  float max_score_[2];   // It includes the factor log2(e).
  float lane_total_[2];  // This lane's part of the total weight.
};

template <int kDim>
__global__ void __launch_bounds__(kThreads, 1)
    PrefillAttentionWgmmaKernel(const __grid_constant__ Attention a, unsigned* counter) {
#if NIBBLE_HAS_WGMMA
  extern __shared__ __align__(1024) std::byte shared[];
  PdlLaunchDependents();
  if (threadIdx.x == 0) {
    StageRing<kDim> ring(shared);
    for (int stage = 0; stage < kStages; ++stage, ring.Advance()) {
      // A stage is full when each producer thread's copies have landed, and thread 0 has arrived
      // once more to publish its QueryTile. It is empty when every consumer thread has released it.
      ring.full().Init(kWarpgroupThreads + 1);
      ring.empty().Init(2 * kWarpgroupThreads);
    }
  }
  __syncthreads();
  if (!a.history_readable_early) PdlWait();
  if (WarpIndex() >= 2 * kWarpgroupThreads / 32) {
    GiveUpRegisters<56>();
    TileProducer<kDim>(a, shared).Run(counter);
  } else {
    TakeRegisters<224>();
    PdlWait();
    TileConsumer<kDim>(a, shared).Run();
  }
#endif
}

template <int kDim>
cudaError_t LaunchOf(const Queue& queue, const Attention& a) {
  const int64_t queries = int64_t{a.tokens - a.decode_rows} * GqaGroupSize(a);
  // Only the device knows the rows' lengths. Each row leaves at most one tile partly empty.
  const int64_t most_items = (queries / kLines + a.row_count - a.decode_rows) * a.cache.kv_heads;
  const Grid grid{dim3(std::min<int64_t>(most_items, queue.limits.sm_count)), kThreads,
                  kStages * kStageBytes<kDim> + static_cast<int>(sizeof(RingControl))};
  return Launch<PrefillAttentionWgmmaKernel<kDim>>(queue, grid, a, queue.arrivals);
}

}  // namespace

cudaError_t LaunchPrefillAttentionSm90(const Queue& queue, const Attention& a) {
  return a.cache.head_dim <= 64 ? LaunchOf<64>(queue, a) : LaunchOf<kMaxWgmmaDim>(queue, a);
}

}  // namespace nibble::cuda
