// Attention for rows of one token. The query heads that share a KV head are the rows of the MMA,
// so they share one read of it. Long contexts are split over blocks, which then merge
// their parts. The grid is fixed and the splits are worked out on the device, so that a
// graph can replay at any lengths.
#include "kernels/cuda/arch/mailbox.cuh"
#include "kernels/cuda/attention/decode_splits.cuh"
#include "kernels/cuda/attention/flash.cuh"
#include "kernels/cuda/attention/heads.cuh"
#include "kernels/cuda/launch/launch.cuh"

namespace nibble::cuda {
namespace {

// Each warp takes its own 16 keys of every page, through a ring of its own.
constexpr int kWarps = 4, kThreads = 32 * kWarps, kKeys = kPageTokens / kWarps, kHeadsAtOnce = 16;
template <int kDim>
constexpr int kStageBytes = kKeyValueBytes<kDim, kKeys>;
template <int kDim>
constexpr int kStages =
    (24 << 10) / kStageBytes<kDim>;  // 96 KB a block at most, which every GPU allows.
template <int kDim>
constexpr int kRingBytes = kStages<kDim>* kStageBytes<kDim>;

// Wide queries stay in shared memory.
template <int kDim>
constexpr bool kSharesQueries = kDim > 128;
template <int kDim>
constexpr int kQueryPitch = kDim + 8;  // The padding spreads the heads over the banks.

// Four elements of a head's output over some of the keys.
struct Partial {
  float4 out{};
  float best = kNoScore, total = 0;

  template <int kCount>
  __device__ static Partial Of(const Partial (&parts)[kCount]) {
    Partial all;
#pragma unroll
    for (const Partial& part : parts) all.best = fmaxf(all.best, part.best);
#pragma unroll
    for (const Partial& part : parts) {
      const float weight = Exp2(part.best - all.best);
      all.out = AddWeighted(all.out, weight, part.out);
      all.total = fmaf(part.total, weight, all.total);
    }
    return all;
  }
};

// One block's work on one split of one set of heads.
template <int kDim>
class SplitWork {
 public:
  static constexpr int kSlice = kSliceDim<kDim>;
  // A Partial takes two mailboxes.
  static constexpr int kQuads = kSlice / 4, kHeadMailboxes = 2 * kQuads;

  __device__ SplitWork(const DecodeLaunch& launch, const Split& split, int set, std::byte* shared)
      : launch_(launch),
        a_(launch.attention),
        split_(split),
        row_(a_.rows[split.row]),
        kv_head_(set / launch.head_sets),
        shared_(shared) {
    const int slices = SliceCount<kDim>(a_),
              skipped = (set - kv_head_ * launch.head_sets) / slices * kHeadsAtOnce;
    slice_ = set % slices;
    first_head_ = kv_head_ * launch.group + skipped;
    heads_ = min(kHeadsAtOnce, launch.group - skipped);
  }

  // With `one_round`, no block has a second split.
  __device__ void Run(bool one_round) {
    // Only the page of the new token depends on the kernel before, and not even that if this kernel
    // is to add the token itself.
    const bool prepares = kDim <= kMaxPreparedDim && a_.preparation.qkv != nullptr;
    const int newest_page = row_.first_position / kPageTokens;
    const int warp_first = WarpIndex() * kKeys;
    const int early_end = newest_page + (warp_first + kKeys <= row_.first_position % kPageTokens);
    const int early_ids = PageId(split_.first_page + min(LaneIndex(), kStages<kDim> - 1));
    const int late_page_id = PageId(newest_page);
    int started = 0;
#pragma unroll 1
    for (; started < kStages<kDim> && (prepares || split_.first_page + started < early_end);
         ++started) {
      Copy(split_.first_page + started, __shfl_sync(kAllLanes, early_ids, started), started,
           !prepares);
    }
    Flash<kDim, kSharesQueries<kDim>> flash;
    const uint32_t shared_q = SharedAddress(SharedQuery(LaneIndex() % 16) + LaneIndex() / 16 * 8);
    if (prepares) {
      Prepare(newest_page);
      flash.UseQueriesAt(shared_q);
    } else {
      const auto query = [&](int head) {
        return head < heads_ ? a_.q + HeadOffset(head) : nullptr;
      };
      const Bf16 *upper = Opaque(query(LaneIndex() / 4)),
                 *lower = Opaque(query(LaneIndex() / 4 + 8));
      PdlWait();
      if constexpr (!kSharesQueries<kDim>) flash.LoadQueries(upper, lower, a_.cache.head_dim);
#pragma unroll 1
      for (; started < kStages<kDim>; ++started) {
        Copy(split_.first_page + started, late_page_id, started);
      }
      if constexpr (kSharesQueries<kDim>) {
        FillSharedQueries(heads_);
        __syncthreads();
        flash.UseQueriesAt(shared_q);
      }
    }

    const int begin = FirstVisible(a_, row_.first_position), end = row_.first_position + 1;
    for (int page = split_.first_page, stage = 0; page < split_.end_page; ++page) {
      const int next_id = PageId(page + kStages<kDim>);
      const int key = page * kPageTokens + warp_first;
      AwaitCopiesBut<kStages<kDim> - 1>();
      __syncwarp();
      flash.template Attend<kKeys>(StageAddress(stage), a_.scale, key < begin || key + kKeys > end,
                                   {begin - key, begin - key}, {end - key, end - key},
                                   kDim <= 128 && heads_ <= 8 ? 1 : 2);
      __syncwarp();
      Copy(page + kStages<kDim>, next_id, stage);
      if (++stage == kStages<kDim>) stage = 0;
    }
    Finish(flash, one_round);
  }

