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
#pragma once

#include "kernels/cuda/attention/kv_stage.cuh"

namespace nibble::cuda {

// The queries are the MMA's 16 rows. Lane 4g + t works on queries g and g + 8, which have the
// indices 0 and 1 in every array of two. With kSharedQueries, the queries stay in shared memory and
// are loaded again for each block of keys, which saves registers.
template <int kDim, bool kSharedQueries = false>
struct OnlineSoftmax {
  static constexpr int kSlice = kSliceDim<kDim>;

  uint32_t q[kSharedQueries ? 2 : kDim / 16][4];
  uint32_t shared_q;                          // This lane's ldmatrix address, with kSharedQueries.
  float out[kSlice / 8][4] = {};              // Each entry is an MMA accumulator of 8 elements.
  float max_score[2] = {kNoScore, kNoScore};  // m, which includes the factor log2(e).
  float lane_total[2] = {};                   // t is the sum of this over a row's four lanes.

  // Loads this lane's two queries from global memory. A null pointer gives a query of zeros.
  __device__ __forceinline__ void LoadQueries(const Bf16* upper, const Bf16* lower, int head_dim) {
#pragma unroll
    for (int i = 0; i < kDim / 4; ++i) q[i / 4][i % 4] = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Bf16* query = half == 0 ? upper : lower;
      if (query == nullptr) continue;
#pragma unroll
      for (int d = 0; d < kDim / 8; ++d) {
        if (8 * d < head_dim)
          q[d / 2][d % 2 * 2 + half] = LoadPair(query + LaneIndex() % 4 * 2 + 8 * d);
      }
    }
  }

  // Takes the queries from shared memory. `address` is this lane's, for LoadMatrices.
  __device__ __forceinline__ void UseQueriesAt(uint32_t address) {
    shared_q = address;
    if constexpr (!kSharedQueries) {
#pragma unroll
      for (int d = 0; d < kDim / 16; ++d) LoadMatrices(q[d], address + 32 * d);
    }
  }

  // Attends to the stage at shared address `keys`. If `masked`, query i sees only the keys in
  // [begin[i], end[i]), counted from the stage's first. If `query_rows` is 1, the softmax skips
  // each lane's second query, because rows 8 to 15 are unused.
  template <int kKeys>
  __device__ __forceinline__ void Attend(uint32_t keys, float scale, bool masked,
                                         const int (&begin)[2], const int (&end)[2],
                                         int query_rows = 2) {
    const int lane = LaneIndex();
    // s = Q K^T, 32 elements of the head and 8 keys at a time.
    float scores[kKeys / 8][4] = {};
#pragma unroll
    for (int d = 0; d < kDim / 32; ++d) {
      if constexpr (kSharedQueries) {
        for (const int half : {0, 1}) LoadMatrices(q[half], shared_q + 64 * d + 32 * half);
      }
      const int first = kSharedQueries ? 0 : 2 * d;
#pragma unroll
      for (int n = 0; n < kKeys / 8; ++n) {
        uint32_t b[4];
        LoadMatrices(b, keys + n * 8 * kDim * 2 + ChunkOffset<kDim>(lane % 8, 4 * d + lane / 8));
        Mma(scores[n], q[first], b[0], b[1]);
        Mma(scores[n], q[first + 1], b[2], b[3]);
      }
    }
    const float log2_scale = scale * kLog2E;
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
      for (int i = 0; i < kSlice / 4; ++i) out[i / 2][2 * query + i % 2] *= rescale;
#pragma unroll
      for (int n = 0; n < kKeys / 8; ++n) {
        const float first = Exp2(scores[n][2 * query] - new_max);
        const float second = Exp2(scores[n][2 * query + 1] - new_max);
        lane_total[query] += first + second;
        weights[n / 2][n % 2 * 2 + query] = Pack(first, second);
      }
    }

    // out += p V, 16 keys and 16 elements of the head at a time.
#pragma unroll
    for (int n = 0; n < kKeys / 16; ++n) {
#pragma unroll
      for (int d = 0; d < kSlice / 16; ++d) {
        uint32_t b[4];
        LoadMatricesTransposed(b, keys + (kKeys * kDim + 16 * n * kSlice) * 2 +
                                      ChunkOffset<kSlice>(lane % 16, 2 * d + lane / 16));
        Mma(out[2 * d], weights[n], b[0], b[1]);
        Mma(out[2 * d + 1], weights[n], b[2], b[3]);
      }
    }
  }

  // Returns t. The whole warp must call this.
  __device__ __forceinline__ float Total(int query) const { return LaneSum<4>(lane_total[query]); }
};

}  // namespace nibble::cuda
