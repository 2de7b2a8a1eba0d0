// How decode attention turns the warps' online softmaxes into the output, in two steps:
//
// 1. A block merges its four warps through shared memory. If its row has one split, that is the
//    output.
// 2. Otherwise it posts the result to mailboxes in global memory, and blocks of the same launch
//    collect and merge the row's splits. There is no second kernel.
//
// The unit of both steps is a quad, which is four consecutive elements of one head's output. A
// quad's Partial takes two mailboxes: one for its output, and one for its maximum and total. They
// are laid out as [split][query][quad][2].
#pragma once

#include "kernels/cuda/arch/formulas.cuh"
#include "kernels/cuda/arch/mailbox.cuh"
#include "kernels/cuda/attention/decode_splits.cuh"

namespace nibble::cuda {

constexpr int kDecodeWarps = 4, kDecodeThreads = 32 * kDecodeWarps;
constexpr int kMaxSetHeads = 16;  // The rows of an MMA.

// A warp takes up to 128 elements of a head, which are a part. The warps that have the other parts
// of the same keys are its team, and follow each other.
template <int kDim>
constexpr int kPartDim = kDim < 128 ? kDim : 128;
template <int kDim>
constexpr int kParts = kDim / kPartDim<kDim>;

// The queries that a block computes together: up to kMaxSetHeads that share a KV head. A KV head's
// queries are numbered by the WorkRow's token, and then by head. For one token, most models have
// one set for each KV head.
template <bool kWide>
struct HeadSet {
  __device__ HeadSet(const DecodeLaunch& launch, const WorkRow& row, int set)
      : kv_head(set / launch.sets_per_kv_head), first_token(row.first_token) {
    skipped = (set - kv_head * launch.sets_per_kv_head) * kMaxSetHeads;
    first_query = kv_head * launch.gqa_group * (kWide ? launch.packed_tokens : 1) + skipped;
    heads = min(kMaxSetHeads, launch.gqa_group * (kWide ? row.tokens : 1) - skipped);
  }

  // The token of the WorkRow that one of its queries belongs to.
  __device__ int TokenOf(const DecodeLaunch& launch, int query) const {
    return kWide ? (skipped + query) / launch.gqa_group : 0;
  }
  __device__ Query At(const DecodeLaunch& launch, int query) const {
    const int token = TokenOf(launch, query);
    return {first_token + token,
            kWide ? (kv_head - token) * launch.gqa_group + skipped + query : first_query + query};
  }

  int kv_head, first_token;
  int skipped;      // The queries of its KV head that earlier sets have.
  int first_query;  // Its first, among the WorkRow's of all KV heads. For one token that is a head.
  int heads;        // Its number of queries, which is not positive if it has only padding.
};

// The online softmax's state for one quad, over some of the keys.
struct Partial {
  float4 out{};  // It has not been divided by the total.
  float max_score = kNoScore, total = 0;

  // The state over all the parts' keys: each part is rescaled to their common maximum, and added.
  template <int kCount>
  __device__ static Partial Merged(const Partial (&parts)[kCount]) {
    Partial all;
#pragma unroll
    for (const Partial& part : parts) all.max_score = fmaxf(all.max_score, part.max_score);
#pragma unroll
    for (const Partial& part : parts) {
      const float weight = Exp2(part.max_score - all.max_score);
      all.out = AddWeighted(all.out, weight, part.out);
      all.total = fmaf(part.total, weight, all.total);
    }
    return all;
  }
};

// Finishes one work item. All the block's threads use it together. Its quads are numbered through
// the set's heads, as head * kQuads + quad within the head.
template <int kDim, bool kWide>
class DecodeMerger {
 public:
  static constexpr int kQuads = kDim / 4;
  static constexpr int kHeadMailboxes = 2 * kQuads;

  __device__ DecodeMerger(const DecodeLaunch& launch, const Split& split, const HeadSet<kWide>& set,
                          float value_scale)
      : launch_(launch),
        a_(launch.attention),
        split_(split),
        set_(set),
        value_scale_(value_scale) {}

  // `scratch_of(warp)` is shared memory for kMaxSetHeads * kPartDim floats, which only that warp
  // has used until now. `one_round` says that no block of the grid has a second work item.
  template <class Softmax, class ScratchOf>
  __device__ void Run(const Softmax& softmax, ScratchOf scratch_of, bool one_round) const {
    MergeWarps(softmax, scratch_of);
    // If all of the row's items are resident at once, even at one block an SM, each split merges a
    // share of the quads. Otherwise an item must not wait for a later one, which might need its
    // block or its SM, so the row's last split merges them all.
    const bool together = one_round && split_.count * launch_.sets <= launch_.sm_count;
    if (split_.count > 1 && (together || split_.index == split_.count - 1)) {
      MergeSplits(together ? split_.index : 0, together ? split_.count : 1);
    }
    __syncthreads();  // The next item's copies will overwrite the scratch memory.
  }

 private:
  // False for the quads of a head's padding.
  __device__ bool HasQuad(int quad) const {
    return quad < set_.heads * kQuads && quad % kQuads * 4 < a_.cache.head_dim;
  }
  __device__ int Queries() const { return a_.query_heads * (kWide ? launch_.packed_tokens : 1); }
  __device__ int SplitMailboxes() const { return Queries() * kHeadMailboxes; }
  // Returns the first of a quad's two mailboxes, for one of this row's splits.
  __device__ float4* Mailbox(int split, int quad) const {
    return launch_.mailboxes + ((split_.first_posted + split) * SplitMailboxes() +
                                set_.first_query * kHeadMailboxes + 2 * quad);
  }

