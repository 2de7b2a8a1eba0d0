// Decode attention, for rows of one token and its drafts. It is split-KV attention (flash-decoding)
// in one launch.
//
// A row's context is cut into splits of whole pages (decode_splits.cuh). A work item is one split
// for one HeadSet, which is the query heads that share a KV head (GQA). Those heads are the 16 rows
// of the MMA, so they share one read of the keys and values. The grid is fixed, and its blocks
// stride over the items, so that a CUDA graph can replay at any lengths.
//
// A block's four warps each take 16 of every page's 64 keys. Each warp copies them through a ring
// of stages of its own, and keeps an online softmax of its own, so the main loop has no block
// barrier:
//
//                 split 0 (a block)         split 1 (another block)
//               page 0   page 1   page 2    page 3   page 4
//   keys  0-15  warp 0   warp 0   warp 0    warp 0   warp 0
//   keys 16-31  warp 1   warp 1   warp 1    warp 1   warp 1  <- the new token
//   keys 32-47  warp 2   warp 2   warp 2    warp 2   (masked)
//   keys 48-63  warp 3   warp 3   warp 3    warp 3   (masked)
//
//   shared memory:  | warp 0's ring | warp 1's | warp 2's | warp 3's | queries |
//
// The queries are in shared memory for heads wider than 128, and where this kernel prepares them.
// Within a warp, lane 4g + t works on heads g and g + 8 of the set (online_softmax.cuh).
//
// The kWide form takes a step that verifies drafts. Most of the MMA's rows are idle for one token,
// so it fills them with the heads of the row's other tokens, each with a causal mask of its own.
//
// Then the warps are merged, and after them the row's splits (decode_merge.cuh).
//
// With Attention::history_readable_early, this step's earlier kernels write only the queries and
// the new token's key and value. A block then finds its first item and fills its rings with older
// keys before the PDL wait, while the previous kernel still runs. Without that flag it waits first.
#include "kernels/cuda/attention/decode_merge.cuh"
#include "kernels/cuda/attention/decode_splits.cuh"
#include "kernels/cuda/attention/head_preparer.cuh"
#include "kernels/cuda/attention/online_softmax.cuh"
#include "kernels/cuda/launch/launch.cuh"

namespace nibble::cuda {
namespace {

// A stage holds one warp's keys and values of one page.
constexpr int kWarpKeys = kPageTokens / kDecodeWarps;
template <int kDim>
constexpr int kStageBytes = kKeyValueBytes<kDim, kWarpKeys>;
// A ring has up to 24 KB, so that a block's rings need at most 96 KB, which every GPU allows. That
// is six stages for heads of 64, three for 128, and one for wider heads.
template <int kDim>
constexpr int kStages = (24 << 10) / kStageBytes<kDim>;
template <int kDim>
constexpr int kRingBytes = kStages<kDim>* kStageBytes<kDim>;

// Wide queries do not fit in registers beside the output.
template <int kDim>
constexpr bool kSharedQueries = kDim > 128;
// The elements from one query to the next in shared memory. The padding avoids bank conflicts.
template <int kDim>
constexpr int kQueryPitch = kDim + 8;

// One block's work on one item. Here a `page` is an index into the row's page table, and a
// `page_id` is the page of the cache that the table gives for it.
template <int kDim, bool kWide>
class WorkItem {
 public:
  __device__ WorkItem(const DecodeLaunch& launch, const Split& split, int set, std::byte* shared)
      : launch_(launch),
        a_(launch.attention),
        split_(split),
        row_(WorkRow::At<kWide>(launch, split.row)),
        set_(launch, row_, set),
        shared_(shared) {}