 private:
  __device__ size_t HeadOffset(int head) const {
    return (static_cast<size_t>(split_.row) * a_.query_heads + first_head_ + head) *
           a_.cache.head_dim;
  }
  // After the rings.
  __device__ Bf16* SharedQuery(int head) const {
    return reinterpret_cast<Bf16*>(Ring(kWarps)) + head * kQueryPitch<kDim>;
  }
  __device__ float* Ring(int warp) const {
    return reinterpret_cast<float*>(shared_ + warp * kRingBytes<kDim>);
  }
  __device__ uint32_t StageAddress(int stage) const {
    return SharedAddress(Ring(threadIdx.x / 32)) + stage * kStageBytes<kDim>;
  }
  __device__ int PageId(int page) const {
    return page < split_.end_page ? a_.pages[row_.first_page + page] : 0;
  }

  // With so many heads of q, and otherwise zeros.
  __device__ void FillSharedQueries(int heads) const {
#pragma unroll
    for (int first = 0; first < kHeadsAtOnce; first += 8 * kThreads / kDim) {
      const int head = first + 8 * threadIdx.x / kDim, element = 8 * threadIdx.x % kDim;
      *reinterpret_cast<uint4*>(SharedQuery(head) + element) =
          heads > 0 && head < heads && element < a_.cache.head_dim
              ? *reinterpret_cast<const uint4*>(a_.q + HeadOffset(head) + element)
              : uint4{};
    }
  }

  // Commits a group even past the last page, so that the count of groups in flight stays the same.
  __device__ void Copy(int page, int id, int stage, bool with_newest = true) const {
    if (page < split_.end_page) {
      CopyKeysAndValues<kDim, kKeys, 32, kDim <= 128 ? Reuse::kNone : Reuse::kLikely>(
          StageAddress(stage), a_.cache, id, kv_head_, slice_,
          page * kPageTokens + threadIdx.x / 32 * kKeys, FirstVisible(a_, row_.first_position),
          row_.first_position + with_newest);
    }
    CommitCopies();
  }

  // Every split of a row prepares its queries. The one that reads the new key and value appends
  // them, and puts them into its ring if their page is there already. This waits for the kernel
  // before.
  __device__ void Prepare(int newest_page) const {
    using Preparer = HeadPreparer<kDim>;
    constexpr int kBatch = 3;  // Heads whose loads travel together.
    const Preparer preparer(a_, split_.row);
    const bool appends = split_.end_page > newest_page;
    const int count = heads_ + (appends ? 2 : 0), stage = newest_page - split_.first_page;
    const int key = row_.first_position % kPageTokens;
    const auto head_of = [&](int i) {
      return i < heads_ ? first_head_ + i
                        : a_.query_heads + (i - heads_) * a_.cache.kv_heads + kv_head_;
    };
    const uint32_t lines = SharedAddress(Ring(key / kKeys)) + stage * kStageBytes<kDim>;
    const int placed = stage < kStages<kDim> ? count : heads_;
    const auto address_of = [&](int i, unsigned element) {
      const uint32_t query = SharedAddress(SharedQuery(i)),
                     line = lines + (i - heads_) * kKeys * kDim * 2;
      return (i < heads_ ? query : line) +
             ChunkOffset<kDim>(i < heads_ ? 0 : key % kKeys, element / 8) + element % 8 * 2;
    };
    FillSharedQueries(0);
#pragma unroll 1
    for (int first = 0; first < count; first += kBatch * kWarps) {
      // Every address is ready before the wait, since one warp takes some cycles an instruction.
      struct {
        int head;
        const Bf16* source;
        Bf16* target;
        typename Preparer::SharedTarget addresses;
        typename Preparer::Head values;
      } jobs[kBatch];
#pragma unroll
      for (int n = 0; n < kBatch; ++n) {
        const int i = first + n * kWarps + threadIdx.x / 32, head = head_of(min(i, count - 1));
        jobs[n] = {
            head, Opaque(preparer.Source(head)),
            Opaque(i >= heads_ && i < count ? preparer.Target(head) : nullptr),
            preparer.Addresses(i < placed, [&](int element) { return address_of(i, element); })};
      }
      if (stage < kStages<kDim>) AwaitCopiesBut<0>();
      __syncthreads();
      PdlWait();
#pragma unroll
      for (auto& job : jobs) job.values = preparer.Load(job.source);
#pragma unroll
      for (auto& job : jobs) job.values = preparer.Prepare(job.head, job.values);
#pragma unroll
      for (const auto& job : jobs) {
        preparer.Store(job.addresses, job.values);
        preparer.Store(job.target, job.values);
      }
    }
    __syncthreads();
  }

