// Attention for rows of one token. The query heads that share a KV head are the rows of the MMA,
// so they share one read of it. Long contexts are split over blocks, and the last block of a row to
// end merges the parts. The grid is fixed and the splits are worked out on the device, so that a
// graph can replay at any lengths.
#include "kernels/cuda/flash.cuh"
#include "kernels/cuda/heads.cuh"
#include "kernels/cuda/launch.cuh"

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

struct DecodeLaunch {
  Attention attention;
  int head_sets;  // For each KV head: its query heads, kHeadsAtOnce at a time, for each slice.
  float* parts;
  unsigned* arrivals;
};

// A range of one row's pages.
struct Split {
  int row, index, count;
  int first_part;  // Splits of earlier rows that have several.
  int first_page, end_page;
};

// Cuts the rows into about `wanted` splits of equal length. Every warp works out the same list.
class SplitList {
 public:
  __device__ SplitList(const Attention& a, int wanted) : a_(a) {
    length_ = max(1, CeilDiv(CountAt(1), wanted));
    count_ = CountAt(length_);
    // Rounding up within each row can give a few splits too many, which would double the time.
    for (int tries = 0; tries < 4 && count_ > wanted && a.decode_rows < wanted; ++tries) {
      length_ += CeilDiv(length_, 6);
      count_ = CountAt(length_);
    }
  }

  __device__ int size() const { return count_; }

  // `index` may not fall between calls.
  __device__ Split At(int index) {
    for (;; row_ += 32) {
      const int2 pages = PagesOf(row_ + LaneIndex());
      const int count = CeilDiv(pages.y - pages.x, length_), parts = count > 1 ? count : 0;
      const int end = split_ + LanePrefixSum(count), parts_end = part_ + LanePrefixSum(parts);
      if (const unsigned reached = __ballot_sync(kAllLanes, index < end)) {
        const int lane = __ffs(reached) - 1;
        const auto take = [lane](int value) { return __shfl_sync(kAllLanes, value, lane); };
        const int within = index - take(end - count), first = take(pages.x) + within * length_;
        return {row_ + lane, within,
                take(count), take(parts_end - parts),
                first,       min(take(pages.y), first + length_)};
      }
      split_ = __shfl_sync(kAllLanes, end, 31);
      part_ = __shfl_sync(kAllLanes, parts_end, 31);
    }
  }

 private:
  // The entries of the row's page table that it attends to.
  __device__ int2 PagesOf(int index) const {
    if (index >= a_.decode_rows) return {};
    const AttentionRow row = a_.rows[index];
    if (row.tokens == 0) return {};
    return {FirstVisible(a_, row.first_position) / kPageTokens,
            row.first_position / kPageTokens + 1};
  }

  __device__ int CountAt(int length) const {
    int count = 0;
    for (int row = LaneIndex(); row < a_.decode_rows; row += 32) {
      const int2 pages = PagesOf(row);
      count += CeilDiv(pages.y - pages.x, length);
    }
    return LaneSum(count);
  }

  const Attention& a_;
  int length_, count_;
  int row_ = 0, split_ = 0, part_ = 0;
};

// Four elements of a head's output over some of the keys.
struct Partial {
  float4 out{};
  float best = kNoScore, total = 0;

  __device__ void Merge(const Partial& other) {
    const float highest = fmaxf(best, other.best);
    const float mine = Exp2(best - highest), theirs = Exp2(other.best - highest);
    out = {out.x * mine + other.out.x * theirs, out.y * mine + other.out.y * theirs,
           out.z * mine + other.out.z * theirs, out.w * mine + other.out.w * theirs};
    total = total * mine + other.total * theirs;
    best = highest;
  }
};

// One block's work on one split of one set of heads.
template <int kDim>
class SplitWork {
 public:
  static constexpr int kSlice = kSliceDim<kDim>;
  // A head's partial result in scratch memory: its output, then its best score and total.
  static constexpr int kPartFloats = kSlice + 4;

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

