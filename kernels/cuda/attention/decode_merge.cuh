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

  // `one_round` says that no block of the grid has a second work item.
  __device__ DecodeMerger(const DecodeLaunch& launch, const Split& split, const HeadSet<kWide>& set,
                          float value_scale, bool one_round)
      : launch_(launch), a_(launch.attention), split_(split), set_(set), value_scale_(value_scale) {
    // If all of the row's items are resident at once, even at one block an SM, each split merges a
    // share of the quads. Otherwise an item must not wait for a later one, which might need its
    // block or its SM, so the row's last split merges them all.
    const bool together = one_round && split.count * launch.sets <= launch.sm_count;
    const bool merges = split.count > 1 && (together || split.index == split.count - 1);
    const unsigned own = together ? CeilDiv<unsigned>(quads(), split.count) : quads();
    first_own_ = Opaque(together ? split.index * own : 0);
    end_own_ = Opaque(merges ? min(first_own_ + own, quads()) : 0);
    team_shift_ = Opaque(min(32 - __clz((split.count - 1) / kBatch), 5));
    split_mailboxes_ = Opaque(Queries() * kHeadMailboxes);
    mailboxes_ = Opaque(launch.mailboxes +
                        (split.first_posted * split_mailboxes_ + set.first_query * kHeadMailboxes));
  }

  // `scratch_of(warp)` is shared memory for kMaxSetHeads * kScratchPitch floats, which only that
  // warp has used until now.
  template <class Softmax, class ScratchOf>
  __device__ void Run(const Softmax& softmax, ScratchOf scratch_of) const {
    MergeWarps(softmax, scratch_of);
    MergeSplits();
    __syncthreads();  // The next item's copies will overwrite the scratch memory.
  }

 private:
  static constexpr int kBatch = 5;  // A lane loads this many splits at once.
  // The floats from one head to the next in scratch memory. The padding avoids bank conflicts.
  static constexpr int kScratchPitch = kPartDim<kDim> + 8;

  __device__ unsigned quads() const { return set_.heads * kQuads; }
  __device__ bool IsPadding(unsigned quad) const { return quad % kQuads * 4 >= a_.cache.head_dim; }
  __device__ int Queries() const { return a_.query_heads * (kWide ? launch_.packed_tokens : 1); }
  // Returns the first of a quad's two mailboxes, for one of this row's splits.
  __device__ float4* Mailbox(unsigned split, unsigned quad) const {
    return mailboxes_ + (split * split_mailboxes_ + 2 * quad);
  }

  // Where a quad's output goes, and what it needs from global memory.
  struct Operands {
    uint2* to = nullptr;
    uint2 gates{};
    float sink = -INFINITY;
  };
  __device__ Operands LoadOperands(unsigned quad) const {
    const Query query = set_.At(launch_, quad / kQuads);
    Operands operands{reinterpret_cast<uint2*>(a_.y + query.Offset(a_)) + quad % kQuads};
    if (a_.gates != nullptr)
      operands.gates = reinterpret_cast<const uint2*>(query.Gates(a_))[quad % kQuads];
    operands.sink = query.Sink(a_);
    return operands;
  }
  __device__ void WriteOutput(const Partial& all, const Operands& operands) const {
    const auto [to, gates, sink] = operands;
    const float inverse = 1 / (all.total + Exp2(sink - all.max_score)) * value_scale_;
    uint2 y = {Pack(all.out.x * inverse, all.out.y * inverse),
               Pack(all.out.z * inverse, all.out.w * inverse)};
    if (a_.gates != nullptr) y = {Gated(y.x, gates.x), Gated(y.y, gates.y)};
    *to = y;
  }

  // Each warp writes its state to shared memory, and then each thread merges whole quads.
  template <class Softmax, class ScratchOf>
  __device__ void MergeWarps(const Softmax& softmax, ScratchOf scratch_of) const {
    __shared__ float2 max_and_total[kDecodeWarps][kMaxSetHeads];
    const int lane = LaneIndex(), warp = threadIdx.x / 32;
    const float totals[] = {softmax.Total(0), softmax.Total(1)};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int head = lane / 4 + 8 * i;
      if (head >= set_.heads) continue;
      if (lane % 4 == 0) max_and_total[warp][head] = {softmax.max_score[i], totals[i]};
      float* to = scratch_of(warp) + head * kScratchPitch;
#pragma unroll
      for (int d = 0; d < kPartDim<kDim> / 8; ++d) {
        *reinterpret_cast<float2*>(to + Softmax::ElementOf(d)) = softmax.Output(i, d);
      }
    }
    __syncthreads();
    const auto merged = [&](unsigned quad) {
      constexpr int kTeams = kDecodeWarps / kParts<kDim>, kPartQuads = kPartDim<kDim> / 4;
      const int head = quad / kQuads;
      Partial parts[kTeams];
#pragma unroll
      for (int team = 0; team < kTeams; ++team) {
        const int owner = team * kParts<kDim> + quad % kQuads / kPartQuads;
        parts[team].out = reinterpret_cast<const float4*>(scratch_of(owner) +
                                                          head * kScratchPitch)[quad % kPartQuads];
        parts[team].max_score = max_and_total[owner][head].x;
        parts[team].total = max_and_total[owner][head].y;
      }
      return Partial::Merged(parts);
    };
    // A thread has the same quad of each head that it takes.
    if (IsPadding(threadIdx.x)) return;
    if (split_.count > 1) {
      // Two quads at a time hide each other's latency. The second may be one that does not exist.
      static_assert(kMaxSetHeads * kQuads % (2 * kDecodeThreads) == 0);
#pragma unroll 1
      for (unsigned first = threadIdx.x; first < quads(); first += 2 * kDecodeThreads) {
        const Partial both[] = {merged(first), merged(first + kDecodeThreads)};
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const unsigned quad = first + i * kDecodeThreads;
          if (quad >= quads()) break;
          Post(Mailbox(split_.index, quad), both[i].out);
          Post(Mailbox(split_.index, quad) + 1, {both[i].max_score, both[i].total, 0, 0});
        }
      }
    } else {
#pragma unroll 1
      for (unsigned quad = threadIdx.x; quad < quads(); quad += kDecodeThreads) {
        const Operands operands = LoadOperands(quad);
        WriteOutput(merged(quad), operands);
      }
    }
  }

  // Merges the row's splits for this block's own quads, and writes their output. Each quad gets a
  // team of `lanes` lanes, which is a power of two. Lane l collects and merges splits l, l + lanes
  // and so on, kBatch at a time, and a butterfly of shuffles then merges the team. That order
  // depends on the number of splits alone, and not on which block merges.
  __device__ void MergeSplits() const {
    const int lanes = 1 << team_shift_, lane = threadIdx.x & (lanes - 1);
    for (unsigned first = first_own_; first < end_own_; first += kDecodeThreads >> team_shift_) {
      const unsigned quad = first + (threadIdx.x >> team_shift_);
      const bool has_quad = quad < end_own_ && !IsPadding(quad);
      const Operands operands = has_quad ? LoadOperands(quad) : Operands{};
      Partial all;
      for (int split = lane; has_quad && split < split_.count; split += kBatch * lanes) {
        // Mail i is mailbox i % 2 of the batch's split i / 2.
        const auto wanted = [&](int i) { return split + i / 2 * lanes < split_.count; };
        float4* const box = Mailbox(split, quad);
        float4 mail[2 * kBatch];
        Collect(mail, wanted,
                [&](int i) { return box + (i / 2 * lanes * split_mailboxes_ + i % 2); });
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
      if (has_quad && lane == 0) WriteOutput(all, operands);
    }
  }

  const DecodeLaunch& launch_;
  const Attention& a_;
  const Split& split_;
  const HeadSet<kWide>& set_;
  const float value_scale_;
  unsigned first_own_, end_own_;  // The quads whose splits this block merges.
  int team_shift_;                // The log2 of the lanes that merge one quad's splits.
  unsigned split_mailboxes_;      // The mailboxes from one split to the next.
  float4* mailboxes_;             // Those of the set's first quad in the row's first split.
};

}  // namespace nibble::cuda
