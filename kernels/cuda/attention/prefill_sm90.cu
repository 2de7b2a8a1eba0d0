// Prefill attention on Hopper's wgmma, in the manner of FlashAttention-3.
//
// The grid is persistent, with at most one block on each SM, and a block goes through one QueryTile
// after another. Its third warpgroup is the producer, which fills a ring of stages in shared memory
// (prefill_sm90_producer.cuh). The other two are consumers. Each takes 64 of the tile's 128 queries
// through the online softmax of online_softmax.cuh, a step of keys at a time. TileShape has the
// sizes.
//
// The two consumers take turns to issue ("ping-pong"), by named barriers 1 and 2, so that one's
// softmax hides behind the other's products:
//
//   consumer 0:  | Q K1, P0 V0 | softmax 1   | Q K2, P1 V1 | softmax 2   |
//   consumer 1:                | Q K1, P0 V0 | softmax 1   | Q K2, P1 V1 |
//
// With heads of up to 128 the softmax also overlaps the consumer's own P V. Wider heads have no
// registers for that, so there P V comes first.
#include "kernels/cuda/arch/sm90.cuh"
#include "kernels/cuda/attention/prefill_sm90_producer.cuh"
#include "kernels/cuda/launch/launch.cuh"

namespace nibble::cuda {
namespace {

constexpr int kThreads = 3 * kWarpgroupThreads;

// One consumer warpgroup. Each warp has 16 queries, and its lane 4g + t works on queries g and g +
// 8, which have the indices 0 and 1 in every array of two. The elements of a head from kUsed on are
// padding, which takes no part in the products.
template <int kDim, class Element, int kUsed>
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
  using Shape = TileShape<kDim>;
  static constexpr int kKeys = Shape::kKeys;
  static constexpr int kSlice = std::min(Shape::kSlice, kUsed),
                       kHeld = std::min(Shape::kHeld, kUsed);
  static constexpr bool kLifts = kStaysTiny<kDim, Element>;
  static constexpr float kLift = kLifts ? 0x1p60f : 1;
  using Queries = uint32_t[kHeld / 16][4];
  using Scores = float[kKeys / 8][4];
  using Weights = uint32_t[kKeys / 16][4];
  using Output = float[kSlice / 8][4];
  struct KeyStages {
    Mbarrier empty[Shape::kSlices];
  };

  __device__ void AwaitTurn() const {
    warpgroup_ == 0 ? SyncThreadsAt<1>(2 * kWarpgroupThreads)
                    : SyncThreadsAt<2>(2 * kWarpgroupThreads);
  }
  __device__ void PassTurn() const {
    warpgroup_ == 0 ? ArriveAt<2>(2 * kWarpgroupThreads) : ArriveAt<1>(2 * kWarpgroupThreads);
  }
  __device__ void AwaitStage() const {
    ring_.AwaitFull();
    FenceProxyAsync();  // Its lines came by cp.async.
  }
  // Hands a stage back to the producer, once the wgmmas that read it have finished.
  __device__ static void Release(Mbarrier stage) {
    if (LaneIndex() == 0) stage.ArriveForWarp();
  }

  // Waits for a step's scores, after which kNewer groups of wgmmas were issued.
  template <int kNewer>
  __device__ __forceinline__ static void AwaitScores(const KeyStages& keys) {
    if constexpr (Shape::kSlices == 2) {
      AwaitWgmmasBut<kNewer + 1>();
      Release(keys.empty[0]);
    }
    AwaitWgmmasBut<kNewer>();
    Release(keys.empty[Shape::kSlices - 1]);
  }

