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
//   keys 32-47  warp 2   warp 2   warp 2    warp 2
//   keys 48-63  warp 3   warp 3   warp 3    warp 3
//
// In a head wider than 128, a team of two or four warps takes the same 16 keys, each warp for 128
// elements. They add up their scores through shared memory, and each keeps its part of the output.
// The keys that the block takes at once are a step, which is then half or a quarter of a page. In
// FP8 a warp takes 32 keys in place of 16, since widening them leaves little time for all else.
//
//   shared memory:  | warp 0's ring | warp 1's | warp 2's | warp 3's | teams' scores | queries |
//
// The queries pass through shared memory only where this kernel prepares them.
// Within a warp, lane 4g + t works on heads g and g + 8 of the set (online_softmax.cuh).
//
// The kCrowded form takes a large batch over an FP8 cache, whose short items are mostly latency. It
// has shorter rings and fewer registers, so that three blocks share an SM.
//
// The kWide form takes a step that verifies drafts. Most of the MMA's rows are idle for one token,
// so it fills them with the heads of the row's other tokens, each with a causal mask of its own.
//
// Then the warps are merged, and after them the row's splits (decode_merge.cuh).
//
// With Attention::history_readable_early, this step's earlier kernels write only the queries and
// the new token's key and value. A block then finds its first item and fills its rings with older
// keys before the PDL wait, while the previous kernel still runs. Without that flag it waits first.
#include "kernels/cuda/arch/copy_target.cuh"
#include "kernels/cuda/attention/decode_merge.cuh"
#include "kernels/cuda/attention/decode_splits.cuh"
#include "kernels/cuda/attention/head_preparer.cuh"
#include "kernels/cuda/attention/online_softmax.cuh"
#include "kernels/cuda/launch/launch.cuh"

namespace nibble::cuda {
namespace {

enum class Form { kPlain, kCrowded, kWide };

// The most blocks on an SM.
template <Form kForm>
constexpr int kSmBlocks = kForm == Form::kCrowded ? 3 : 2;

// A stage holds one warp's keys and values of one step.
template <int kDim, class Element>
using StageOf = KvStage<Element, kDim, 32 / sizeof(Element), kPartDim<kDim>, kPartDim<kDim>>;
// The rings and the teams' scores need at most 96 KB, which every GPU allows. A ring has
// six stages for heads of 64, three for 128, and two for wider heads or in a crowd.
template <int kDim, Form kForm = Form::kPlain>
constexpr int kRingBytes = kParts<kDim> == 1 && kForm != Form::kCrowded ? 24 << 10 : 16 << 10;

// Each lane's scores of each of its two queries, four for 16 keys. Steps use the two buffers in
// turn, so that one barrier is enough.
template <class Element>
using TeamScores = float4[2][kDecodeWarps][2][2 / sizeof(Element)][32];
template <int kDim, class Element>
constexpr int kQueriesAt = kDecodeWarps* kRingBytes<kDim> +
                           (kParts<kDim> > 1 ? sizeof(TeamScores<Element>) : 0);
// The elements from one query to the next in shared memory. The padding avoids bank conflicts.
template <int kDim>
constexpr int kQueryPitch = kDim + 8;

// One block's work on one item. Here a `step` counts from the split's first, and a
// `page_id` is the page of the cache that the table gives for it.
template <int kDim, class Element, Form kForm>
class WorkItem {
  static constexpr bool kWide = kForm == Form::kWide, kCrowded = kForm == Form::kCrowded;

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
    const bool prepares = kForm == Form::kPlain && a_.preparation.qkv != nullptr;
    const int page_ids = FirstPageIds(),
              newest_page_id = a_.pages[row_.first_page + row_.first_new_position / kPageTokens];
    const int early_stages = CopyEarlyStages(page_ids, prepares);
    const float scale = ScoreScale<Element>(a_, set_.kv_head),
                value_scale = ValueScale<Element>(a_, set_.kv_head);
    // Either branch waits for the previous kernel, and gives the softmax its queries.
    Softmax softmax;
    if (prepares) {
      PrepareHeads();
      softmax.LoadSharedQueries(SharedQuery(0) + part() * kPart, kQueryPitch<kDim>);
    } else {
      LoadQueriesAndLateStages(softmax, early_stages, kWide ? page_ids : newest_page_id);
    }
    softmax.LiftQueries();