  __device__ void Run() {
    // Only the page of the new token depends on the kernel before.
    const int newest_page = row_.first_position / kPageTokens;
    const int warp_first = WarpIndex() * kKeys;
    const int early_end = newest_page + (warp_first + kKeys <= row_.first_position % kPageTokens);
    int started = 0;
    for (; started < kStages<kDim> && split_.first_page + started < early_end; ++started) {
      Copy(split_.first_page + started, PageId(split_.first_page + started), started);
    }
    const int late_page_id = PageId(newest_page);
    const bool prepares = kDim <= kMaxPreparedDim && a_.preparation.qkv != nullptr;
    if (prepares) HeadPreparer<kDim>::Prefetch(a_);
    AwaitLastKernel();
    if (prepares) Prepare(split_.end_page > newest_page);
    for (; started < kStages<kDim>; ++started) {
      Copy(split_.first_page + started, late_page_id, started);
    }

    Flash<kDim> flash;
    flash.LoadQueries(Query(LaneIndex() / 4), Query(LaneIndex() / 4 + 8), a_.cache.head_dim);
    const int begin = FirstVisible(a_, row_.first_position), end = row_.first_position + 1;
    for (int page = split_.first_page, stage = 0; page < split_.end_page; ++page) {
      const int next_id = PageId(page + kStages<kDim>);
      const int key = page * kPageTokens + warp_first;
      AwaitCopiesBut<kStages<kDim> - 1>();
      __syncwarp();
      flash.template Attend<kKeys>(StageAddress(stage), a_.scale, key < begin || key + kKeys > end,
                                   {begin - key, begin - key}, {end - key, end - key});
      __syncwarp();
      Copy(page + kStages<kDim>, next_id, stage);
      if (++stage == kStages<kDim>) stage = 0;
    }
    Finish(flash);
  }