  __device__ __forceinline__ void RunTile() {
    const QueryTile& tile = ring_.tile();
    const int lane = LaneIndex(), first_line = threadIdx.x / 32 * 16;
    const int end = Uniform(tile.end);
    int key = Uniform(tile.begin / kKeys * kKeys);
    log2_scale_ = ScoreScale<Element>(a_, tile.kv_head) * (kLog2E * kLift);
    __syncwarp();
    if (lane == 0) ring_.control().warp_tiles[threadIdx.x / 32] = tile;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int line = first_line + lane / 4 + 8 * i;
      positions_[i] = tile.row.first_position + (tile.first_query + line) / GqaGroupSize(a_);
      max_score_[i] = kNoScore;
      lane_total_[i] = 0;
    }
    // Wider heads have no register for this, and mask every step that lies ahead.
    unmasked_last_ = kDim <= 128 ? LastVisible(a_, tile.row, positions_[0]) : positions_[0];
    Queries q;
#pragma unroll
    for (int d = 0; d < kHeld / 16; ++d) {
      LoadMatrices(q[d], ring_.lines() + d / 4 * Shape::kQueryPartBytes +
                             (first_line + lane % 16) * kLineBytes +
                             ((2 * d + lane / 16) ^ lane) % 8 * 16);
    }
#pragma unroll
    for (int i = 0; kLifts && i < kHeld / 4; ++i)
      q[i / 4][i % 4] = ScaledPair(q[i / 4][i % 4], kLift);
    // Every lane arrives here, or racecheck could not tell that each has loaded its queries.
    ring_.empty().Arrive();
    ring_.Advance();

    Output out = {};
    Weights weights;
    float rescale[2];
    {
      Scores scores;
      AwaitStage();
      AwaitScores<0>(StartScores(q, scores));
      Softmax(key, scores, rescale);
      ToWeights(scores, weights);
    }
#pragma unroll 1
    for (key += kKeys; key < end; key += kKeys) {
      Scores scores;
      AwaitStage();
      AwaitTurn();
      if constexpr (Shape::kScoresLead) {
        const KeyStages keys = StartScores(q, scores);
        AwaitStage();
        const Mbarrier values = StartOutput(weights, out);
        PassTurn();
        AwaitScores<1>(keys);
        Softmax(key, scores, rescale);
        AwaitWgmmasBut<0>();
        Release(values);
      } else {
        const Mbarrier values = StartOutput(weights, out);
        AwaitStage();
        AwaitWgmmasBut<1>();  // The scores take the registers of the first half of the weights.
        const KeyStages keys = StartScores(q, scores);
        PassTurn();
        AwaitWgmmasBut<Shape::kSlices>();
        Release(values);
        AwaitScores<0>(keys);
        Softmax(key, scores, rescale);
      }
      Pin<kSlice / 8>(out);
      ToWeights(scores, weights);
      // Deep in a context, a step seldom raises any maximum.
      if (__any_sync(kAllLanes, rescale[0] != 1 || rescale[1] != 1)) {
#pragma unroll
        for (int i = 0; i < kSlice / 2; ++i) out[i / 4][i % 4] *= rescale[i / 2 % 2];
      }
    }
    if (Shape::kResident > 0) Release(ring_.resident_empty());
    AwaitStage();
    const Mbarrier values = StartOutput(weights, out);
    AwaitWgmmasBut<0>();
    Pin<kSlice / 8>(out);
    Release(values);
    Store(out);
  }

  // These two issue the wgmmas from the ring's current stage on, which must have been awaited, and
  // return the barriers that release them.
  __device__ __forceinline__ KeyStages StartScores(const Queries& q, Scores& scores) {
    KeyStages keys;
#pragma unroll
    for (int slice = 0; slice < Shape::kSlices; ++slice) {
      if (slice > 0) AwaitStage();
      BeginWgmmas();
#pragma unroll
      for (int i = 0; i < kSlice / 16; ++i) {
        const uint64_t b =
            WgmmaDescriptor(ring_.lines() / 16 + i / 4 * Shape::kKeyPartBytes / 16 + i % 4 * 2);
        const int d = slice * kSlice / 16 + i, resident = d - kHeld / 16;
        if (resident < 0) {
          Wgmma<kKeys / 8>(scores, q[d], b, d > 0);
        } else if constexpr (Shape::kResident > 0) {
          const uint32_t queries = ring_.resident() + warpgroup_ * kTileQueries / 2 * kLineBytes;
          WgmmaFromShared(
              scores,
              WgmmaDescriptor(queries / 16 + resident / 4 * Shape::kQueryPartBytes / 16 +
                              resident % 4 * 2),
              b);
        }
      }
      CommitWgmmas();
      keys.empty[slice] = ring_.empty();
      ring_.Advance();
    }
    return keys;
  }
  __device__ __forceinline__ Mbarrier StartOutput(const Weights& weights, Output& out) {
    BeginWgmmas();
#pragma unroll
    for (int n = 0; n < kKeys / 16; ++n) {
      Wgmma<kSlice / 8, true>(out, weights[n],
                              WgmmaDescriptor(ring_.lines() / 16 + n * 128, Shape::kKeyPartBytes),
                              true);
      if (!Shape::kScoresLead && n == kKeys / 32 - 1) CommitWgmmas();
    }
    CommitWgmmas();
    const Mbarrier stage = ring_.empty();
    ring_.Advance();
    return stage;
  }

