// Attention for rows of several tokens. A block takes 64 queries of one head through the row's
// keys, in blocks that are aligned to absolute positions.
#include "kernels/cuda/attention/flash.cuh"
#include "kernels/cuda/attention/heads.cuh"
#include "kernels/cuda/launch/launch.cuh"

namespace nibble::cuda {
namespace {

constexpr int kThreads = 128, kQueries = 64;
template <int kDim>
constexpr int kKeys = kDim <= 128 ? 64 : 16;
template <int kDim>
constexpr int kStageBytes = kKeyValueBytes<kDim, kKeys<kDim>>;

// The queries of block `index`, as a row of their own. It has no tokens if the rows need fewer
// blocks. A row's last queries come first, since they take the longest.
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

template <int kDim>
__global__ void __launch_bounds__(kThreads, 2) PrefillKernel(const __grid_constant__ Attention a) {
  constexpr int kStep = kKeys<kDim>;
  extern __shared__ __align__(128) std::byte shared[];
  PdlReleaseAndWait();
  const AttentionRow row = FindQueries(a, blockIdx.x / a.query_heads);
  if (row.tokens == 0) return;
  const int head = blockIdx.x % a.query_heads, kv_head = head / (a.query_heads / a.cache.kv_heads);
  const int slice = kSliceDim<kDim> == kDim ? 0 : blockIdx.y,
            first_element = slice * kSliceDim<kDim>;
  const int begin = FirstVisible(a, row.first_position), end = row.first_position + row.tokens;
  const auto stage = [&](int key) {
    return SharedAddress(shared) + key / kStep % 2 * kStageBytes<kDim>;
  };
  const auto page_of = [&](int key) {
    return key < end ? a.pages[row.first_page + key / kPageTokens] : 0;
  };
  const auto copy = [&](int key, int page) {
    CopyKeysAndValues<kDim, kStep, kThreads>(stage(key), a.cache, page, kv_head, slice, key, begin,
                                             end);
    CommitCopies();
  };
  const int first_key = begin / kStep * kStep;
  copy(first_key, page_of(first_key));

  const int warp_first = WarpIndex() * 16;
  const int queries[2] = {warp_first + LaneIndex() / 4, warp_first + LaneIndex() / 4 + 8};
  const auto offset = [&](int query) {
    return (static_cast<size_t>(row.first_token + query) * a.query_heads + head) * a.cache.head_dim;
  };
  const auto query_at = [&](int query) {
    return query < row.tokens ? a.q + offset(query) : nullptr;
  };
  Flash<kDim> flash;
  flash.LoadQueries(query_at(queries[0]), query_at(queries[1]), a.cache.head_dim);

  const int position = row.first_position + warp_first;  // Of the warp's first query.
  int next_page = page_of(first_key + kStep);
  for (int key = first_key; key < end; key += kStep) {
    AwaitCopiesBut<0>();
    __syncthreads();
    if (key + kStep < end) copy(key + kStep, next_page);
    next_page = page_of(key + 2 * kStep);
    if (warp_first >= row.tokens || key > position + 15) continue;
    const bool masked = key + kStep - 1 > position || key < FirstVisible(a, position + 15);
    const int upper = row.first_position + queries[0], lower = upper + 8;
    flash.template Attend<kStep>(stage(key), a.scale, masked,
                                 {FirstVisible(a, upper) - key, FirstVisible(a, lower) - key},
                                 {upper + 1 - key, lower + 1 - key});
  }

#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float inverse = 1 / flash.Total(i);
    if (queries[i] >= row.tokens) continue;
    Bf16* y = a.y + offset(queries[i]) + first_element + LaneIndex() % 4 * 2;
#pragma unroll
    for (int d = 0; d < kSliceDim<kDim> / 8; ++d) {
      if (first_element + 8 * d >= a.cache.head_dim) continue;
      StorePair(y + 8 * d, flash.out[d][2 * i] * inverse, flash.out[d][2 * i + 1] * inverse);
    }
  }
}

// A warp takes kPreparedAtOnce heads of one token.
constexpr int kPreparedAtOnce = 10;
template <int kDim>
__global__ void PreparationKernel(const __grid_constant__ Attention a, int heads) {
  PdlLaunchDependents();
  const int runs = CeilDiv(heads, kPreparedAtOnce),
            warp = blockIdx.x * (kThreads / 32) + WarpIndex();
  if (warp / runs >= a.tokens) return PdlWait();
  const int first = warp % runs * kPreparedAtOnce;
  const HeadPreparer<kDim> preparer(a, warp / runs);
  PdlWait();
  typename HeadPreparer<kDim>::Head values[kPreparedAtOnce];
#pragma unroll
  for (int i = 0; i < kPreparedAtOnce; ++i)
    values[i] = preparer.Load(preparer.Source(min(first + i, heads - 1)));
#pragma unroll
  for (int i = 0; i < kPreparedAtOnce; ++i) values[i] = preparer.Prepare(first + i, values[i]);
#pragma unroll
  for (int i = 0; i < kPreparedAtOnce; ++i) {
    if (first + i < heads) preparer.Store(preparer.Target(first + i), values[i]);
  }
}

}  // namespace

cudaError_t LaunchPrefillAttention(const Queue& queue, const Attention& a) {
  const int most_blocks = (a.tokens - a.decode_rows) / kQueries + a.row_count - a.decode_rows;
  return WithPaddedDim(a.cache.head_dim, [&]<int kDim>(std::integral_constant<int, kDim>) {
    return Launch<PrefillKernel<kDim>>(
        queue,
        {dim3(most_blocks * a.query_heads, SliceCount<kDim>(a)), kThreads, 2 * kStageBytes<kDim>},
        a);
  });
}

cudaError_t LaunchHeadPreparation(const Queue& queue, const Attention& a) {
  const int heads = a.query_heads + 2 * a.cache.kv_heads;
  const Grid grid{dim3(CeilDiv(CeilDiv(heads, kPreparedAtOnce) * a.tokens, kThreads / 32)),
                  kThreads};
  return a.cache.head_dim <= 128
             ? Launch<PreparationKernel<128>>(queue, grid, a, heads)
             : Launch<PreparationKernel<kMaxPreparedDim>>(queue, grid, a, heads);
}

}  // namespace nibble::cuda
