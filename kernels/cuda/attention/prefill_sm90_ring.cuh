// The ring of stages of the wgmma attention kernel, and the producer warpgroup that fills it.
//
// A stage holds 128 lines: queries, keys or values. It is cut into parts of 64 elements a line,
// which is what wgmma's 128-byte swizzle spans:
//
//   stage:  | part 0: elements 0-63 of lines 0-127 | part 1: elements 64-127, if kDim is 128 |
//
// Chunk c of line l, of 16 bytes, is stored at chunk c ^ (l % 8) of that line. The producer copies
// with cp.async and not with TMA, since it gathers pages and must zero the keys that no query sees.
#pragma once

#include "kernels/cuda/arch/sm90.cuh"
#include "kernels/cuda/attention/head_dim.cuh"

namespace nibble::cuda {

// kLines is both the queries of a tile and the keys of a step. Steps are aligned to absolute
// positions, so a token's bits do not depend on how its prompt was cut into chunks.
constexpr int kLines = 128, kStages = 7;
constexpr int kPartBytes = kLines * 128;
template <int kDim>
constexpr int kStageBytes = kDim / 64 * kPartBytes;

// kLines queries of one row that share a KV head (GQA), and so one read of its keys and values. A
// row's queries of a KV head are numbered as token * group size + head within the group.
struct alignas(16) QueryTile {
  AttentionRow row;  // A row of no tokens tells the consumers to stop.
  int first_query, kv_head;
  int begin, end;  // The range of positions that any of its queries sees.
};

// This follows the stages in shared memory.
struct RingControl {
  QueryTile tiles[kStages];                // An entry is valid while its stage holds queries.
  uint64_t full[kStages], empty[kStages];  // mbarriers
  int next_items[2];  // One producer thread tells the others, through each entry in turn.
};

// One thread's position in the ring. A tile takes a stage for its queries, and then stages for its
// keys and values in the order in which the consumers need them: K0, K1, V0, K2, V1 and so on.
template <int kDim>
class StageRing {
 public:
  __device__ explicit StageRing(std::byte* shared) : shared_(shared) {}

  __device__ RingControl& control() const {
    return reinterpret_cast<RingControl&>(shared_[kStages * kStageBytes<kDim>]);
  }
  __device__ QueryTile& tile() const { return control().tiles[stage_]; }
  __device__ uint32_t lines() const { return SharedAddress(shared_) + stage_ * kStageBytes<kDim>; }
  __device__ Mbarrier full() const { return {SharedAddress(&control().full[stage_])}; }
  __device__ Mbarrier empty() const { return {SharedAddress(&control().empty[stage_])}; }
  __device__ void AwaitFull() const { full().Wait(parity_); }
  __device__ void AwaitEmpty() const { empty().Wait(parity_ ^ 1); }
  __device__ void Advance() {
    const bool wraps = ++stage_ == kStages;
    stage_ = wraps ? 0 : stage_;
    parity_ ^= wraps;
  }

 private:
  std::byte* const shared_;
  int stage_ = 0, parity_ = 0;
};

// The query heads that share a KV head.
NIBBLE_HD int GqaGroupSize(const Attention& a) { return a.query_heads / a.cache.kv_heads; }

// Where a tile's query is in q and in y, or -1 if the row ends before it.
__device__ inline int64_t QueryOffset(const Attention& a, const QueryTile& tile, int line) {
  const unsigned group = GqaGroupSize(a), query = tile.first_query + line, token = query / group;
  if (token >= tile.row.tokens) return -1;
  const int head = tile.kv_head * group + query % group;
  return (static_cast<int64_t>(tile.row.first_token + token) * a.query_heads + head) *
         a.cache.head_dim;
}

template <int kDim>
class TileProducer {
 public:
  __device__ TileProducer(const Attention& a, std::byte* shared) : a_(a), ring_(shared) {}

  // An item is the index of a tile. Tiles differ in cost, so after its first a block takes each
  // next item from a counter in global memory.
  __device__ void Run(unsigned* counter) {
    for (int item = blockIdx.x, turn = 0;; turn ^= 1) {
      ring_.AwaitEmpty();
      QueryTile& tile = ring_.tile();
      const int items = Find(item, tile);
      if (item == blockIdx.x) PdlWait();
      SyncThreadsAt<kProducerBarrier>(kWarpgroupThreads);
      if (thread() == 0) ring_.full().Arrive();
      if (item >= items) break;
      // The counter is incremented once for each item, so the last increment wraps it to zero.
      if (thread() == 32)
        ring_.control().next_items[turn] = gridDim.x + atomicInc(counter, items - 1);
      Load(tile);
      SyncThreadsAt<kProducerBarrier>(kWarpgroupThreads);
      item = ring_.control().next_items[turn];
    }
    ring_.full().ArriveAfterCopies();
    AwaitAllCopies();
  }

 private:
  static constexpr int kProducerBarrier = 3;
  // A thread copies one chunk of every kStride'th line.
  static constexpr int kChunks = kDim / 8, kStride = kWarpgroupThreads / kChunks;

  __device__ static int thread() { return threadIdx.x % kWarpgroupThreads; }
  __device__ static int first_line() { return thread() / kChunks; }
  __device__ static int element() { return thread() % kChunks * 8; }

  // Describes item `item` in `tile`, and returns the number of items. A row's last queries come
  // first, since they see the most keys.
  __device__ int Find(int item, QueryTile& tile) const {
    const int group = GqaGroupSize(a_), index = item / a_.cache.kv_heads;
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

  // The shared address of this thread's chunk of its first line, in the current stage.
  __device__ uint32_t Target() const {
    return ring_.lines() + element() / 64 * kPartBytes + first_line() * 128 +
           (thread() ^ first_line()) % 8 * 16;
  }

  __device__ void Load(const QueryTile& tile) {
    const int32_t* pages = a_.pages + tile.row.first_page;
    const int kv_head = tile.kv_head, begin = tile.begin, end = tile.end;
    int key = begin / kLines * kLines;
    const auto page_at = [&](int position) {
      return position < end && position + kPageTokens > begin ? pages[position / kPageTokens] : 0;
    };
    int2 ids = {page_at(key), page_at(key + kPageTokens)};
    LoadQueries(tile);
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
    const int group = GqaGroupSize(a_), dim = a_.cache.head_dim,
              query = tile.first_query + first_line();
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

  // Fills a stage from two pages, with their keys or, at `offset`, their values. The lines outside
  // [begin, end) become zeros, because the cache may hold NaN there.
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
  StageRing<kDim> ring_;
};

}  // namespace nibble::cuda
