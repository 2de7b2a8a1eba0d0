// How decode attention cuts the rows' contexts into splits. Only the device knows the rows' lengths
// when a CUDA graph replays, so every warp computes the same list from them, and nothing is stored.
//
// By default all splits have one length in pages, which is chosen so that the batch has about one
// work item for each block. A row's splits, and so the order of its sums, then depend on the other
// rows. In deterministic mode they depend on its own length alone.
#pragma once

#include "kernels/cuda/arch/ptx.cuh"
#include "kernels/cuda/attention/head_dim.cuh"

namespace nibble::cuda {

// In deterministic mode a row gets a split for each kShortSplitPages pages, up to kShortSplits, so
// that a lone short row is still spread over some SMs. A long row gets one for each
// kLongSplitPages, up to kMaxFixedSplits, so that a large batch has few splits to merge.
constexpr int kShortSplitPages = 5, kShortSplits = 3, kLongSplitPages = 16, kMaxFixedSplits = 16;

// The decode kernel's arguments.
struct DecodeLaunch {
  Attention attention;
  int first_row, end_row;  // The WorkRows that this launch takes.
  int packed_tokens;       // The room in a WorkRow: the step's width, or 1.
  bool deterministic;
  int sm_count;
  int sets_per_kv_head;  // See HeadSet.
  int gqa_group;         // The query heads that share a KV head.
  int sets;              // The head sets of all KV heads, and so the work items of a split.
  int wanted_splits;     // The number of splits, over all rows, that gives each block one item.
  float4* mailboxes;
};

// The tokens that share their splits and one read of the cache. It is a decode row, with its drafts
// if kWide. But in deterministic mode a token's splits must depend on its own length alone, so
// there each token of a decode row is a WorkRow.
struct WorkRow {
  template <bool kWide>
  __device__ static WorkRow At(const DecodeLaunch& launch, int index) {
    const Attention& a = launch.attention;
    const bool apart = kWide && launch.packed_tokens == 1;
    const AttentionRow row = a.rows[apart ? index / a.width : index];
    if (!kWide)
      return {index,         row.tokens, row.first_position, row.first_position, row.first_position,
              row.first_page};
    const int skipped = apart ? index % a.width : 0, position = row.first_position + skipped;
    const int tokens = apart ? skipped < row.tokens : row.tokens;
    return {row.first_token + skipped, tokens,        position, position + tokens - 1,
            row.first_position,        row.first_page};
  }

  int first_token, tokens;  // No tokens mark padding.
  int first_position, last_position;
  int first_new_position;  // This step appends the keys from here on.
  int first_page;
};

// A range of one row's context.
struct Split {
  int row;           // A WorkRow's index.
  int index, count;  // It is split `index` of the row's `count`.
  // The earlier rows post this many splits, so this row's come next in the mailboxes. A row of one
  // split posts nothing.
  int first_posted;
  int first_page, end_page;  // These index the row's page table.
};

// The splits of all rows, in order. A whole warp uses it together, with a lane for each of 32 rows.
template <bool kWide>
class SplitList {
 public:
  __device__ explicit SplitList(const DecodeLaunch& launch)
      : launch_(launch), a_(launch.attention), row_(launch.first_row) {
    // split_pages_ starts at 1, so this counts the pages of all rows. In deterministic mode CountAt
    // ignores its argument, and this is already the number of splits.
    count_ = CountAt(split_pages_);
    if (launch.deterministic) return;
    const int wanted = launch.wanted_splits;
    split_pages_ = max(1, CeilDiv(count_, wanted));
    count_ = CountAt(split_pages_);
    // Each row rounds its splits up, which can give a few too many. Some blocks would then take a
    // second item and double the kernel's time, so the splits are lengthened until they fit.
    for (int tries = 0; tries < 4 && count_ > wanted && a_.decode_rows < wanted; ++tries) {
      split_pages_ += CeilDiv(split_pages_, 6);
      count_ = CountAt(split_pages_);
    }
  }

  __device__ int size() const { return count_; }

  // The search resumes where the last one ended, so `index` must not decrease from call to call.
  __device__ Split At(int index) {
    for (;; row_ += 32) {
      const int2 pages = PagesOf(row_ + LaneIndex());
      const int length = SplitPagesOf(pages, split_pages_);
      const int count = CeilDiv(pages.y - pages.x, length), posted = count > 1 ? count : 0;
      const int end = splits_before_ + LanePrefixSum(count),
                posted_end = posted_before_ + LanePrefixSum(posted);
      if (const unsigned reached = __ballot_sync(kAllLanes, index < end)) {
        const int lane = __ffs(reached) - 1;
        const auto take = [lane](int value) { return __shfl_sync(kAllLanes, value, lane); };
        const int within = index - take(end - count), first = take(pages.x) + within * take(length);
        return {row_ + lane, within,
                take(count), take(posted_end - posted),
                first,       min(take(pages.y), first + take(length))};
      }
      splits_before_ = __shfl_sync(kAllLanes, end, 31);
      posted_before_ = __shfl_sync(kAllLanes, posted_end, 31);
    }
  }

 private:
  // The range [x, y) of a row's page table that it attends to. It is empty for a padding row, and
  // past the last row.
  __device__ int2 PagesOf(int index) const {
    const auto row = WorkRow::At<kWide>(launch_, min(index, launch_.end_row - 1));
    const int first = FirstVisible(a_, row.first_position) / kPageTokens;
    const bool attends = index < launch_.end_row && row.tokens != 0;
    return {first, attends ? row.last_position / kPageTokens + 1 : first};
  }

  // The length of that row's splits. Its last may be shorter.
  __device__ int SplitPagesOf(int2 pages, int common_pages) const {
    if (!launch_.deterministic) return common_pages;
    const int count = pages.y - pages.x;
    const int splits = max(min(CeilDiv(count, kShortSplitPages), kShortSplits),
                           min(count / kLongSplitPages, kMaxFixedSplits));
    return max(1, CeilDiv(count, max(splits, 1)));
  }

  // The number of splits of all rows, if the common length is this many pages.
  __device__ int CountAt(int length) const {
    int count = 0;
#pragma unroll 1
    for (int row = launch_.first_row + LaneIndex(); row < launch_.end_row; row += 32) {
      const int2 pages = PagesOf(row);
      count += CeilDiv(pages.y - pages.x, SplitPagesOf(pages, length));
    }
    return __reduce_add_sync(kAllLanes, count);
  }

  const DecodeLaunch& launch_;
  const Attention& a_;
  int split_pages_ = 1, count_;
  // At's position: the first of its current 32 rows, and the counts for the rows before them.
  int row_, splits_before_ = 0, posted_before_ = 0;
};

}  // namespace nibble::cuda
