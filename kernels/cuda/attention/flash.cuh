// The online softmax that both attention kernels use. kDim is the head size, padded with zeros.
#pragma once

#include <type_traits>

#include "base/math.h"
#include "kernels/cuda/arch/ptx.cuh"
#include "kernels/cuda/attention/attention.h"

namespace nibble::cuda {

// Keys or values in shared memory: a row for each, its 16-byte chunks swizzled by the row.
template <int kDim>
__device__ __forceinline__ uint32_t ChunkOffset(int row, int chunk) {
  return row * kDim * 2 + (chunk ^ row % 8) * 16;
}

// A warp's registers hold only so much of a head's output. Wider heads are cut into slices, each of
// which computes all the scores again.
template <int kDim>
inline constexpr int kSliceDim = kDim <= 256 ? kDim : 128;
// Of kKeys keys and, after them, one slice of their values.
template <int kDim, int kKeys>
inline constexpr int kKeyValueBytes = kKeys*(kDim + kSliceDim<kDim>)*2;

// Starts copying kKeys rows. Those outside [begin, end), and the elements from `width` on, become
// zeros: the cache may hold NaN there, which no mask would remove.
template <int kDim, int kKeys, int kThreads, Reuse kReuse>
__device__ __forceinline__ void CopyRows(uint32_t to, const Bf16* from, int pitch, int width,
                                         int begin, int end) {
  constexpr int kChunks = kDim / 8, kAcross = kChunks < kThreads ? kChunks : kThreads;
  const int thread = threadIdx.x % kThreads;
  if (kDim <= 128 && pitch == kDim && begin <= 0 &&
      end >= kKeys) {  // The usual case needs no arithmetic.
#pragma unroll
    for (int i = 0; i < kKeys; i += kThreads / kAcross) {
      CopyAsync<kReuse>(to + ChunkOffset<kDim>(i + thread / kAcross, thread % kAcross),
                        from + i * kDim + thread * 8);
    }
    return;
  }
#pragma unroll
  for (int skipped = 0; skipped < kChunks; skipped += kAcross) {
    const int chunk = skipped + thread % kAcross;
    const Bf16* next = from + (chunk * 8 < width ? chunk * 8 : 0) + thread / kAcross * pitch;
#pragma unroll
    for (int i = 0; i < kKeys; i += kThreads / kAcross, next += kThreads / kAcross * pitch) {
      const int row = i + thread / kAcross;
      CopyAsyncOrZero<kReuse>(to + ChunkOffset<kDim>(row, chunk), next,
                              chunk * 8 < width && row >= begin && row < end);
    }
  }
}

// From position `first` of a page. Only the positions in [begin, end) are read.
template <int kDim, int kKeys, int kThreads, Reuse kReuse = Reuse::kLikely>
__device__ __forceinline__ void CopyKeysAndValues(uint32_t to, const CacheView& cache, int page,
                                                  int head, int slice, int first, int begin,
                                                  int end) {
  constexpr int kSlice = kSliceDim<kDim>;
  const int dim = cache.head_dim;
  const Bf16* keys = cache.Keys(page, head) + first % kPageTokens * dim;
  CopyRows<kDim, kKeys, kThreads, kReuse>(to, keys, dim, dim, begin - first, end - first);
  CopyRows<kSlice, kKeys, kThreads, kReuse>(to + kKeys * kDim * 2,
                                            keys + cache.values_offset() + slice * kSlice, dim,
                                            dim - slice * kSlice, begin - first, end - first);
}

template <int kDim>
__host__ __device__ int SliceCount(const Attention& a) {
  return kSliceDim<kDim> == kDim ? 1 : CeilDiv(a.cache.head_dim, kSliceDim<kDim>);
}

__device__ __forceinline__ int FirstVisible(const Attention& a, int position) {
  return a.window > 0 ? max(0, position - a.window + 1) : 0;
}

// Finite, so that the difference of two is never NaN.
inline constexpr float kNoScore = -1e30f;

// One warp's 16 queries. Lane 4g + t works on query g (index 0) and query g + 8 (index 1).
template <int kDim, bool kSharedQueries = false>
struct Flash {
  static constexpr int kSlice = kSliceDim<kDim>;

  uint32_t q[kSharedQueries ? 2 : kDim / 16][4];
  uint32_t shared_q;                     // With kSharedQueries, they are loaded as they are used.
  float out[kSlice / 8][4] = {};         // Not yet divided by the total.
  float best[2] = {kNoScore, kNoScore};  // In units of log 2.
  float share[2] = {};                   // This lane's part of the total weight.

  // A null query is zero.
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

  // From shared memory, with this lane's address for LoadMatrices.
  __device__ __forceinline__ void UseQueriesAt(uint32_t address) {
    shared_q = address;
    if constexpr (!kSharedQueries) {
#pragma unroll
      for (int d = 0; d < kDim / 16; ++d) LoadMatrices(q[d], address + 32 * d);
    }
  }

  // Takes in what CopyKeysAndValues left at `keys`. If `masked`, query i sees only the keys from
  // begin[i] to before end[i], counted from the first of these. With one of `queries`, only query 0
  // is wanted.
  template <int kKeys>
  __device__ __forceinline__ void Attend(uint32_t keys, float scale, bool masked,
                                         const int (&begin)[2], const int (&end)[2],
                                         int queries = 2) {
    const int lane = LaneIndex();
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

    uint32_t weights[kKeys / 16][4] = {};
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      if (query == queries) break;
      float highest = best[query];
#pragma unroll
      for (int n = 0; n < kKeys / 8; ++n) {
        highest = fmaxf(highest, fmaxf(scores[n][2 * query], scores[n][2 * query + 1]));
      }
      highest = LaneMax<4>(highest);
      const float decay = Exp2(best[query] - highest);
      best[query] = highest;
      share[query] *= decay;
#pragma unroll
      for (int i = 0; i < kSlice / 4; ++i) out[i / 2][2 * query + i % 2] *= decay;
#pragma unroll
      for (int n = 0; n < kKeys / 8; ++n) {
        const float first = Exp2(scores[n][2 * query] - highest);
        const float second = Exp2(scores[n][2 * query + 1] - highest);
        share[query] += first + second;
        weights[n / 2][n % 2 * 2 + query] = Pack(first, second);
      }
    }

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

  __device__ __forceinline__ float Total(int query) const { return LaneSum<4>(share[query]); }
};

// Calls `launch` with the padded head size as a std::integral_constant.
template <class Launcher>
cudaError_t WithPaddedDim(int head_dim, Launcher launch) {
  if (head_dim <= 64) return launch(std::integral_constant<int, 64>());
  if (head_dim <= 128) return launch(std::integral_constant<int, 128>());
  if (head_dim <= 256) return launch(std::integral_constant<int, 256>());
  return launch(std::integral_constant<int, 512>());
}

}  // namespace nibble::cuda
