// How decode attention cuts the rows' contexts into the work of its blocks.
#pragma once

#include "kernels/cuda/attention/flash.cuh"

namespace nibble::cuda {

// In deterministic mode a row's own length decides its splits: a few short ones, so that a lone row
// is quick, and then longer ones, so that many rows are.
constexpr int kShortSplitPages = 5, kShortSplits = 3, kFixedSplitPages = 16, kMaxFixedSplits = 16;

struct DecodeLaunch {
  Attention attention;
  int first_row, end_row;
  bool deterministic;
  int sm_count;
  int head_sets;    // For each KV head: its query heads, kHeadsAtOnce at a time, for each slice.
  int group, sets;  // The query heads of a KV head, and the sets of all of them.
  int wanted_splits;
  float4* mailboxes;
};

// A range of one row's pages.
struct Split {
  int row, index, count;
  int first_part;  // Splits of earlier rows that have several.
  int first_page, end_page;
};

// Cuts the rows into about `wanted_splits` of equal length, unless the mode is deterministic. Every
// warp works out the same list.
class SplitList {
 public:
  __device__ explicit SplitList(const DecodeLaunch& launch)
      : launch_(launch), a_(launch.attention), row_(launch.first_row) {
    count_ = CountAt(length_);
    if (launch.deterministic) return;
    const int wanted = launch.wanted_splits;
    length_ = max(1, CeilDiv(count_, wanted));
    count_ = CountAt(length_);
    // Rounding up within each row can give a few splits too many, which would double the time.
    for (int tries = 0; tries < 4 && count_ > wanted && a_.decode_rows < wanted; ++tries) {
      length_ += CeilDiv(length_, 6);
      count_ = CountAt(length_);
    }
  }

  __device__ int size() const { return count_; }

  // `index` may not fall between calls.
  __device__ Split At(int index) {
    for (;; row_ += 32) {
      const int2 pages = PagesOf(row_ + LaneIndex());
      const int length = LengthOf(pages, length_);
      const int count = CeilDiv(pages.y - pages.x, length), parts = count > 1 ? count : 0;
      const int end = split_ + LanePrefixSum(count), parts_end = part_ + LanePrefixSum(parts);
      if (const unsigned reached = __ballot_sync(kAllLanes, index < end)) {
        const int lane = __ffs(reached) - 1;
        const auto take = [lane](int value) { return __shfl_sync(kAllLanes, value, lane); };
        const int within = index - take(end - count), first = take(pages.x) + within * take(length);
        return {row_ + lane, within,
                take(count), take(parts_end - parts),
                first,       min(take(pages.y), first + take(length))};
      }
      split_ = __shfl_sync(kAllLanes, end, 31);
      part_ = __shfl_sync(kAllLanes, parts_end, 31);
    }
  }

 private:
  // The entries of the row's page table that it attends to.
  __device__ int2 PagesOf(int index) const {
    const AttentionRow row = a_.rows[min(index, launch_.end_row - 1)];
    const int first = FirstVisible(a_, row.first_position) / kPageTokens;
    const bool attends = index < launch_.end_row && row.tokens != 0;
    return {first, attends ? row.first_position / kPageTokens + 1 : first};
  }

  __device__ int LengthOf(int2 pages, int common) const {
    if (!launch_.deterministic) return common;
    const int count = pages.y - pages.x;
    const int splits = max(min(CeilDiv(count, kShortSplitPages), kShortSplits),
                           min(count / kFixedSplitPages, kMaxFixedSplits));
    return max(1, CeilDiv(count, max(splits, 1)));
  }

  __device__ int CountAt(int length) const {
    int count = 0;
#pragma unroll 1
    for (int row = launch_.first_row + LaneIndex(); row < launch_.end_row; row += 32) {
      const int2 pages = PagesOf(row);
      count += CeilDiv(pages.y - pages.x, LengthOf(pages, length));
    }
    return __reduce_add_sync(kAllLanes, count);
  }

  const DecodeLaunch& launch_;
  const Attention& a_;
  int length_ = 1, count_;
  int row_, split_ = 0, part_ = 0;
};

}  // namespace nibble::cuda