  // `one_round` says that no block has a second item.
  __device__ void Run(bool one_round) {
    if (kWide && set_.heads <= 0) return;
    const bool prepares = !kWide && kDim <= kMaxPreparedDim && a_.preparation.qkv != nullptr;
    const int page_ids = FirstPageIds(), newest_page_id = PageId(newest_page());
    const int early_stages = CopyEarlyStages(page_ids, prepares);
    // Either branch waits for the previous kernel, and gives the softmax its queries.
    Softmax softmax;
    const uint32_t shared_queries = SharedQueriesAddress();
    if (prepares) {
      PrepareHeads();
      softmax.UseQueriesAt(shared_queries);
    } else {
      LoadQueriesAndLateStages(softmax, shared_queries, early_stages,
                               kWide ? page_ids : newest_page_id);
    }

    // The keys that this lane's two queries see, and those that all of the set's do.
    const int2 upper = VisibleTo(LaneIndex() / 4), lower = VisibleTo(LaneIndex() / 4 + 8);
    const int begin = VisibleTo(kMaxSetHeads).x, end = VisibleTo(0).y;
    for (int page = split_.first_page, stage = 0; page < split_.end_page; ++page) {
      const int next_id = PageId(page + kStages<kDim>);
      const int key = page * kPageTokens + warp_first_key_;
      AwaitCopiesBut<kStages<kDim> - 1>();
      __syncwarp();
      const bool masked = key < begin || key + kWarpKeys > end;
      // The last argument is 1 to skip the softmax of MMA rows 8 to
      // 15, which a set of up to 8 heads leaves empty.
      softmax.template Attend<kWarpKeys>(
          StageAddress(stage), a_.scale, masked, {upper.x - key, lower.x - key},
          {upper.y - key, lower.y - key}, kDim <= 128 && set_.heads <= 8 ? 1 : 2);
      __syncwarp();
      CopyPage(page + kStages<kDim>, next_id, stage);
      if (++stage == kStages<kDim>) stage = 0;
    }
    // Each warp's ring is now free, and serves as its scratch memory.
    DecodeMerger<kDim, kWide>(launch_, split_, set_)
        .Run(
            softmax, [&](int warp) { return Ring(warp); }, one_round);
  }

 private:
  using Softmax = OnlineSoftmax<kDim, kSharedQueries<kDim>>;

  // The positions [x, y) that one of the set's queries sees. Those past its last count as that.
  __device__ int2 VisibleTo(int query) const {
    const int position = row_.first_position + set_.TokenOf(launch_, min(query, set_.heads - 1));
    int last = position;
    if (kWide && a_.two_way) {
      last = a_.window > 0 ? min(row_.last_position - position, a_.window - 1) + position
                           : row_.last_position;
    }
    return {FirstVisible(a_, position), last + 1};
  }

  // The page that holds the first new token.
  __device__ int newest_page() const { return row_.first_new_position / kPageTokens; }
  __device__ int PageId(int page) const {
    return page < split_.end_page ? a_.pages[row_.first_page + page] : 0;
  }
  // Lane s gets the id of the page that stage s starts with, so that one load fetches them all.
  __device__ int FirstPageIds() const {
    return PageId(split_.first_page + min(LaneIndex(), kStages<kDim> - 1));
  }

  __device__ float* Ring(int warp) const {
    return reinterpret_cast<float*>(shared_ + warp * kRingBytes<kDim>);
  }
  __device__ uint32_t StageAddress(int stage) const {
    return SharedAddress(Ring(threadIdx.x / 32)) + stage * kStageBytes<kDim>;
  }
  __device__ Bf16* SharedQuery(int head) const {
    return reinterpret_cast<Bf16*>(Ring(kDecodeWarps)) + head * kQueryPitch<kDim>;
  }
  // This lane's address for loading the shared queries with ldmatrix.
  __device__ uint32_t SharedQueriesAddress() const {
    return SharedAddress(SharedQuery(LaneIndex() % 16) + LaneIndex() / 16 * 8);
  }

  // Starts copying this warp's part of a page. Without `with_new_token`, that token's key and value
  // become zeros. This commits a group even past the split's last page, so that the oldest stage is
  // always kStages groups back.
  __device__ void CopyPage(int page, int page_id, int stage, bool with_new_token = true) const {
    if (page < split_.end_page) {
      constexpr Reuse kReuse = kDim <= 128 ? Reuse::kNone : Reuse::kLikely;
      CopyKeysAndValues<kDim, kWarpKeys, 32, kReuse>(
          StageAddress(stage), a_.cache, page_id, set_.kv_head, set_.slice,
          page * kPageTokens + threadIdx.x / 32 * kWarpKeys, FirstVisible(a_, row_.first_position),
          row_.last_position + with_new_token);
    }
    CommitCopies();
  }

  // Copies the set's first `heads` queries from q to shared memory, and fills the rest with zeros.
  __device__ void FillSharedQueries(int heads) const {
#pragma unroll
    for (int first = 0; first < kMaxSetHeads; first += 8 * kDecodeThreads / kDim) {
      const int head = first + 8 * threadIdx.x / kDim, element = 8 * threadIdx.x % kDim;
      *reinterpret_cast<uint4*>(SharedQuery(head) + element) =
          heads > 0 && head < heads && element < a_.cache.head_dim
              ? *reinterpret_cast<const uint4*>(a_.q + set_.Offset(launch_, head) + element)
              : uint4{};
    }
  }