    // The keys that this lane's two queries see, and those that all of the set's do.
    const int2 upper = VisibleTo(LaneIndex() / 4), lower = VisibleTo(LaneIndex() / 4 + 8);
    const int begin = VisibleTo(kMaxSetHeads).x, end = VisibleTo(0).y;
    // A set of up to 8 heads leaves MMA rows 8 to 15 empty.
    const int query_rows = kCrowded || set_.heads <= 8 ? 1 : 2;
    for (int step = 0, stage = 0; step < steps_; ++step) {
      const int next_id = PageId(step + kStages);
      const int key = FirstKey(step);
      AwaitCopiesBut<kStages - 1>();
      __syncwarp();
      typename Softmax::Scores scores = {};
      softmax.Score(StageAddress(stage), scores);
      if constexpr (kParts<kDim> != 1) AddTeamScores(step, query_rows, scores);
      const bool masked = key < begin || key + kWarpKeys > end;
      softmax.Attend(StageAddress(stage), scores, scale, masked, {upper.x - key, lower.x - key},
                     {upper.y - key, lower.y - key}, query_rows);
      __syncwarp();
      CopyStep(step + kStages, next_id, stage);
      if (++stage == kStages) stage = 0;
    }
    // Each warp's ring is now free, and serves as its scratch memory.
    DecodeMerger<kDim, kWide>(launch_, split_, set_, value_scale, one_round)
        .Run(softmax, [&](int warp) { return Ring(warp); });
  }

 private:
  using Stage = StageOf<kDim, Element>;
  using Softmax = OnlineSoftmax<Stage, /*kFolded=*/kCrowded>;
  static constexpr int kPart = kPartDim<kDim>, kWarpKeys = Stage::kKeys,
                       kStepKeys = kDecodeWarps / kParts<kDim> * kWarpKeys;
  static constexpr int kStages = kRingBytes<kDim, kForm> / Stage::kBytes;

  __device__ static int part() { return threadIdx.x / 32 % kParts<kDim>; }