  __device__ int LastOf(int query) const {
    if (a_.last_seen == nullptr) return positions_[query];
    const QueryTile& tile = ring_.control().warp_tiles[Opaque(threadIdx.x) / 32];
    return LastVisible(a_, tile.row, positions_[query]);
  }

  // Masks the scores of the step that starts at `key`, and replaces them by their weights.
  // `rescale` receives the factor by which the output so far must be multiplied.
  __device__ __forceinline__ void Softmax(int key, Scores& scores, float (&rescale)[2]) {
    Pin<kKeys / 8>(scores);
    if (__any_sync(kAllLanes,
                   key + kKeys - 1 > unmasked_last_ || key < FirstVisible(a_, positions_[1]))) {
#pragma unroll
      for (int query = 0; query < 2; ++query) {
        const int begin = FirstVisible(a_, positions_[query]);
        // One unsigned comparison finds the keys before the window and those after the query.
        const unsigned first = key + LaneIndex() % 4 * 2 - begin, last = LastOf(query) - begin;
#pragma unroll
        for (int i = 0; i < kKeys / 4; ++i) {
          if (first + i / 2 * 8 + i % 2 > last) scores[i / 2][2 * query + i % 2] = -INFINITY;
        }
      }
    }
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      float highs[2] = {-INFINITY, -INFINITY}, sums[2] = {};
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        highs[i % 2] = fmaxf(highs[i % 2], scores[i / 2][2 * query + i % 2]);
      }
      const float new_max =
          fmaxf(max_score_[query], LaneMax<4>(fmaxf(highs[0], highs[1])) * log2_scale_);
      rescale[query] = Exp2(max_score_[query] - new_max);
      max_score_[query] = new_max;
      const float offset = kLifts ? 60 - new_max : -new_max;  // That lifts the total too.
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        float& score = scores[i / 2][2 * query + i % 2];
        sums[i % 2] += score = Exp2(fmaf(score, log2_scale_, offset));
      }
      lane_total_[query] = fmaf(lane_total_[query], rescale[query], sums[0] + sums[1]);
    }
    Pin<kKeys / 8>(scores);
  }

  __device__ __forceinline__ static void ToWeights(const Scores& scores, Weights& weights) {
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      weights[i / 4][i % 4] = Pack(scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]);
    }
  }

  // Normalizes, gates and writes the output. Neighbouring lanes swap pairs first, so that a row's
  // four lanes write a whole 32-byte sector.
  __device__ __forceinline__ void Store(const Output& out) const {
    const int thread = Opaque(threadIdx.x), group = GqaGroupSize(a_);
    const QueryTile& tile = ring_.control().warp_tiles[thread / 32];
    const bool odd = thread % 2;
    const int element =
        (Shape::kSlices > 1 ? tile.slice * kSlice : 0) + odd * 8 + thread % 4 / 2 * 4;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const unsigned index = tile.first_query + thread / 32 * 16 + thread % 32 / 4 + 8 * i;
      const int token = index / group,
                width = token < tile.row.tokens ? a_.cache.head_dim - element : 0;
      const Query query{tile.row.first_token + token,
                        tile.kv_head * group + static_cast<int>(index % group)};
      const float total = LaneSum<4>(lane_total_[i]) + Exp2(query.Sink(a_) - max_score_[i]) * kLift;
      const float inverse =
          __frcp_rn(total) * (kLift * kLift) * ValueScale<Element>(a_, tile.kv_head);
      uint2 y[kSlice / 16];
#pragma unroll
      for (int d = 0; d < kSlice / 8; d += 2) {
        const uint32_t first = Pack(out[d][2 * i] * inverse, out[d][2 * i + 1] * inverse);
        const uint32_t second = Pack(out[d + 1][2 * i] * inverse, out[d + 1][2 * i + 1] * inverse);
        const uint32_t other = __shfl_xor_sync(kAllLanes, odd ? first : second, 1);
        y[d / 2] = odd ? uint2{other, second} : uint2{first, other};
      }
      if (a_.gates != nullptr) {
        const auto* from = reinterpret_cast<const uint2*>(query.Gates(a_) + element);
        uint2 gates[kSlice / 16];
#pragma unroll
        for (int d = 0; d < kSlice / 16; ++d) gates[d] = 16 * d < width ? from[4 * d] : uint2{};
#pragma unroll
        for (int d = 0; d < kSlice / 16; ++d)
          y[d] = {Gated(y[d].x, gates[d].x), Gated(y[d].y, gates[d].y)};
      }
      auto* to = reinterpret_cast<uint2*>(a_.y + query.Offset(a_) + element);
#pragma unroll
      for (int d = 0; d < kSlice / 16; ++d) {
        if (16 * d < width) to[4 * d] = y[d];
      }
    }
  }

  const Attention& a_;
  StageRing<kDim> ring_;
  const int warpgroup_ = WarpIndex() / 4;
  float log2_scale_;
  int positions_[2];
  int unmasked_last_;    // Both queries see as far as this position.
  float max_score_[2];   // It includes the factor log2(e).
  float lane_total_[2];  // This lane's part of the total weight.
};