  // A quad is four elements of a head, and they are counted over this block's heads.
  __device__ bool HasQuad(int quad) const {
    return quad < heads_ * kQuads && slice_ * kSlice + quad % kQuads * 4 < a_.cache.head_dim;
  }
  __device__ int SplitMailboxes() const {
    return SliceCount<kDim>(a_) * a_.query_heads * kHeadMailboxes;
  }
  __device__ float4* Mailbox(int split, int quad) const {
    return launch_.mailboxes +
           ((split_.first_part + split) * SplitMailboxes() +
            (slice_ * a_.query_heads + first_head_) * kHeadMailboxes + 2 * quad);
  }

  __device__ void Output(int quad, const Partial& all) const {
    const float inverse = 1 / all.total;
    Bf16* y = a_.y + HeadOffset(quad / kQuads) + slice_ * kSlice + quad % kQuads * 4;
    StorePair(y, all.out.x * inverse, all.out.y * inverse);
    StorePair(y + 2, all.out.z * inverse, all.out.w * inverse);
  }

  // Merges the warps through their rings, from first to last.
  __device__ void Finish(const Flash<kDim, kSharesQueries<kDim>>& flash, bool one_round) const {
    __shared__ float2 softmax[kWarps][kHeadsAtOnce];
    const int lane = LaneIndex(), warp = threadIdx.x / 32;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int head = lane / 4 + 8 * i;
      const float total = flash.Total(i);
      if (head >= heads_) continue;
      if (lane % 4 == 0) softmax[warp][head] = {flash.best[i], total};
      auto* to = reinterpret_cast<float2*>(Ring(warp) + head * kSlice) + lane % 4;
#pragma unroll
      for (int d = 0; d < kSlice / 8; ++d)
        to[4 * d] = {flash.out[d][2 * i], flash.out[d][2 * i + 1]};
    }
    __syncthreads();
    for (int quad = threadIdx.x; quad < heads_ * kQuads; quad += kThreads) {
      if (!HasQuad(quad)) continue;
      Partial parts[kWarps];
#pragma unroll
      for (int w = 0; w < kWarps; ++w) {
        const float2 scores = softmax[w][quad / kQuads];
        parts[w] = {reinterpret_cast<const float4*>(Ring(w))[quad], scores.x, scores.y};
      }
      const Partial all = Partial::Of(parts);
      if (split_.count == 1) {
        Output(quad, all);
      } else {
        Post(Mailbox(split_.index, quad), all.out);
        Post(Mailbox(split_.index, quad) + 1, {all.best, all.total, 0, 0});
      }
    }
    // A split may wait for later ones only if they get to run, even with one block a
    // multiprocessor.
    const bool together = one_round && split_.count * launch_.sets <= launch_.sm_count;
    if (split_.count > 1 && (together || split_.index == split_.count - 1)) {
      MergeSplits(together ? split_.index : 0, together ? split_.count : 1);
    }
    __syncthreads();
  }

