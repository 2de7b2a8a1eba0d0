// The inner loop of FlashAttention on mma.sync, which the decode kernel and the sm80 prefill kernel
// share. One warp takes 16 queries through the keys, a block of keys at a time. For each query it
// keeps the running maximum m of its scores, the total t of its weights, and its unnormalized
// output:
//
//   s = Q K^T * scale * log2(e)      by MMA; masked scores become minus infinity
//   m' = max(m, max(s))              p = 2^(s - m')
//   t = t * 2^(m - m') + sum(p)      out = out * 2^(m - m') + p V      by MMA, with p in bf16
//
// The result is out / t. An MMA's accumulator has the layout of its A operand, so p never leaves
// the registers.
//
// An FP8 stage is widened to bf16 in registers, 2^120 times too small (TinyE4M3Pair). The queries
// and p are made 2^60 times larger, which keeps the sums well inside fp32's range, and the scales
// make up the rest. ldmatrix gives a lane four neighbouring bytes where an MMA expects two pairs
// that lie 8 apart, so the lanes own other elements of the queries and the output: see ElementOf.
#pragma once

#include "kernels/cuda/arch/fp8.cuh"
#include "kernels/cuda/attention/kv_stage.cuh"

namespace nibble::cuda {

// The queries are the MMA's 16 rows. Lane 4g + t works on queries g and g + 8, which have the
// indices 0 and 1 in every array of two.
//
// The kFolded form, for FP8, has only queries 0 to 7. Rows 8 to 15 of its output hold the odd
// elements of the same queries, which halves its registers.
template <class Stage, bool kFolded = false>
struct OnlineSoftmax {
  static constexpr int kKeys = Stage::kKeys, kKeyDim = Stage::kKeyDim, kValueDim = Stage::kValueDim;
  static constexpr bool kFp8 = kIsFp8<typename Stage::Element>;
  static constexpr float kLift = kFp8 ? 0x1p60f : 1;
  using Scores = float[kKeys / 8][4];

  uint32_t q[kKeyDim / 16][4];
  // Each entry is an MMA accumulator of 8 elements or, folded, of 16.
  float out[kValueDim / (kFolded ? 16 : 8)][4] = {};
  float max_score[2] = {kNoScore, kNoScore};  // m, which includes the factor log2(e).
  float lane_total[2] = {};                   // t is the sum of this over a row's four lanes.

  // The first element of this lane's pair `d`, in a query and in the output.
  __device__ static int ElementOf(int d) {
    const int t = LaneIndex() % 4;
    return kFp8 ? d / 2 * 16 + 4 * t + d % 2 * 2 : 8 * d + 2 * t;
  }

  // Loads the first `width` elements of this lane's two queries. A null pointer gives zeros.
  __device__ __forceinline__ void LoadQueries(const Bf16* upper, const Bf16* lower, int width) {
#pragma unroll
    for (int i = 0; i < kKeyDim / 4; ++i) q[i / 4][i % 4] = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Bf16* query = half == 0 ? upper : lower;
      if (query == nullptr) continue;
#pragma unroll
      for (int d = 0; d < kKeyDim / 8; ++d) {
        if (8 * d < width) q[d / 2][d % 2 * 2 + half] = LoadPair(query + ElementOf(d));
      }
    }
  }
  // Loads all 16 queries from shared memory, where they lie `pitch` elements apart.
  __device__ __forceinline__ void LoadSharedQueries(const Bf16* first, int pitch) {
    const int lane = LaneIndex();
    if constexpr (kFp8) {
      const uint32_t address = SharedAddress(first + lane / 4 * pitch + ElementOf(0));
#pragma unroll
      for (int i = 0; i < kKeyDim / 8; ++i) {
        uint32_t pairs[2];
        LoadShared<2>(pairs, address + (i % 2 * 8 * pitch + i / 2 * 16) * sizeof(Bf16));
        q[i / 2][i % 2] = pairs[0];
        q[i / 2][i % 2 + 2] = pairs[1];
      }
    } else {
      const uint32_t address = SharedAddress(first + lane % 16 * pitch + lane / 16 * 8);
#pragma unroll
      for (int d = 0; d < kKeyDim / 16; ++d) LoadMatrices(q[d], address + 32 * d);
    }
  }
  // This must follow either way of loading the queries.
  __device__ __forceinline__ void LiftQueries() {
#pragma unroll
    for (int i = 0; kFp8 && i < kKeyDim / 4; ++i)
      q[i / 4][i % 4] = ScaledPair(q[i / 4][i % 4], kLift);
  }

