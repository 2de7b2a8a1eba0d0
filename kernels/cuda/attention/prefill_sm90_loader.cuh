// The tiles of attention on wgmma, their ring in shared memory, and the warpgroup that fills it.
#pragma once

#include "kernels/cuda/arch/sm90.cuh"
#include "kernels/cuda/attention/flash.cuh"

namespace nibble::cuda {

// Of queries in a tile, and of keys in a step. Steps are aligned to absolute positions.
constexpr int kLines = 128, kSlots = 7;
constexpr int kPartBytes = kLines * 128;  // Of 64 elements of each line.
template <int kDim>
constexpr int kSlotBytes = kDim / 64 * kPartBytes;

// A row's queries of one KV head are counted by token and then by head.
struct alignas(16) QueryTile {
  AttentionRow row;  // Without tokens, it says that the block's work is done.
  int first_query, kv_head;
  int begin, end;  // The positions that some query sees.
};

struct SlotNotes {
  QueryTile tiles[kSlots];
  uint64_t full[kSlots], empty[kSlots];
  int next_items[2];
};

// A position in the ring of slots. A tile takes one for its queries, and then those of the keys and
// values in the order K0, K1, V0, K2, V1 and so on.
template <int kDim>
class SlotRing {
 public:
  __device__ explicit SlotRing(std::byte* shared) : shared_(shared) {}

  __device__ SlotNotes& notes() const {
    return reinterpret_cast<SlotNotes&>(shared_[kSlots * kSlotBytes<kDim>]);
  }
  __device__ QueryTile& tile() const { return notes().tiles[slot_]; }
  __device__ uint32_t lines() const { return SharedAddress(shared_) + slot_ * kSlotBytes<kDim>; }
  __device__ Mbarrier full() const { return {SharedAddress(&notes().full[slot_])}; }
  __device__ Mbarrier empty() const { return {SharedAddress(&notes().empty[slot_])}; }
  __device__ void AwaitFull() const { full().Wait(parity_); }
  __device__ void AwaitEmpty() const { empty().Wait(parity_ ^ 1); }
  __device__ void Advance() {
    const bool wraps = ++slot_ == kSlots;
    slot_ = wraps ? 0 : slot_;
    parity_ ^= wraps;
  }

 private:
  std::byte* const shared_;
  int slot_ = 0, parity_ = 0;
};

NIBBLE_HD int GroupOf(const Attention& a) { return a.query_heads / a.cache.kv_heads; }

// Where a tile's query is in q and in y, or -1 if the row ends before it.
__device__ inline int64_t QueryOffset(const Attention& a, const QueryTile& tile, int line) {
  const unsigned group = GroupOf(a), query = tile.first_query + line, token = query / group;
  if (token >= tile.row.tokens) return -1;
  const int head = tile.kv_head * group + query % group;
  return (static_cast<int64_t>(tile.row.first_token + token) * a.query_heads + head) *
         a.cache.head_dim;
}

template <int kDim>
class TileLoader {
 public:
  __device__ TileLoader(const Attention& a, std::byte* shared) : a_(a), ring_(shared) {}

  // Tiles differ in length, so a block takes its next item from a counter.
  __device__ void Run(unsigned* counter) {
    for (int item = blockIdx.x, turn = 0;; turn ^= 1) {
      ring_.AwaitEmpty();
      QueryTile& note = ring_.tile();
      const int items = Find(item, note);
      if (item == blockIdx.x) PdlWait();
      SyncThreadsAt<kLoaderBarrier>(kWarpgroupThreads);
      if (thread() == 0) ring_.full().Arrive();
      if (item >= items) break;
      // Every item is followed by one turn of the counter, so the last leaves it at zero.
      if (thread() == 32)
        ring_.notes().next_items[turn] = gridDim.x + atomicInc(counter, items - 1);
      Load(note);
      SyncThreadsAt<kLoaderBarrier>(kWarpgroupThreads);
      item = ring_.notes().next_items[turn];
    }
    ring_.full().ArriveAfterCopies();
    AwaitAllCopies();
  }

 private:
  static constexpr int kLoaderBarrier = 3;
  // A thread copies one chunk of every kStride'th line.
  static constexpr int kChunks = kDim / 8, kStride = kWarpgroupThreads / kChunks;

  __device__ static int thread() { return threadIdx.x % kWarpgroupThreads; }
  __device__ static int first_line() { return thread() / kChunks; }
  __device__ static int element() { return thread() % kChunks * 8; }

