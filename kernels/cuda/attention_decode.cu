// Attention for rows of one token. The query heads that share a KV head are the rows of the MMA,
// so they share one read of it. Long contexts are split over blocks, which then merge
// their parts. The grid is fixed and the splits are worked out on the device, so that a
// graph can replay at any lengths.
#include "kernels/cuda/attention_splits.cuh"
#include "kernels/cuda/flash.cuh"
#include "kernels/cuda/heads.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/mailbox.cuh"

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

  __device__ void Merge(const Partial& other) {
    const float highest = fmaxf(best, other.best);
    const float mine = Exp2(best - highest), theirs = Exp2(other.best - highest);
    out = AddWeighted({out.x * mine, out.y * mine, out.z * mine, out.w * mine}, theirs, other.out);
    total = fmaf(other.total, theirs, total * mine);
    best = highest;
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
        set_(set),
        kv_head_(set / launch.head_sets),
        shared_(shared) {
    const int group = a_.query_heads / a_.cache.kv_heads;
    const int slices = SliceCount<kDim>(a_),
              skipped = set % launch.head_sets / slices * kHeadsAtOnce;
    slice_ = set % slices;
    first_head_ = kv_head_ * group + skipped;
    heads_ = min(kHeadsAtOnce, group - skipped);
  }

  // With `one_round`, no block has a second split.
  __device__ void Run(bool one_round) {
    // Only the page of the new token depends on the kernel before, and not even that if this kernel
    // is to add the token itself.
    const bool prepares = kDim <= kMaxPreparedDim && a_.preparation.qkv != nullptr;
    const int newest_page = row_.first_position / kPageTokens;
    const int warp_first = WarpIndex() * kKeys;
    const int early_end =
        newest_page + (prepares || warp_first + kKeys <= row_.first_position % kPageTokens);
    int started = 0;
    for (; started < kStages<kDim> && split_.first_page + started < early_end; ++started) {
      Copy(split_.first_page + started, PageId(split_.first_page + started), started, !prepares);
    }
    const int late_page_id = PageId(newest_page);
    if (prepares) {
      Prepare(newest_page);
    } else {
      AwaitLastKernel();
    }
    for (; started < kStages<kDim>; ++started) {
      Copy(split_.first_page + started, late_page_id, started);
    }

    Flash<kDim, kSharesQueries<kDim>> flash;
    const auto query = [&](int head) -> const Bf16* {
      return head >= heads_ ? nullptr : prepares ? PreparedQuery(head) : a_.q + HeadOffset(head);
    };
    if constexpr (kSharesQueries<kDim>) {
      for (int i = 8 * threadIdx.x; i < kHeadsAtOnce * kDim; i += 8 * kThreads) {
        const bool inside = i / kDim < heads_ && i % kDim < a_.cache.head_dim;
        *reinterpret_cast<uint4*>(PreparedQuery(i / kDim) + i % kDim) =
            inside ? *reinterpret_cast<const uint4*>(query(i / kDim) + i % kDim) : uint4{};
      }
      __syncthreads();
      flash.shared_q = SharedAddress(PreparedQuery(LaneIndex() % 16) + LaneIndex() / 16 * 8);
    } else {
      flash.LoadQueries(query(LaneIndex() / 4), query(LaneIndex() / 4 + 8), a_.cache.head_dim);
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
  __device__ Bf16* PreparedQuery(int head) const {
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
    if (stage < kStages<kDim>) {
      AwaitCopiesBut<0>();
      __syncthreads();
    }
    AwaitLastKernel();
    for (int first = WarpIndex(); first < count; first += kBatch * kWarps) {
      typename Preparer::Head heads[kBatch];
#pragma unroll
      for (int n = 0; n < kBatch; ++n)
        heads[n] = preparer.Load(head_of(min(first + n * kWarps, count - 1)));
#pragma unroll
      for (int n = 0; n < kBatch; ++n)
        heads[n] = preparer.Prepare(head_of(min(first + n * kWarps, count - 1)), heads[n]);
#pragma unroll
      for (int n = 0; n < kBatch; ++n) {
        const int i = first + n * kWarps;
        if (i >= count) break;
        if (i >= heads_) preparer.Store(head_of(i), heads[n]);
        if (i >= heads_ && stage >= kStages<kDim>) continue;
        auto* lines = reinterpret_cast<std::byte*>(Ring(key / kKeys)) + stage * kStageBytes<kDim> +
                      (i - heads_) * kKeys * kDim * 2;
        preparer.ForEachPair(heads[n], [&](int element, uint32_t word) {
          void* to = i < heads_
                         ? static_cast<void*>(PreparedQuery(i) + element)
                         : lines + ChunkOffset<kDim>(key % kKeys, element / 8) + element % 8 * 2;
          *static_cast<uint32_t*>(to) = word;
        });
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
      Partial all;
#pragma unroll
      for (int w = 0; w < kWarps; ++w) {
        const float2 scores = softmax[w][quad / kQuads];
        all.Merge({reinterpret_cast<const float4*>(Ring(w))[quad], scores.x, scores.y});
      }
      if (split_.count == 1) {
        Output(quad, all);
      } else {
        Post(Mailbox(split_.index, quad), all.out);
        Post(Mailbox(split_.index, quad) + 1, {all.best, all.total, 0, 0});
      }
    }
    // A split may wait for later ones only if they get to run, even with one block a
    // multiprocessor.
    if (split_.count > 1 && one_round &&
        split_.count * a_.cache.kv_heads * launch_.head_sets <= launch_.multiprocessors) {
      MergeSplits(split_.index, split_.count);
    } else if (split_.count > 1 && split_.index == split_.count - 1) {
      MergeSplits(0, 1);
    }
    __syncthreads();
  }

  // Of `mergers` blocks, which share the quads. Only the number of splits decides the order.
  __device__ void MergeSplits(int merger, int mergers) const {
    constexpr int kBatch = 5;  // Splits whose loads travel together.
    int lanes = 1;             // For each quad.
    while (lanes < 32 && lanes * kBatch < split_.count) lanes *= 2;
    const int each = CeilDiv(heads_ * kQuads, mergers);
    for (int first = 0; first < each; first += kThreads / lanes) {
      const int within = first + threadIdx.x / lanes, quad = merger * each + within;
      const bool has_quad = within < each && HasQuad(quad);
      Partial all;
      for (int split = threadIdx.x % lanes; has_quad && split < split_.count;
           split += kBatch * lanes) {
        const auto wanted = [&](int i) { return split + i / 2 * lanes < split_.count; };
        float4* const box = Mailbox(split, quad);
        float4 mail[2 * kBatch];
        Collect(mail, wanted,
                [&](int i) { return box + (i / 2 * lanes * SplitMailboxes() + i % 2); });
#pragma unroll
        for (int i = 0; i < 2 * kBatch; i += 2) {
          if (wanted(i)) all.Merge({mail[i], mail[i + 1].x, mail[i + 1].y});
        }
      }
      for (int step = 1; step < lanes; step *= 2) {
        const auto take = [&](float value) { return __shfl_xor_sync(kAllLanes, value, step); };
        all.Merge({{take(all.out.x), take(all.out.y), take(all.out.z), take(all.out.w)},
                   take(all.best),
                   take(all.total)});
      }
      if (has_quad && threadIdx.x % lanes == 0) Output(quad, all);
    }
  }

  const DecodeLaunch& launch_;
  const Attention& a_;
  const Split split_;
  const AttentionRow row_;
  const int set_, kv_head_;
  std::byte* const shared_;
  int first_head_, heads_, slice_;
};

template <int kDim>
__global__ void __launch_bounds__(kThreads, 2)
    DecodeKernel(const __grid_constant__ DecodeLaunch launch) {
  extern __shared__ __align__(128) std::byte shared[];
  LetNextKernelStart();
  if (!launch.attention.history_is_final) AwaitLastKernel();
  const int sets = launch.attention.cache.kv_heads * launch.head_sets;
  SplitList splits(launch, max(1u, gridDim.x / sets));
  for (int item = blockIdx.x; item < splits.size() * sets; item += gridDim.x) {
    SplitWork<kDim>(launch, splits.At(item / sets), item % sets, shared)
        .Run(splits.size() * sets <= gridDim.x);
  }
  AwaitLastKernel();
}

}  // namespace

cudaError_t LaunchDecodeAttention(const Queue& queue, const Attention& a) {
  const GpuLimits& limits = queue.limits;
  return WithPaddedDim(a.cache.head_dim, [&]<int kDim>(std::integral_constant<int, kDim>) {
    const int head_sets =
        CeilDiv(a.query_heads / a.cache.kv_heads, kHeadsAtOnce) * SliceCount<kDim>(a);
    const int shared_bytes = limits.takes_halves()
                                 ? limits.half_shared_bytes()
                                 : kWarps * kRingBytes<kDim> +
                                       kSharesQueries<kDim> * kHeadsAtOnce * kQueryPitch<kDim> * 2;
    const int sets = head_sets * a.cache.kv_heads;
    // With several items each, two blocks hide the gaps between each other's.
    const bool doubled =
        limits.takes_halves() &&
        a.decode_rows * sets * (limits.deterministic ? kShortSplits : 1) > limits.multiprocessors;
    const Grid grid{dim3((doubled ? 2 : 1) * limits.multiprocessors), kThreads, shared_bytes};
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
                                limits.multiprocessors,
                                head_sets,
                                queue.mailboxes};
      if (const cudaError_t error = Launch<DecodeKernel<kDim>>(queue, grid, launch)) return error;
    }
    return cudaSuccess;
  });
}

}  // namespace nibble::cuda