  // Of `mergers` blocks, which share the quads. Only the number of splits decides the order.
  __device__ void MergeSplits(int merger, int mergers) const {
    constexpr int kBatch = 5;  // Splits whose loads travel together.
    int shift = 0;
    while (shift < 5 && kBatch << shift < split_.count) ++shift;
    const int lanes = 1 << shift, lane = threadIdx.x & (lanes - 1);  // For each quad.
    const int each = CeilDiv(heads_ * kQuads, mergers);
    for (int first = 0; first < each; first += kThreads >> shift) {
      const int within = first + (threadIdx.x >> shift), quad = merger * each + within;
      const bool has_quad = within < each && HasQuad(quad);
      Partial all;
      for (int split = lane; has_quad && split < split_.count; split += kBatch * lanes) {
        const auto wanted = [&](int i) { return split + i / 2 * lanes < split_.count; };
        float4* const box = Mailbox(split, quad);
        float4 mail[2 * kBatch];
        Collect(mail, wanted,
                [&](int i) { return box + (i / 2 * lanes * SplitMailboxes() + i % 2); });
        Partial parts[kBatch + 1] = {all};
#pragma unroll
        for (int i = 0; i < 2 * kBatch; i += 2) {
          parts[i / 2 + 1] = {mail[i], wanted(i) ? mail[i + 1].x : kNoScore, mail[i + 1].y};
        }
        all = Partial::Of(parts);
      }
#pragma unroll 1
      for (int step = 1; step < lanes; step *= 2) {
        const auto take = [&](float value) { return __shfl_xor_sync(kAllLanes, value, step); };
        const Partial other{{take(all.out.x), take(all.out.y), take(all.out.z), take(all.out.w)},
                            take(all.best),
                            take(all.total)};
        all = Partial::Of({all, other});
      }
      if (has_quad && lane == 0) Output(quad, all);
    }
  }

  const DecodeLaunch& launch_;
  const Attention& a_;
  const Split split_;
  const AttentionRow row_;
  const int kv_head_;
  std::byte* const shared_;
  int first_head_, heads_, slice_;
};

template <int kDim>
__global__ void __launch_bounds__(kThreads, 2)
    DecodeKernel(const __grid_constant__ DecodeLaunch launch) {
  extern __shared__ __align__(128) std::byte shared[];
  PdlLaunchDependents();
  if (!launch.attention.history_readable_early) PdlWait();
  const int sets = launch.sets;
  SplitList splits(launch);
  for (int item = blockIdx.x; item < splits.size() * sets; item += gridDim.x) {
    SplitWork<kDim>(launch, splits.At(item / sets), item % sets, shared)
        .Run(splits.size() * sets <= gridDim.x);
  }
  PdlWait();
}

}  // namespace

cudaError_t LaunchDecodeAttention(const Queue& queue, const Attention& a) {
  const GpuLimits& limits = queue.limits;
  return WithPaddedDim(a.cache.head_dim, [&]<int kDim>(std::integral_constant<int, kDim>) {
    const int group = a.query_heads / a.cache.kv_heads;
    const int head_sets = CeilDiv(group, kHeadsAtOnce) * SliceCount<kDim>(a);
    const int shared_bytes = limits.takes_halves()
                                 ? limits.half_shared_bytes()
                                 : kWarps * kRingBytes<kDim> +
                                       kSharesQueries<kDim> * kHeadsAtOnce * kQueryPitch<kDim> * 2;
    const int sets = head_sets * a.cache.kv_heads;
    // With several items each, two blocks hide the gaps between each other's.
    const bool doubled =
        limits.takes_halves() &&
        a.decode_rows * sets * (limits.deterministic ? kShortSplits : 1) > limits.sm_count;
    const Grid grid{dim3((doubled ? 2 : 1) * limits.sm_count), kThreads, shared_bytes};
    // Splits of equal length leave at most two parts for each block. Fixed ones can be
    // more than the mailboxes hold, and then take several launches.
    const int row_bytes = kMaxFixedSplits * a.query_heads * SliceCount<kDim>(a) *
                          SplitWork<kDim>::kHeadMailboxes * sizeof(float4);
    const int at_once = limits.deterministic ? kMailboxBytes / row_bytes : a.decode_rows;
    if (at_once == 0) return cudaErrorInvalidValue;
    for (int row = 0; row < a.decode_rows; row += at_once) {
      const DecodeLaunch launch{a,
                                row,
                                std::min(row + at_once, a.decode_rows),
                                limits.deterministic,
                                limits.sm_count,
                                head_sets,
                                group,
                                sets,
                                std::max<int>(1, grid.blocks.x / sets),
                                queue.mailboxes};
      if (const cudaError_t error = Launch<DecodeKernel<kDim>>(queue, grid, launch)) return error;
    }
    return cudaSuccess;
  });
}

}  // namespace nibble::cuda