 private:
  __device__ size_t HeadOffset(int head) const {
    return (static_cast<size_t>(split_.row) * a_.query_heads + first_head_ + head) *
           a_.cache.head_dim;
  }
  __device__ const Bf16* Query(int head) const {
    return head < heads_ ? a_.q + HeadOffset(head) : nullptr;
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
  __device__ void Copy(int page, int id, int stage) const {
    if (page < split_.end_page) {
      CopyKeysAndValues<kDim, kKeys, 32>(StageAddress(stage), a_.cache, id, kv_head_, slice_,
                                         page * kPageTokens + threadIdx.x / 32 * kKeys,
                                         FirstVisible(a_, row_.first_position),
                                         row_.first_position + 1);
    }
    CommitCopies();
  }

  // Every split of a row writes the same queries. The one that reads the new key appends it.
  __device__ void Prepare(bool appends) const {
    const int count = heads_ + (appends ? 2 : 0);
    const auto load = [&](int index) {
      const int i = min(index, count - 1);
      const int cached_head = a_.query_heads + (i - heads_) * a_.cache.kv_heads + kv_head_;
      return HeadPreparer<kDim>(a_, split_.row, i < heads_ ? first_head_ + i : cached_head);
    };
    for (int first = WarpIndex(); first < count; first += 3 * kWarps) {
      const HeadPreparer<kDim> heads[] = {load(first), load(first + kWarps),
                                          load(first + 2 * kWarps)};
#pragma unroll
      for (int i = 0; i < 3; ++i) {
        if (first + i * kWarps < count) heads[i].Finish();
      }
    }
    __syncthreads();
  }

  template <class Body>
  __device__ void ForEachFourElements(Body body) const {
    for (int i = threadIdx.x; i < heads_ * (kSlice / 4); i += kThreads) {
      const int element = i % (kSlice / 4) * 4;
      if (slice_ * kSlice + element < a_.cache.head_dim) body(i / (kSlice / 4), element);
    }
  }

  __device__ float* Part(int split, int head) const {
    const int sets = a_.cache.kv_heads * launch_.head_sets;
    return launch_.parts +
           (((split_.first_part + split) * sets + set_) * kHeadsAtOnce + head) * kPartFloats;
  }

  __device__ void Output(int head, int element, const Partial& all) const {
    const float inverse = 1 / all.total;
    Bf16* y = a_.y + HeadOffset(head) + slice_ * kSlice + element;
    StorePair(y, all.out.x * inverse, all.out.y * inverse);
    StorePair(y + 2, all.out.z * inverse, all.out.w * inverse);
  }

  // Merges the warps through their rings, and then the splits, each from first to last.
  __device__ void Finish(const Flash<kDim>& flash) const {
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
    ForEachFourElements([&](int head, int element) {
      Partial all;
#pragma unroll
      for (int w = 0; w < kWarps; ++w) {
        all.Merge({*reinterpret_cast<const float4*>(Ring(w) + head * kSlice + element),
                   softmax[w][head].x, softmax[w][head].y});
      }
      if (split_.count == 1) return Output(head, element, all);
      float* part = Part(split_.index, head);
      *reinterpret_cast<float4*>(part + element) = all.out;
      if (element == 0) *reinterpret_cast<float2*>(part + kSlice) = {all.best, all.total};
    });
    if (split_.count == 1) return __syncthreads();

    const int sets = a_.cache.kv_heads * launch_.head_sets;
    if (!IsLastToArrive(launch_.arrivals + split_.first_part * sets + set_, split_.count)) return;
    ForEachFourElements([&](int head, int element) {
      constexpr int kBatch = 8;  // Loads that travel together.
      Partial all;
      for (int first = 0; first < split_.count; first += kBatch) {
        Partial parts[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (first + i >= split_.count) continue;
          const float* part = Part(first + i, head);
          const float2 scores = __ldcg(reinterpret_cast<const float2*>(part + kSlice));
          parts[i] = {__ldcg(reinterpret_cast<const float4*>(part + element)), scores.x, scores.y};
        }
#pragma unroll
        for (const Partial& part : parts) all.Merge(part);
      }
      Output(head, element, all);
    });
  }

  const DecodeLaunch& launch_;
  const Attention& a_;
  const Split split_;
  const AttentionRow row_;
  const int set_, kv_head_;
  std::byte* const shared_;
  int first_head_, heads_, slice_;
};

// A row with several splits has fewer than two for each `length` of its pages. So there are at most
// 2 * gridDim.x parts and counters, which the scratch memory holds many times over.
template <int kDim>
__global__ void __launch_bounds__(kThreads, 2)
    DecodeKernel(const __grid_constant__ DecodeLaunch launch) {
  extern __shared__ __align__(128) std::byte shared[];
  LetNextKernelStart();
  if (!launch.attention.history_is_final) AwaitLastKernel();
  const int sets = launch.attention.cache.kv_heads * launch.head_sets;
  SplitList splits(launch.attention, max(1u, gridDim.x / sets));
  for (int item = blockIdx.x; item < splits.size() * sets; item += gridDim.x) {
    SplitWork<kDim>(launch, splits.At(item / sets), item % sets, shared).Run();
  }
  AwaitLastKernel();
}

}  // namespace

cudaError_t LaunchDecodeAttention(const Queue& queue, const Attention& a) {
  const GpuLimits& limits = queue.limits;
  return WithPaddedDim(a.cache.head_dim, [&]<int kDim>(std::integral_constant<int, kDim>) {
    const int head_sets =
        CeilDiv(a.query_heads / a.cache.kv_heads, kHeadsAtOnce) * SliceCount<kDim>(a);
    const DecodeLaunch launch{a, head_sets, static_cast<float*>(queue.scratch), queue.arrivals};
    const int shared_bytes =
        limits.takes_halves() ? limits.half_shared_bytes() : kWarps * kRingBytes<kDim>;
    return Launch<DecodeKernel<kDim>>(queue, {dim3(limits.multiprocessors), kThreads, shared_bytes},
                                      launch);
  });
}

}  // namespace nibble::cuda