  // What a quad's output needs from global memory.
  struct Operands {
    uint2 gates{};
    float sink = -INFINITY;
  };
  __device__ Operands LoadOperands(int quad) const {
    if (a_.gates == nullptr && a_.sinks == nullptr) return {};
    const Query query = set_.At(launch_, quad / kQuads);
    return {a_.gates != nullptr ? reinterpret_cast<const uint2*>(query.Gates(a_))[quad % kQuads]
                                : uint2{},
            query.Sink(a_)};
  }
  __device__ void WriteOutput(int quad, const Partial& all, const Operands& operands) const {
    const auto [gates, sink] = operands;
    const float inverse = 1 / (all.total + Exp2(sink - all.max_score)) * value_scale_;
    uint2 y = {Pack(all.out.x * inverse, all.out.y * inverse),
               Pack(all.out.z * inverse, all.out.w * inverse)};
    if (a_.gates != nullptr) y = {Gated(y.x, gates.x), Gated(y.y, gates.y)};
    reinterpret_cast<uint2*>(a_.y + set_.At(launch_, quad / kQuads).Offset(a_))[quad % kQuads] = y;
  }

  // Each warp writes its state to shared memory, and then each thread merges whole quads.
  template <class Softmax, class ScratchOf>
  __device__ void MergeWarps(const Softmax& softmax, ScratchOf scratch_of) const {
    __shared__ float2 max_and_total[kDecodeWarps][kMaxSetHeads];
    const int lane = LaneIndex(), warp = threadIdx.x / 32;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int head = lane / 4 + 8 * i;
      const float total = softmax.Total(i);
      if (head >= set_.heads) continue;
      if (lane % 4 == 0) max_and_total[warp][head] = {softmax.max_score[i], total};
      float* to = scratch_of(warp) + head * kPartDim<kDim>;
#pragma unroll
      for (int d = 0; d < kPartDim<kDim> / 8; ++d) {
        *reinterpret_cast<float2*>(to + Softmax::ElementOf(d)) = softmax.Output(i, d);
      }
    }
    __syncthreads();
    for (int quad = threadIdx.x; quad < set_.heads * kQuads; quad += kDecodeThreads) {
      if (!HasQuad(quad)) continue;
      constexpr int kTeams = kDecodeWarps / kParts<kDim>, kPartQuads = kPartDim<kDim> / 4;
      const int head = quad / kQuads;
      Partial parts[kTeams];
#pragma unroll
      for (int team = 0; team < kTeams; ++team) {
        const int owner = team * kParts<kDim> + quad % kQuads / kPartQuads;
        parts[team].out = reinterpret_cast<const float4*>(
            scratch_of(owner))[head * kPartQuads + quad % kPartQuads];
        parts[team].max_score = max_and_total[owner][head].x;
        parts[team].total = max_and_total[owner][head].y;
      }
      const Partial all = Partial::Merged(parts);
      if (split_.count == 1) {
        WriteOutput(quad, all, LoadOperands(quad));
      } else {
        Post(Mailbox(split_.index, quad), all.out);
        Post(Mailbox(split_.index, quad) + 1, {all.max_score, all.total, 0, 0});
      }
    }
  }

  // Merges the row's splits and writes the output. This block is number `merger` of the `mergers`
  // that divide the quads among them. Each quad gets a team of `lanes` lanes, which is a power of
  // two. Lane l collects and merges splits l, l + lanes and so on, kBatch at a time, and a
  // butterfly of shuffles then merges the team. That order depends on the number of splits alone,
  // and not on which block merges.
  __device__ void MergeSplits(int merger, int mergers) const {
    constexpr int kBatch = 5;  // A lane loads this many splits at once.
    int shift = 0;
    while (shift < 5 && kBatch << shift < split_.count) ++shift;
    const int lanes = 1 << shift, lane = threadIdx.x & (lanes - 1);
    const int own_quads = CeilDiv(set_.heads * kQuads, mergers);
    for (int first = 0; first < own_quads; first += kDecodeThreads >> shift) {
      const int within = first + (threadIdx.x >> shift), quad = merger * own_quads + within;
      const bool has_quad = within < own_quads && HasQuad(quad);
      const Operands operands = has_quad ? LoadOperands(quad) : Operands{};
      Partial all;
      for (int split = lane; has_quad && split < split_.count; split += kBatch * lanes) {
        // Mail i is mailbox i % 2 of the batch's split i / 2.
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
        all = Partial::Merged(parts);
      }
#pragma unroll 1
      for (int step = 1; step < lanes; step *= 2) {
        const auto take = [&](float value) { return __shfl_xor_sync(kAllLanes, value, step); };
        const Partial other{{take(all.out.x), take(all.out.y), take(all.out.z), take(all.out.w)},
                            take(all.max_score),
                            take(all.total)};
        all = Partial::Merged({all, other});
      }
      if (has_quad && lane == 0) WriteOutput(quad, all, operands);
    }
  }

  const DecodeLaunch& launch_;
  const Attention& a_;
  const Split& split_;
  const HeadSet<kWide>& set_;
  const float value_scale_;
};

}  // namespace nibble::cuda
