// The producer warpgroup of the wgmma attention kernel, which chooses the block's tiles and fills
// the ring. It copies with cp.async and not with TMA, since it gathers pages and must zero the keys
// that no query sees.
//
// FP8 is widened in place. A thread copies 16 bytes to one of the two chunks that they will become,
// and reads them back once they have landed, so it depends on no other thread.
#pragma once

#include "kernels/cuda/arch/fp8.cuh"
#include "kernels/cuda/attention/prefill_sm90_ring.cuh"

namespace nibble::cuda {

// A producer thread's share of lines of kWidth Elements, in parts of kPartBytes. It is 16 bytes of
// every kStride'th line.
template <class Element, int kWidth, int kPartBytes>
struct LineShare {
  static constexpr int kEach = 16 / sizeof(Element), kAcross = kWidth / kEach;
  static constexpr int kStride = kWarpgroupThreads / kAcross;

  const unsigned thread;  // Its index within the warpgroup.

  __device__ int first_line() const { return thread / kAcross; }
  __device__ int element() const { return thread % kAcross * kEach; }
  // Whether FP8 goes to the second of its two chunks, which avoids bank conflicts.
  __device__ bool takes_second() const { return kIsFp8<Element> && element() / 64 % 2 == 1; }
  // The offset of its chunk in line first_line() + skipped, where `skipped` is a multiple of
  // kStride.
  __device__ uint32_t Offset(int skipped) const {
    const int chunk = element() / 8 + takes_second();
    const uint32_t first =
        chunk / 8 * kPartBytes + first_line() * kLineBytes + (chunk ^ first_line()) % 8 * 16;
    return (first ^ skipped % 8 * 16) + skipped * kLineBytes;
  }
};

template <int kDim, class Element>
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
      PdlWait();
      SyncThreadsAt<kProducerBarrier>(kWarpgroupThreads);
      if (thread() == 0) ring_.full().Arrive();
      if (item >= items) break;
      // The counter is incremented once for each item, so the last increment wraps it to zero.
      if (thread() == 32)
        ring_.control().next_items[turn] = Opaque(gridDim.x) + atomicInc(counter, items - 1);
      Load(tile, turn);
      SyncThreadsAt<kProducerBarrier>(kWarpgroupThreads);
      item = ring_.control().next_items[Opaque(turn)];
    }
    ring_.full().ArriveAfterCopies();
    AwaitAllCopies();
  }

 private:
  using Shape = TileShape<kDim>;
  using KeyShare = LineShare<Element, Shape::kSlice, Shape::kKeyPartBytes>;
  using QueryShare = LineShare<Bf16, Shape::kHeld, Shape::kQueryPartBytes>;
  static constexpr int kProducerBarrier = 3, kKeys = Shape::kKeys;

  // These are read anew each time, or what derives from them would hold registers throughout.
  __device__ static unsigned thread() { return Opaque(threadIdx.x) % kWarpgroupThreads; }
  __device__ int group_size() const { return Opaque(a_.query_heads) / Opaque(a_.cache.kv_heads); }

  // Describes item `item` in `tile`, and returns the number of items. A row's last queries come
  // first, since they see the most keys.
  __device__ int Find(int item, QueryTile& tile) const {
    const int group = group_size(), sets = a_.cache.kv_heads * Shape::kSlices;
    const int index = item / sets, set = item % sets;
    int tiles = 0;
#pragma unroll 1
    for (int first = a_.decode_rows; first < a_.row_count; first += 32) {
      const int own = first + thread() % 32;
      const AttentionRow row = own < a_.row_count ? a_.rows[own] : AttentionRow{};
      const int count = CeilDiv(row.tokens * group, kTileQueries),
                end = tiles + LanePrefixSum(count);
      if (thread() < 32 && index < end && index >= end - count) {
        const int query = (end - 1 - index) * kTileQueries;
        tile = {row,
                query,
                set / Shape::kSlices,
                set % Shape::kSlices,
                FirstVisible(a_, row.first_position + query / group),
                LastVisible(a_, row, row.first_position + (query + kTileQueries - 1) / group) + 1};
      }
      tiles = __shfl_sync(kAllLanes, end, 31);
    }
    if (thread() == 0 && index >= tiles) tile.row.tokens = 0;
    return tiles * sets;
  }

  // `turn` is the parity of the number of the block's earlier tiles.
  __device__ void Load(const QueryTile& tile, int turn) {
    const int first_page = tile.row.first_page, kv_head = tile.kv_head, begin = tile.begin,
              end = tile.end;
    const int slice = Shape::kSlices > 1 ? tile.slice : 0;
    int key = begin / kKeys * kKeys;
    const auto page_at = [&](int position) {
      return position < end && position + kPageTokens > begin
                 ? a_.pages[first_page + position / kPageTokens]
                 : 0;
    };
    const auto pages_at = [&](int position) {
      return int2{page_at(position), kKeys > kPageTokens ? page_at(position + kPageTokens) : 0};
    };
    int2 ids = pages_at(key), previous_ids{};
    LoadQueries(tile, turn);
    // A round loads the keys of one step, and the values of that one or the one before.
    constexpr int kLag = Shape::kScoresLead ? kKeys : 0;
#pragma unroll 1
    for (; key < end + kLag; key += kKeys) {
      const int2 next_ids = pages_at(key + kKeys);
      const int parts = Shape::kSlices + (kLag == 0 || key > begin);
#pragma unroll 1
      for (int part = key < end ? 0 : Shape::kSlices; part < parts; ++part) {
        const bool values = part == Shape::kSlices;
        const int first = values ? key - kLag : key;
        LoadLines(values && kLag > 0 ? previous_ids : ids, kv_head, values, values ? slice : part,
                  begin - first, end - first);
      }
      previous_ids = ids;
      ids = next_ids;
    }
    WidenPrevious<0>();
  }

  __device__ void LoadQueries(const QueryTile& tile, int turn) {
#pragma unroll 1
    for (int first = 0; first < kDim; first += Shape::kHeld) {
      if (first == Shape::kHeld) ring_.resident_empty().Wait(turn ^ 1);
      const int resident_at = (first / Shape::kHeld - 1) * Shape::kStageBytes;
      CopyQueries(tile, first, first == 0 ? ring_.lines() : ring_.resident() + resident_at);
    }
    ring_.full().ArriveAfterCopies();
    ring_.Advance();
  }

  // Copies kHeld elements of each query, from `first_element` on.
  __device__ void CopyQueries(const QueryTile& tile, int first_element, uint32_t to) const {
    constexpr int kStride = QueryShare::kStride;
    const QueryShare share{thread()};
    const int group = group_size(), dim = a_.cache.head_dim,
              query = tile.first_query + share.first_line(),
              element = first_element + share.element();
    const int tokens = element < dim ? tile.row.tokens : 0;
    const Bf16* first =
        a_.q + Query{tile.row.first_token, tile.kv_head * group}.Offset(a_) + element;
    int token = query / group, head = query % group;
    to += share.Offset(0);
#pragma unroll 2
    for (int line = 0; line < kTileQueries; line += kStride) {
      CopyAsyncOrZero(
          to + line * kLineBytes,
          token < tokens ? first + static_cast<int64_t>(token * a_.query_heads + head) * dim : a_.q,
          token < tokens);
      head += kStride % group;
      token += kStride / group + (head >= group);
      head -= head >= group ? group : 0;
    }
  }

  // Fills a stage with a slice of a step's keys or values. The lines outside [begin, end) become
  // zeros, because the cache may hold NaN there.
  __device__ void LoadLines(int2 pages, int kv_head, bool values, int slice, int begin, int end) {
    constexpr int kStride = KeyShare::kStride;
    const KeyShare share{thread()};
    const int dim = a_.cache.head_dim, element = slice * Shape::kSlice + share.element();
    const bool inside = element < dim, whole = dim == kDim && begin <= 0 && end >= kKeys;
    // The consumers may need the previous stage before they can free this one.
    if (kIsFp8<Element> && !ring_.IsEmpty()) WidenPrevious<0>();
    ring_.AwaitEmpty();
#pragma unroll 1
    for (int first = 0; first < kKeys; first += kPageTokens) {
      const Element* from =
          a_.cache.Keys<Element>(first == 0 ? pages.x : pages.y, kv_head) +
          ((values * kPageTokens + share.first_line()) * dim + (inside ? element : 0));
      const uint32_t to = ring_.lines() + first * kLineBytes;
      if (whole) {
#pragma unroll
        for (int line = 0; line < kPageTokens; line += kStride)
          CopyAsync(to + share.Offset(line), from + line * kDim);
        continue;
      }
      const unsigned count = inside ? end - begin : 0;
#pragma unroll 2
      for (int line = 0; line < kPageTokens; line += kStride, from += kStride * dim) {
        CopyAsyncOrZero(to + share.Offset(line), from,
                        static_cast<unsigned>(first + line + share.first_line() - begin) < count);
      }
    }
    if (thread() == 0) ring_.full().Arrive();
    if constexpr (kIsFp8<Element>) {
      CommitCopies();
      WidenPrevious<1>();
      previous_is_narrow_ = true;
    } else {
      ring_.full().ArriveAfterCopies();
    }
    ring_.Advance();
  }

  // Completes the previous stage if it still holds FP8. kNewer groups of copies follow its own.
  template <int kNewer>
  __device__ void WidenPrevious() {
    if (!kIsFp8<Element> || !previous_is_narrow_) return;
    previous_is_narrow_ = false;
    AwaitCopiesBut<kNewer>();
    const StageRing<kDim> stage = ring_.Previous();
    const auto widened = [](uint32_t first, uint32_t second) {
      const auto pair = [](uint32_t word, int at) {
        const uint32_t tiny = TinyE4M3Pair(word, at, at + 1);
        return kStaysTiny<kDim, Element> ? tiny : ScaledPair(tiny, 0x1p120f);
      };
      return uint4{pair(first, 0), pair(first, 2), pair(second, 0), pair(second, 2)};
    };
    const KeyShare share{thread()};
    constexpr int kBatch = kDim <= 128 ? 4 : 2;  // This many loads are in flight together.
    const bool second = share.takes_second();
#pragma unroll 1
    for (int first = 0; first < kKeys; first += kBatch * KeyShare::kStride) {
      const uint32_t at = stage.lines() + share.Offset(0) + first * kLineBytes;
      uint32_t bytes[kBatch][4];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        LoadShared<4>(bytes[i], at + i * KeyShare::kStride * kLineBytes);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const uint32_t* b = bytes[i];
        const int skipped = i * KeyShare::kStride * kLineBytes;
        StoreShared(at + skipped, widened(second ? b[2] : b[0], second ? b[3] : b[1]));
        StoreShared((at ^ 16) + skipped, widened(second ? b[0] : b[2], second ? b[1] : b[3]));
      }
    }
    stage.full().Arrive();
  }

  const Attention& a_;
  StageRing<kDim> ring_;
  bool previous_is_narrow_ = false;
};

}  // namespace nibble::cuda