  // Replaces the scores of this warp's part by those of the whole heads.
  __device__ __forceinline__ void AddTeamScores(int step, int query_rows,
                                                typename Softmax::Scores& scores) const {
    auto& buffer = reinterpret_cast<TeamScores<Element>&>(*Ring(kDecodeWarps))[step & 1];
    const int warp = threadIdx.x / 32, lane = LaneIndex();
    const auto for_each_four = [&](auto body) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (i == query_rows) break;
#pragma unroll
        for (int n = 0; n < kWarpKeys / 16; ++n)
          body(i, n, &scores[2 * n][2 * i], &scores[2 * n + 1][2 * i]);
      }
    };
    for_each_four([&](int i, int n, const float* low, const float* high) {
      buffer[warp][i][n][lane] = {low[0], low[1], high[0], high[1]};
    });
    __syncthreads();
    for_each_four([&](int i, int n, float* low, float* high) {
      float4 sum = buffer[warp - part()][i][n][lane];
#pragma unroll
      for (int other = 1; other < kParts<kDim>; ++other)
        sum = AddWeighted(sum, 1, buffer[warp - part() + other][i][n][lane]);
      low[0] = sum.x;
      low[1] = sum.y;
      high[0] = sum.z;
      high[1] = sum.w;
    });
  }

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

  // The first of this warp's keys in a step.
  __device__ unsigned FirstKey(int step) const {
    return first_key_ + step * kStepKeys + warp_first_key_;
  }
  __device__ int PageId(int step) const {
    return step < steps_
               ? a_.pages[row_.first_page + static_cast<int>(FirstKey(step) / kPageTokens)]
               : 0;
  }
  // Lane s gets the id of the page that stage s starts with, so that one load fetches them all.
  __device__ int FirstPageIds() const { return PageId(min(LaneIndex(), kStages - 1)); }

  __device__ float* Ring(int warp) const {
    return reinterpret_cast<float*>(shared_ + warp * kRingBytes<kDim, kForm>);
  }
  __device__ uint32_t StageAddress(int stage) const {
    return SharedAddress(Ring(threadIdx.x / 32)) + stage * Stage::kBytes;
  }
  __device__ Bf16* SharedQuery(int head) const {
    return reinterpret_cast<Bf16*>(shared_ + kQueriesAt<kDim, Element>) + head * kQueryPitch<kDim>;
  }

  // Starts copying this warp's share of a step. Without `with_new_token`, that token's key and
  // value become zeros. This commits a group even past the split's last step, so that the oldest
  // stage is always kStages groups back.
  __device__ void CopyStep(int step, int page_id, int stage, bool with_new_token = true) const {
    if (step < steps_) {
      Stage::template Fill<32, kDim <= 128 ? Reuse::kNone : Reuse::kLikely>(
          CopyTarget(StageAddress(stage)), a_.cache, page_id, set_.kv_head, part(), FirstKey(step),
          FirstVisible(a_, row_.first_position), row_.last_position + with_new_token);
    }
    CommitCopies();
  }

  __device__ void ClearSharedQueries() const {
#pragma unroll
    for (int first = 0; first < kMaxSetHeads; first += 8 * kDecodeThreads / kDim) {
      const int head = first + 8 * threadIdx.x / kDim, element = 8 * threadIdx.x % kDim;
      *reinterpret_cast<uint4*>(SharedQuery(head) + element) = {};
    }
  }

  // Fills the stages that do not depend on the previous kernel, and returns how many those are. If
  // this kernel `prepares` the new token itself, that is the whole ring, with a gap of zeros for
  // the token. Otherwise a warp copies a stage if all of its keys precede the new token. Both
  // cases share one loop, because a second copy of it makes the kernel a tenth longer.
  __device__ int CopyEarlyStages(int page_ids, bool prepares) const {
    int stage = 0;
#pragma unroll 1
    for (; stage < kStages && (prepares || FirstKey(stage) + kWarpKeys <= row_.first_new_position);
         ++stage) {
      CopyStep(stage, __shfl_sync(kAllLanes, page_ids, stage), stage, /*with_new_token=*/!prepares);
    }
    return stage;
  }

  // Goes on with an item whose queries and new token an earlier kernel writes. It fills the ring
  // from `stage` on. `late_pages` is the newest page's id, or with kWide the FirstPageIds.
  __device__ void LoadQueriesAndLateStages(Softmax& softmax, int stage, int late_pages) const {
    const auto query = [&](int head) {
      return head < set_.heads ? a_.q + set_.At(launch_, head).Offset(a_) + part() * kPart
                               : nullptr;
    };
    const Bf16 *upper = Opaque(query(LaneIndex() / 4)),
               *lower = kCrowded ? nullptr : Opaque(query(LaneIndex() / 4 + 8));

    PdlWait();
    softmax.LoadQueries(upper, lower, a_.cache.head_dim - part() * kPart);
    // For one token, the first stage that remains is the newest step, and the others lie past the
    // split.
#pragma unroll 1
    for (; stage < kStages; ++stage) {
      CopyStep(stage, kWide ? __shfl_sync(kAllLanes, late_pages, stage) : late_pages, stage);
    }
  }

  // Every split prepares the set's queries, into shared memory. The row's last split also prepares
  // the new key and value, and appends them to the cache. If their step is already in the rings, it
  // fills the gap there too. Otherwise the main loop reads them back from the cache.
  //
  // Job i is query i of the set, and the two jobs after the queries are the key and the value. The
  // warps take the jobs in turn.
  __device__ void PrepareHeads() const {
    using Preparer = HeadPreparer<kDim, Element>;
    constexpr int kBatch = 3;  // A warp loads this many heads at once.
    const Preparer preparer(a_, split_.row);
    const int queries = set_.heads;
    const bool appends = end_key_ > row_.first_position;
    const int jobs = queries + (appends ? 2 : 0);
    const auto head_of = [&](int i) {
      return i < queries ? set_.first_query + i
                         : a_.query_heads + (i - queries) * a_.cache.kv_heads + set_.kv_head;
    };

    const unsigned before_new = row_.first_position - first_key_;
    const int new_stage = before_new / kStepKeys, new_key = before_new % kStepKeys;
    const bool fills_gap = new_stage < kStages;
    const int shared_jobs = fills_gap ? jobs : queries;  // These also write to shared memory.
    const uint32_t gap_stage =
        SharedAddress(Ring(new_key / kWarpKeys * kParts<kDim>)) + new_stage * Stage::kBytes;
    const auto shared_address_of = [&](int i, unsigned element) {
      const unsigned byte = element % kPart * sizeof(Element);
      const uint32_t in_gap =
          gap_stage + element / kPart * kRingBytes<kDim> + (i - queries) * Stage::kValuesAt +
          ChunkOffset<Stage::kKeyBytes>(new_key % kWarpKeys, byte / 16) + byte % 16;
      return i < queries ? SharedAddress(SharedQuery(i) + element) : in_gap;
    };

    ClearSharedQueries();
#pragma unroll 1
    for (int first = 0; first < jobs; first += kBatch * kDecodeWarps) {
      // Each instruction after the PDL wait adds several cycles to the step, so every address is
      // computed before it.
      struct {
        int head;
        const Bf16* source;
        void* in_cache;
        float narrowing;
        typename Preparer::SharedAddresses in_shared;
        typename Preparer::HeadValues values;
      } batch[kBatch];
#pragma unroll
      for (int n = 0; n < kBatch; ++n) {
        const int i = first + n * kDecodeWarps + threadIdx.x / 32, head = head_of(min(i, jobs - 1));
        batch[n] = {head, Opaque(preparer.Source(head)),
                    Opaque(i >= queries && i < jobs ? preparer.Target(head) : nullptr),
                    preparer.Narrowing(head), preparer.Addresses(i < shared_jobs, [&](int element) {
                      return shared_address_of(i, element);
                    })};
      }
      // The zeros that the copies write into the gap must land before it is filled.
      if (fills_gap) AwaitCopiesBut<0>();
      __syncthreads();
      PdlWait();
#pragma unroll
      for (auto& job : batch) job.values = preparer.Load(job.source);
      // With a chain of shuffles for each head, ptxas would load a head only after the last one's.
      float squares[4] = {};
#pragma unroll
      for (int n = 0; n < kBatch; ++n) squares[n] = preparer.Squares(batch[n].values);
      const float inverse_rms = preparer.InverseRmsOf(LaneSumsOfFour(squares));
#pragma unroll
      for (int n = 0; n < kBatch; ++n) {
        auto& job = batch[n];
        const float scale =
            preparer.NormScale(job.head, __shfl_sync(kAllLanes, inverse_rms, 8 * n));
        job.values = preparer.Prepare(job.head, job.values, scale, job.narrowing);
      }
#pragma unroll
      for (const auto& job : batch) {
        preparer.StoreToShared(job.in_shared, job.values, job.narrowing);
        preparer.StoreToGlobal(job.in_cache, job.values, job.narrowing);
      }
    }
    __syncthreads();
  }

  const DecodeLaunch& launch_;
  const Attention& a_;
  const Split split_;
  const WorkRow row_;
  const HeadSet<kWide> set_;
  std::byte* const shared_;
  const int warp_first_key_ =
      WarpIndex() / kParts<kDim> * kWarpKeys;  // Its offset within each step.
  const int first_key_ = split_.first_page * kPageTokens,
            end_key_ = min(split_.end_page * kPageTokens, row_.last_position + 1);
  // A warp stops after its last key, unless it must meet the others in each step.
  const int steps_ =
      (end_key_ - first_key_ - (kParts<kDim> > 1 ? 0 : warp_first_key_) + kStepKeys - 1) /
      kStepKeys;
};

