// The shared memory of the wgmma attention kernel:
//
//   | stage 0 | stage 1 | ... | resident queries | RingControl |
//
// A stage holds lines of bf16: queries, keys or values. It is cut into parts of 64 elements a line,
// which is what wgmma's 128-byte swizzle spans:
//
//   stage:  | part 0: elements 0-63 of each line | part 1: elements 64-127 of each line | ...
//
// Chunk c of line l, of 16 bytes, is stored at chunk c ^ (l % 8) of that line.
#pragma once

#include "kernels/cuda/arch/sm90.cuh"
#include "kernels/cuda/attention/head_dim.cuh"

namespace nibble::cuda {

constexpr int kTileQueries = 128, kMaxStages = 7, kLineBytes = 128;

// How the kernel for heads of kDim divides its work.
template <int kDim>
struct TileShape {
  // The keys of a step. Steps are aligned to absolute positions, so a token's bits do not depend on
  // how its prompt was cut into chunks.
  static constexpr int kKeys = kDim <= 128 ? 128 : 64;
  // A stage has this many elements of each key or value, and a tile as many of its output. So a
  // head of 512 takes two stages for a step's keys, and two tiles, which both compute the scores.
  static constexpr int kSlice = kDim < 256 ? kDim : 256, kSlices = kDim / kSlice;
  // This many elements of a query pass through a stage into registers. The rest stay resident in
  // shared memory, where they take the place of stages.
  static constexpr int kHeld = kDim < 128 ? kDim : 128, kResident = kDim - kHeld;
  // Whether a step's scores are computed before the previous step's output.
  static constexpr bool kScoresLead = kDim <= 128;
  static constexpr int kStageBytes = kKeys * kSlice * sizeof(Bf16);
  static constexpr int kStages = kMaxStages - kResident / kHeld;
  static constexpr int kControlAt = kMaxStages * kStageBytes;
  static constexpr int kKeyPartBytes = kKeys * kLineBytes,
                       kQueryPartBytes = kTileQueries * kLineBytes;
};

// Whether FP8 stays 2^120 times too small in a stage, which spares the producer a quarter of its
// work. The consumers then lift their queries and weights as OnlineSoftmax does, which they can
// only where no query is resident.
template <int kDim, class Element>
constexpr bool kStaysTiny = kIsFp8<Element>&& TileShape<kDim>::kResident == 0;

// kTileQueries queries of one row that share a KV head (GQA), and so one read of its keys and
// values. A row's queries of a KV head are numbered as token * group size + head within the group.
struct alignas(16) QueryTile {
  AttentionRow row;  // A row of no tokens tells the consumers to stop.
  int first_query, kv_head, slice;
  int begin, end;  // The range of positions that any of its queries sees.
};

struct RingControl {
  QueryTile tiles[kMaxStages];                   // An entry is valid while its stage holds queries.
  QueryTile warp_tiles[8];                       // Each consumer warp's copy of its current one.
  uint64_t full[kMaxStages], empty[kMaxStages];  // mbarriers
  uint64_t resident_empty;                       // Its phase ends once for each tile.
  int next_items[2];  // One producer thread tells the others, through each entry in turn.
};

// One thread's position in the ring. A tile takes a stage for its queries, and then stages for its
// keys and values in the order in which the consumers need them: K0, V0, K1, V1 and so on or, with
// kScoresLead, K0, K1, V0, K2, V1.
template <int kDim>
class StageRing {
  using Shape = TileShape<kDim>;

 public:
  __device__ explicit StageRing(std::byte* shared) : shared_(shared) {}

  __device__ RingControl& control() const {
    return reinterpret_cast<RingControl&>(shared_[Shape::kControlAt]);
  }
  // The shift gives 0. It keeps ptxas from holding a descriptor for each wgmma throughout a loop.
  __device__ uint32_t resident() const {
    return SharedAddress(shared_) + Shape::kStages * Shape::kStageBytes + (stage_ >> 8 << 4);
  }
  __device__ Mbarrier resident_empty() const { return {SharedAddress(&control().resident_empty)}; }

  __device__ QueryTile& tile() const { return control().tiles[stage_]; }
  __device__ uint32_t lines() const { return SharedAddress(shared_) + stage_ * Shape::kStageBytes; }
  __device__ Mbarrier full() const { return {SharedAddress(&control().full[stage_])}; }
  __device__ Mbarrier empty() const { return {SharedAddress(&control().empty[stage_])}; }
  __device__ void AwaitFull() const { full().Wait(parity_); }
  __device__ void AwaitEmpty() const { empty().Wait(parity_ ^ 1); }
  __device__ bool IsEmpty() const { return empty().HasEnded(parity_ ^ 1); }
  __device__ void Advance() {
    const bool wraps = ++stage_ == Shape::kStages;
    stage_ = wraps ? 0 : stage_;
    parity_ ^= wraps;
  }
  // The position one stage back, which has the right addresses but not the right parity.
  __device__ StageRing Previous() const {
    StageRing ring = *this;
    ring.stage_ = (stage_ == 0 ? Shape::kStages : stage_) - 1;
    return ring;
  }

 private:
  std::byte* const shared_;
  int stage_ = 0, parity_ = 0;
};

// The query heads that share a KV head.
NIBBLE_HD int GqaGroupSize(const Attention& a) { return a.query_heads / a.cache.kv_heads; }

}  // namespace nibble::cuda