template <int kDim, class Element, int kUsed>
__global__ void __launch_bounds__(kThreads, 1)
    PrefillAttentionWgmmaKernel(const __grid_constant__ Attention a, unsigned* counter) {
#if NIBBLE_HAS_WGMMA
  extern __shared__ __align__(1024) std::byte shared[];
  PdlLaunchDependents();
  if (threadIdx.x == 0) {
    StageRing<kDim> ring(shared);
    for (int stage = 0; stage < TileShape<kDim>::kStages; ++stage, ring.Advance()) {
      // A stage is full when each producer thread's copies have landed, and thread 0 has arrived
      // once more to publish its QueryTile. It is empty when every consumer thread has released it.
      ring.full().Init(kWarpgroupThreads + 1);
      ring.empty().Init(2 * kWarpgroupThreads);
    }
    ring.resident_empty().Init(2 * kWarpgroupThreads);
  }
  __syncthreads();
  if (!a.history_readable_early) PdlWait();
  if (WarpIndex() >= 2 * kWarpgroupThreads / 32) {
    GiveUpRegisters<kDim <= 128 ? 56 : 40>();
    TileProducer<kDim, Element>(a, shared).Run(counter);
  } else {
    TakeRegisters<kDim <= 128 ? 224 : 232>();
    PdlWait();
    TileConsumer<kDim, Element, kUsed>(a, shared).Run();
  }
#endif
}

template <int kDim, class Element, int kUsed = kDim>
cudaError_t LaunchOf(const Queue& queue, const Attention& a) {
  const int64_t queries = int64_t{a.tokens - a.decode_rows} * GqaGroupSize(a);
  // Only the device knows the rows' lengths. Each row leaves at most one tile partly empty.
  const int64_t most_items = (queries / kTileQueries + a.row_count - a.decode_rows) *
                             a.cache.kv_heads * TileShape<kDim>::kSlices;
  const Grid grid{dim3(std::min<int64_t>(most_items, queue.limits.sm_count)), kThreads,
                  TileShape<kDim>::kControlAt + static_cast<int>(sizeof(RingControl))};
  return Launch<PrefillAttentionWgmmaKernel<kDim, Element, kUsed>>(queue, grid, a, queue.arrivals);
}

}  // namespace

cudaError_t LaunchPrefillAttentionSm90(const Queue& queue, const Attention& a) {
  // The large vision towers have heads of 72.
  if (a.cache.head_dim > 64 && a.cache.head_dim <= 80 && a.cache.format == KvFormat::kBf16) {
    return LaunchOf<128, Bf16, 80>(queue, a);
  }
  return WithHeadsOf(a.cache,
                     [&]<int kDim, class Element>() { return LaunchOf<kDim, Element>(queue, a); });
}

}  // namespace nibble::cuda