  // Fills the stages that do not depend on the previous kernel, and returns how many those are. If
  // this kernel `prepares` the new token itself, that is the whole ring, with a gap of zeros for
  // the token. Otherwise a warp copies a stage if all of its 16 keys precede the new token. Both
  // cases share one loop, because a second copy of it makes the kernel a tenth longer.
  __device__ int CopyEarlyStages(int page_ids, bool prepares) const {
    const bool precedes_new_token =
        warp_first_key_ + kWarpKeys <= row_.first_new_position % kPageTokens;
    const int end_of_early_pages = newest_page() + precedes_new_token;
    int stage = 0;
#pragma unroll 1
    for (; stage < kStages<kDim> && (prepares || split_.first_page + stage < end_of_early_pages);
         ++stage) {
      CopyPage(split_.first_page + stage, __shfl_sync(kAllLanes, page_ids, stage), stage,
               /*with_new_token=*/!prepares);
    }
    return stage;
  }

  // Goes on with an item whose queries and new token an earlier kernel writes. It fills the ring
  // from `stage` on. `late_pages` is the newest page's id, or with kWide the FirstPageIds.
  __device__ void LoadQueriesAndLateStages(Softmax& softmax, uint32_t shared_queries, int stage,
                                           int late_pages) const {
    const auto query = [&](int head) {
      return head < set_.heads ? a_.q + set_.Offset(launch_, head) : nullptr;
    };
    const Bf16 *upper = Opaque(query(LaneIndex() / 4)), *lower = Opaque(query(LaneIndex() / 4 + 8));

    PdlWait();
    if constexpr (!kSharedQueries<kDim>) softmax.LoadQueries(upper, lower, a_.cache.head_dim);
      // For one token, the first stage that remains is the newest page, and the others lie past the
      // split.
#pragma unroll 1
    for (; stage < kStages<kDim>; ++stage) {
      CopyPage(split_.first_page + stage,
               kWide ? __shfl_sync(kAllLanes, late_pages, stage) : late_pages, stage);
    }
    if constexpr (kSharedQueries<kDim>) {
      FillSharedQueries(set_.heads);
      __syncthreads();
      softmax.UseQueriesAt(shared_queries);
    }
  }

  // Every split prepares the set's queries, into shared memory. The row's last split also prepares
  // the new key and value, and appends them to the cache. If their page is already in the rings, it
  // fills the gap there too. Otherwise the main loop reads them back from the cache.
  //
  // Job i is query i of the set, and the two jobs after the queries are the key and the value. The
  // warps take the jobs in turn.
  __device__ void PrepareHeads() const {
    using Preparer = HeadPreparer<kDim>;
    constexpr int kBatch = 3;  // A warp loads this many heads at once.
    const Preparer preparer(a_, split_.row);
    const int queries = set_.heads;
    const bool appends = split_.end_page > newest_page();
    const int jobs = queries + (appends ? 2 : 0);
    const auto head_of = [&](int i) {
      return i < queries ? set_.first_query + i
                         : a_.query_heads + (i - queries) * a_.cache.kv_heads + set_.kv_head;
    };

    const int new_stage = newest_page() - split_.first_page;
    const int new_key = row_.first_position % kPageTokens;
    const bool fills_gap = new_stage < kStages<kDim>;
    const int shared_jobs = fills_gap ? jobs : queries;  // These also write to shared memory.
    const uint32_t gap_stage =
        SharedAddress(Ring(new_key / kWarpKeys)) + new_stage * kStageBytes<kDim>;
    // Queries are not swizzled, which is what ChunkOffset gives for row 0.
    const auto shared_address_of = [&](int i, unsigned element) {
      const uint32_t query = SharedAddress(SharedQuery(i));
      const uint32_t keys_or_values = gap_stage + (i - queries) * kWarpKeys * kDim * 2;
      return (i < queries ? query : keys_or_values) +
             ChunkOffset<kDim>(i < queries ? 0 : new_key % kWarpKeys, element / 8) +
             element % 8 * 2;
    };

    FillSharedQueries(0);
#pragma unroll 1
    for (int first = 0; first < jobs; first += kBatch * kDecodeWarps) {
      // Each instruction after the PDL wait adds several cycles to the step, so every address is
      // computed before it.
      struct {
        int head;
        const Bf16* source;
        Bf16* in_cache;
        typename Preparer::SharedAddresses in_shared;
        typename Preparer::HeadValues values;
      } batch[kBatch];
#pragma unroll
      for (int n = 0; n < kBatch; ++n) {
        const int i = first + n * kDecodeWarps + threadIdx.x / 32, head = head_of(min(i, jobs - 1));
        batch[n] = {head, Opaque(preparer.Source(head)),
                    Opaque(i >= queries && i < jobs ? preparer.Target(head) : nullptr),
                    preparer.Addresses(i < shared_jobs,
                                       [&](int element) { return shared_address_of(i, element); })};
      }
      // The zeros that the copies write into the gap must land before it is filled.
      if (fills_gap) AwaitCopiesBut<0>();
      __syncthreads();
      PdlWait();
#pragma unroll
      for (auto& job : batch) job.values = preparer.Load(job.source);
#pragma unroll
      for (auto& job : batch) job.values = preparer.Prepare(job.head, job.values);
#pragma unroll
      for (const auto& job : batch) {
        preparer.StoreToShared(job.in_shared, job.values);
        preparer.StoreToGlobal(job.in_cache, job.values);
      }
    }
    __syncthreads();
  }