  // Returns the number of items. A row's last queries come first, since they take the longest.
  __device__ int Find(int item, QueryTile& tile) const {
    const int group = GroupOf(a_), index = item / a_.cache.kv_heads;
    int tiles = 0;
#pragma unroll 1
    for (int first = a_.decode_rows + LaneIndex(); first - LaneIndex() < a_.row_count;
         first += 32) {
      const AttentionRow row = first < a_.row_count ? a_.rows[first] : AttentionRow{};
      const int count = CeilDiv(row.tokens * group, kLines), end = tiles + LanePrefixSum(count);
      if (thread() < 32 && index < end && index >= end - count) {
        const int query = (end - 1 - index) * kLines;
        tile = {row, query, item % a_.cache.kv_heads,
                FirstVisible(a_, row.first_position + query / group),
                row.first_position + min(row.tokens, (query + kLines - 1) / group + 1)};
      }
      tiles = __shfl_sync(kAllLanes, end, 31);
    }
    if (thread() == 0 && index >= tiles) tile.row.tokens = 0;
    return tiles * a_.cache.kv_heads;
  }

  __device__ uint32_t Target() const {
    return ring_.lines() + element() / 64 * kPartBytes + first_line() * 128 +
           (thread() ^ first_line()) % 8 * 16;
  }

  __device__ void Load(const QueryTile& note) {
    const int32_t* pages = a_.pages + note.row.first_page;
    const int kv_head = note.kv_head, begin = note.begin, end = note.end;
    int key = begin / kLines * kLines;
    const auto page_at = [&](int position) {
      return position < end && position + kPageTokens > begin ? pages[position / kPageTokens] : 0;
    };
    int2 ids = {page_at(key), page_at(key + kPageTokens)};
    LoadQueries(note);
    LoadLines(ids, kv_head, 0, begin - key, end - key);
#pragma unroll 1
    for (; key < end; key += kLines) {
      const int next = key + kLines;
      const int2 next_ids = {page_at(next), page_at(next + kPageTokens)};
      if (next < end) LoadLines(next_ids, kv_head, 0, 0, end - next);
      LoadLines(ids, kv_head, a_.cache.values_offset(), begin - key, end - key);
      ids = next_ids;
    }
  }

  __device__ void LoadQueries(const QueryTile& tile) {
    const int group = GroupOf(a_), dim = a_.cache.head_dim, query = tile.first_query + first_line();
    const int tokens = element() < dim ? tile.row.tokens : 0;
    const Bf16* first =
        a_.q +
        (static_cast<size_t>(tile.row.first_token) * a_.query_heads + tile.kv_head * group) * dim +
        element();
    int token = query / group, head = query % group;
#pragma unroll 4
    for (int line = 0; line < kLines; line += kStride) {
      CopyAsyncOrZero(
          Target() + line * 128,
          token < tokens ? first + static_cast<int64_t>(token * a_.query_heads + head) * dim : a_.q,
          token < tokens);
      head += kStride % group;
      token += kStride / group + (head >= group);
      head -= head >= group ? group : 0;
    }
    ring_.full().ArriveAfterCopies();
    ring_.Advance();
  }

  // Of two pages. Lines outside [begin, end) become zeros: the cache may hold NaN there.
  __device__ void LoadLines(int2 pages, int kv_head, int offset, int begin, int end) {
    const int dim = a_.cache.head_dim;
    const bool inside = element() < dim;
    const unsigned count = inside ? end - begin : 0;
    ring_.AwaitEmpty();
#pragma unroll 1
    for (int first = 0; first < kLines; first += kPageTokens) {
      const Bf16* from = a_.cache.Keys(first == 0 ? pages.x : pages.y, kv_head) + offset +
                         first_line() * dim + (inside ? element() : 0);
#pragma unroll
      for (int line = 0; line < kPageTokens; line += kStride, from += kStride * dim) {
        CopyAsyncOrZero(Target() + (first + line) * 128, from,
                        static_cast<unsigned>(first + line + first_line() - begin) < count);
      }
    }
    ring_.full().ArriveAfterCopies();
    if (thread() == 0) ring_.full().Arrive();
    ring_.Advance();
  }

  const Attention& a_;
  SlotRing<kDim> ring_;
};

}  // namespace nibble::cuda
