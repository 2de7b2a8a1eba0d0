// Prefill attention on mma.sync, in the manner of FlashAttention-2. It serves GPUs without wgmma.
//
// A block takes 64 consecutive tokens of one row for one query head, and each of its four warps
// takes 16 of them through an OnlineSoftmax. The warps share two stages of keys and values: one is
// copied while the other is used. Stages are aligned to absolute positions, so a token's bits do
// not depend on how its prompt was cut into chunks.
#include "kernels/cuda/attention/online_softmax.cuh"
#include "kernels/cuda/launch/launch.cuh"

namespace nibble::cuda {
namespace {

constexpr int kThreads = 128, kQueries = 64;
// A warp's registers hold at most 256 elements of a head's output. A wider head's output is cut
// into slices of 128 elements. Each slice goes to another block, which computes all the scores
// again.
template <int kDim, class Element>
using StageOf = KvStage<Element, kDim, kDim <= 128 ? 64 : 16, kDim, kDim <= 256 ? kDim : 128>;

// Returns the `index`th run of up to kQueries tokens of the prefill rows, as a row of its own. The
// result has no tokens if there are fewer runs. A row's last run comes first, since it sees the
// most keys. Each lane examines one row at a time.
__device__ AttentionRow FindQueries(const Attention& a, int index) {
  for (int first = a.decode_rows; first < a.row_count; first += 32) {
    const int row = first + LaneIndex();
    const int blocks = row < a.row_count ? CeilDiv(a.rows[row].tokens, kQueries) : 0;
    const int end = LanePrefixSum(blocks);
    if (const unsigned reached = __ballot_sync(kAllLanes, index < end)) {
      const int lane = __ffs(reached) - 1;
      const AttentionRow found = a.rows[first + lane];
      const int skipped = (__shfl_sync(kAllLanes, end, lane) - 1 - index) * kQueries;
      return {found.first_token + skipped, min(kQueries, found.tokens - skipped),
              found.first_position + skipped, found.first_page};
    }
    index -= __shfl_sync(kAllLanes, end, 31);
  }
  return {};
}

template <int kDim, class Element>
__global__ void __launch_bounds__(kThreads, 2)
    PrefillAttentionMmaKernel(const __grid_constant__ Attention a) {
  using Stage = StageOf<kDim, Element>;
  constexpr int kStep = Stage::kKeys, kSlice = Stage::kValueDim;
  extern __shared__ __align__(128) std::byte shared[];
  PdlReleaseAndWait();
  const AttentionRow row = FindQueries(a, blockIdx.x / a.query_heads);
  if (row.tokens == 0) return;
  const int head = blockIdx.x % a.query_heads, kv_head = head / (a.query_heads / a.cache.kv_heads);
  const int slice = kSlice == kDim ? 0 : blockIdx.y;
  const int begin = FirstVisible(a, row.first_position);
  const int end = LastVisible(a, row, row.first_position + kQueries - 1) + 1;
  const auto stage = [&](int key) {
    return SharedAddress(shared) + key / kStep % 2 * Stage::kBytes;
  };
  const auto page_of = [&](int key) {
    return key < end ? a.pages[row.first_page + key / kPageTokens] : 0;
  };
  const auto copy = [&](int key, int page) {
    Stage::template Fill<kThreads>(stage(key), a.cache, page, kv_head, slice, key, begin, end);
    CommitCopies();
  };
  const int first_key = begin / kStep * kStep;
  copy(first_key, page_of(first_key));

  const int warp_first = WarpIndex() * 16;
  const int queries[2] = {warp_first + LaneIndex() / 4, warp_first + LaneIndex() / 4 + 8};
  const auto query_at = [&](int query) {
    return query < row.tokens ? a.q + Query{row.first_token + query, head}.Offset(a) : nullptr;
  };
  OnlineSoftmax<Stage> softmax;
  softmax.LoadQueries(query_at(queries[0]), query_at(queries[1]), a.cache.head_dim);
  softmax.LiftQueries();
  const float scale = ScoreScale<Element>(a, kv_head);

  const int position = row.first_position + warp_first;  // That of the warp's first query.
  const int upper = row.first_position + queries[0], lower = upper + 8;
  const int lasts[2] = {LastVisible(a, row, upper), LastVisible(a, row, lower)};
  int next_page = page_of(first_key + kStep);
  for (int key = first_key; key < end; key += kStep) {
    AwaitCopiesBut<0>();
    __syncthreads();
    if (key + kStep < end) copy(key + kStep, next_page);
    next_page = page_of(key + 2 * kStep);
    // The warp skips a stage that lies after all its queries, and masks one that any of them sees
    // only in part.
    if (warp_first >= row.tokens || __all_sync(kAllLanes, key > lasts[1])) continue;
    const bool masked =
        __any_sync(kAllLanes, key + kStep - 1 > lasts[0]) || key < FirstVisible(a, position + 15);
    float scores[kStep / 8][4] = {};
    softmax.Score(stage(key), scores);
    softmax.Attend(stage(key), scores, scale, masked,
                   {FirstVisible(a, upper) - key, FirstVisible(a, lower) - key},
                   {lasts[0] + 1 - key, lasts[1] + 1 - key});
  }

#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const Query query{row.first_token + queries[i], head};
    const float total = softmax.Total(i) + Exp2(query.Sink(a) - softmax.max_score[i]);
    const float inverse = ValueScale<Element>(a, kv_head) / total;
    if (queries[i] >= row.tokens) continue;
#pragma unroll
    for (int d = 0; d < kSlice / 8; ++d) {
      if (slice * kSlice + 8 * d >= a.cache.head_dim) continue;
      const int element = slice * kSlice + softmax.ElementOf(d);
      const float2 out = softmax.Output(i, d);
      uint32_t pair = Pack(out.x * inverse, out.y * inverse);
      if (a.gates != nullptr) pair = Gated(pair, LoadPair(query.Gates(a) + element));
      *reinterpret_cast<uint32_t*>(a.y + query.Offset(a) + element) = pair;
    }
  }
}

}  // namespace

cudaError_t LaunchPrefillAttentionSm80(const Queue& queue, const Attention& a) {
  // Only the device knows the rows' lengths. Each row leaves at most one block partly empty.
  const int most_blocks = (a.tokens - a.decode_rows) / kQueries + a.row_count - a.decode_rows;
  return WithHeadsOf(a.cache, [&]<int kDim, class Element>() {
    using Stage = StageOf<kDim, Element>;
    const dim3 blocks(most_blocks * a.query_heads, CeilDiv(a.cache.head_dim, Stage::kValueDim));
    return Launch<PrefillAttentionMmaKernel<kDim, Element>>(
        queue, {blocks, kThreads, 2 * Stage::kBytes}, a);
  });
}

}  // namespace nibble::cuda