  const DecodeLaunch& launch_;
  const Attention& a_;
  const Split split_;
  const WorkRow row_;
  const HeadSet<kDim, kWide> set_;
  std::byte* const shared_;
  const int warp_first_key_ = WarpIndex() * kWarpKeys;  // Its offset within each page.
};

template <int kDim, bool kWide>
__global__ void __launch_bounds__(kDecodeThreads, 2)
    DecodeAttentionKernel(const __grid_constant__ DecodeLaunch launch) {
  extern __shared__ __align__(128) std::byte shared[];
  PdlLaunchDependents();
  if (!launch.attention.history_readable_early) PdlWait();
  const int sets = launch.sets;
  SplitList<kWide> splits(launch);
  for (int item = blockIdx.x; item < splits.size() * sets; item += gridDim.x) {
    WorkItem<kDim, kWide>(launch, splits.At(item / sets), item % sets, shared)
        .Run(/*one_round=*/splits.size() * sets <= gridDim.x);
  }
  PdlWait();  // A block without an item must wait too.
}

template <int kDim, bool kWide>
cudaError_t LaunchOf(const Queue& queue, const Attention& a) {
  const GpuLimits& limits = queue.limits;
  const int gqa_group = a.query_heads / a.cache.kv_heads;
  // Only a drafter looks both ways, and its bits do not matter.
  const int packed_tokens = limits.deterministic && !a.two_way ? 1 : a.width;
  const int rows = a.decode_rows * a.width / packed_tokens;
  const int sets_per_kv_head =
      CeilDiv(packed_tokens * gqa_group, kMaxSetHeads) * SliceCount<kDim>(a);
  const int sets = sets_per_kv_head * a.cache.kv_heads;

  constexpr int kQueryBytes = kSharedQueries<kDim> ? kMaxSetHeads * kQueryPitch<kDim> * 2 : 0;
  const int shared_bytes = limits.takes_halves() ? limits.half_shared_bytes()
                                                 : kDecodeWarps * kRingBytes<kDim> + kQueryBytes;
  // With more items than SMs, each SM gets two blocks, which hide each other's gaps between items.
  const int likely_items = rows * sets * (limits.deterministic ? kShortSplits : 1);
  const int blocks_per_sm = limits.takes_halves() && likely_items > limits.sm_count ? 2 : 1;
  const Grid grid{dim3(blocks_per_sm * limits.sm_count), kDecodeThreads, shared_bytes};

  // Splits of a common length post at most two results for each block, which always fit in the
  // mailboxes. Deterministic splits grow with the rows, so those may take several launches.
  const int most_row_bytes = kMaxFixedSplits * packed_tokens * a.query_heads * SliceCount<kDim>(a) *
                             DecodeMerger<kDim, kWide>::kHeadMailboxes * sizeof(float4);
  const int rows_at_once = limits.deterministic ? kMailboxBytes / most_row_bytes : rows;
  if (rows_at_once == 0) return cudaErrorInvalidValue;
  for (int row = 0; row < rows; row += rows_at_once) {
    const DecodeLaunch launch{.attention = a,
                              .first_row = row,
                              .end_row = std::min(row + rows_at_once, rows),
                              .packed_tokens = packed_tokens,
                              .deterministic = limits.deterministic,
                              .sm_count = limits.sm_count,
                              .sets_per_kv_head = sets_per_kv_head,
                              .gqa_group = gqa_group,
                              .sets = sets,
                              .wanted_splits = std::max<int>(1, grid.blocks.x / sets),
                              .mailboxes = queue.mailboxes};
    if (const cudaError_t error = Launch<DecodeAttentionKernel<kDim, kWide>>(queue, grid, launch)) {
      return error;
    }
  }
  return cudaSuccess;
}

}  // namespace

cudaError_t LaunchDecodeAttention(const Queue& queue, const Attention& a) {
  return WithPaddedDim(a.cache.head_dim, [&]<int kDim>(std::integral_constant<int, kDim>) {
    return a.width > 1 ? LaunchOf<kDim, true>(queue, a) : LaunchOf<kDim, false>(queue, a);
  });
}

}  // namespace nibble::cuda