template <int kDim, class Element, Form kForm>
__global__ void __launch_bounds__(kDecodeThreads, kSmBlocks<kForm>)
    DecodeAttentionKernel(const __grid_constant__ DecodeLaunch launch) {
  extern __shared__ __align__(128) std::byte shared[];
  PdlLaunchDependents();
  if (!launch.attention.history_readable_early) PdlWait();
  const int sets = launch.sets;
  SplitList<kForm == Form::kWide> splits(launch);
  const int items = splits.size() * sets;
  for (int item = blockIdx.x; item < items; item += gridDim.x) {
    WorkItem<kDim, Element, kForm>(launch, splits.At(item / sets), item % sets, shared)
        .Run(/*one_round=*/items <= gridDim.x);
  }
  PdlWait();  // A block without an item must wait too.
}

template <int kDim, class Element, Form kForm>
cudaError_t LaunchOf(const Queue& queue, const Attention& a) {
  const GpuLimits& limits = queue.limits;
  const int gqa_group = a.query_heads / a.cache.kv_heads;
  // Only a drafter looks both ways, and its bits do not matter.
  const int packed_tokens = limits.deterministic && !a.two_way ? 1 : a.width;
  const int rows = a.decode_rows * a.width / packed_tokens;
  const int sets_per_kv_head = CeilDiv(packed_tokens * gqa_group, kMaxSetHeads);
  const int sets = sets_per_kv_head * a.cache.kv_heads;

  const int shared_bytes = kForm == Form::kCrowded ? kDecodeWarps * kRingBytes<kDim, kForm>
                           : limits.takes_halves() ? limits.half_shared_bytes()
                                                   : kQueriesAt<kDim, Element>;
  // With more items than SMs, each SM gets several blocks, which hide each other's gaps between
  // items.
  const int likely_items = rows * sets * (limits.deterministic ? kShortSplits : 1);
  const int blocks_per_sm =
      limits.takes_halves() && likely_items > limits.sm_count ? kSmBlocks<kForm> : 1;
  const Grid grid{dim3(blocks_per_sm * limits.sm_count), kDecodeThreads, shared_bytes};

  // Splits of a common length post at most two results for each block, which always fit in the
  // mailboxes. Deterministic splits grow with the rows, so those may take several launches.
  const int most_row_bytes = kMaxFixedSplits * packed_tokens * a.query_heads *
                             DecodeMerger<kDim, kForm == Form::kWide>::kHeadMailboxes *
                             sizeof(float4);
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
    if (const cudaError_t error =
            Launch<DecodeAttentionKernel<kDim, Element, kForm>>(queue, grid, launch)) {
      return error;
    }
  }
  return cudaSuccess;
}

}  // namespace

cudaError_t LaunchDecodeAttention(const Queue& queue, const Attention& a) {
  return WithHeadsOf(a.cache, [&]<int kDim, class Element>() {
    if (a.width > 1) return LaunchOf<kDim, Element, Form::kWide>(queue, a);
    if constexpr (kDim == 128 && kIsFp8<Element>) {
      if (IsCrowded(a, queue.limits) && a.query_heads <= 8 * a.cache.kv_heads)
        return LaunchOf<kDim, Element, Form::kCrowded>(queue, a);
    }
    return LaunchOf<kDim, Element, Form::kPlain>(queue, a);
  });
}

}  // namespace nibble::cuda