  // Adds Q K^T for the stage at this shared address, 64 bytes of 8 keys at a time.
  __device__ __forceinline__ void Score(uint32_t stage, Scores& scores) const {
    const int lane = LaneIndex();
#pragma unroll
    for (int d = 0; d < Stage::kKeyBytes / 64; ++d) {
#pragma unroll
      for (int n = 0; n < kKeys / 8; ++n) {
        uint32_t b[4];
        LoadMatrices(b, stage + n * 8 * Stage::kKeyBytes +
                            ChunkOffset<Stage::kKeyBytes>(lane % 8, 4 * d + lane / 8));
        if constexpr (kFp8) {
#pragma unroll
          for (int i = 0; i < 4; ++i)
            Mma(scores[n], q[4 * d + i], TinyE4M3Pair(b[i], 0, 1), TinyE4M3Pair(b[i], 2, 3));
        } else {
          Mma(scores[n], q[2 * d], b[0], b[1]);
          Mma(scores[n], q[2 * d + 1], b[2], b[3]);
        }
      }
    }
  }

  // Attends to the stage whose scores these are. If `masked`, query i sees only the keys in
  // [begin[i], end[i]), counted from the stage's first. If `query_rows` is 1, the softmax skips
  // each lane's second query, because rows 8 to 15 are unused.
  __device__ __forceinline__ void Attend(uint32_t stage, Scores& scores, float scale, bool masked,
                                         const int (&begin)[2], const int (&end)[2],
                                         int query_rows = 2) {
    const int lane = LaneIndex();
    const float log2_scale = scale * (kLog2E * kLift);
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) scores[i / 4][i % 4] *= log2_scale;
    if (masked) {
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        const int key = i / 4 * 8 + lane % 4 * 2 + i % 2, query = i / 2 % 2;
        if (key < begin[query] || key >= end[query]) scores[i / 4][i % 4] = -INFINITY;
      }
    }

    // The softmax step, which leaves p in `weights` as the next MMA's A operand.
    uint32_t weights[kKeys / 16][4] = {};
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      if (query == query_rows) break;
      float new_max = max_score[query];
#pragma unroll
      for (int n = 0; n < kKeys / 8; ++n) {
        new_max = fmaxf(new_max, fmaxf(scores[n][2 * query], scores[n][2 * query + 1]));
      }
      new_max = LaneMax<4>(new_max);
      const float rescale = Exp2(max_score[query] - new_max);
      max_score[query] = new_max;
      lane_total[query] *= rescale;
#pragma unroll
      for (int i = 0; i < kValueDim / 4; ++i)
        (kFolded ? out[i / 4][i % 4] : out[i / 2][2 * query + i % 2]) *= rescale;
#pragma unroll
      for (int n = 0; n < kKeys / 8; ++n) {
        const float first = Exp2(scores[n][2 * query] - new_max);
        const float second = Exp2(scores[n][2 * query + 1] - new_max);
        lane_total[query] += first + second;
        weights[n / 2][n % 2 * 2 + query] = Pack(first * kLift, second * kLift);
      }
    }

    // out += p V, 32 bytes of 16 values at a time.
#pragma unroll
    for (int n = 0; n < kKeys / 16; ++n) {
#pragma unroll
      for (int d = 0; d < Stage::kValueBytes / 32; ++d) {
        uint32_t b[4];
        LoadMatricesTransposed(b,
                               stage + Stage::kValuesAt + 16 * n * Stage::kValueBytes +
                                   ChunkOffset<Stage::kValueBytes>(lane % 16, 2 * d + lane / 16));
        if constexpr (kFp8) {
          // A word has two neighbouring elements of two values. Even and odd elements get an MMA
          // each.
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const uint32_t(&p)[4] = weights[n];
            const uint32_t in_lower_rows[4] = {0, p[0], 0, p[2]};
            Mma(out[(4 * d + i) >> kFolded], kFolded && i % 2 ? in_lower_rows : p,
                TinyE4M3Pair(b[i / 2 * 2], i % 2, i % 2 + 2),
                TinyE4M3Pair(b[i / 2 * 2 + 1], i % 2, i % 2 + 2));
          }
        } else {
          Mma(out[2 * d], weights[n], b[0], b[1]);
          Mma(out[2 * d + 1], weights[n], b[2], b[3]);
        }
      }
    }
  }

  // Returns this lane's pair `d` of a query's output, which is yet to be divided by t.
  __device__ __forceinline__ float2 Output(int query, int d) const {
    if constexpr (!kFp8) return {out[d][2 * query], out[d][2 * query + 1]};
    if constexpr (kFolded) return {out[d / 2][d % 2] * kLift, out[d / 2][2 + d % 2] * kLift};
    return {out[d & ~1][2 * query + d % 2] * kLift, out[d | 1][2 * query + d % 2] * kLift};
  }

  // Returns t. The whole warp must call this.
  __device__ __forceinline__ float Total(int query) const { return LaneSum<4>(lane_total[query]); }
};

}  // namespace nibble::cuda
