// Copies consecutive keys and their values from a page of the cache to a stage in shared memory,
// with cp.async. A stage holds one row for each key, and then one for the slice of each value:
//
//   | key 0: kDim elements | key 1 | ... | value 0: kSliceDim elements | value 1 | ... |
//
// Within row r, the 16-byte chunk c is stored at chunk c ^ (r % 8). With this swizzle, ldmatrix
// reads the same chunk of eight rows without a bank conflict.
#pragma once

#include "kernels/cuda/arch/ptx.cuh"
#include "kernels/cuda/attention/head_dim.cuh"

namespace nibble::cuda {

// The byte offset of a chunk, among swizzled rows of kDim elements.
template <int kDim>
__device__ __forceinline__ uint32_t ChunkOffset(int row, int chunk) {
  return row * kDim * 2 + (chunk ^ row % 8) * 16;
}

// The size of a stage of kKeys keys.
template <int kDim, int kKeys>
inline constexpr int kKeyValueBytes = kKeys*(kDim + kSliceDim<kDim>)*2;

// kThreads threads start copying kKeys rows, which lie `pitch` elements apart. The rows outside
// [begin, end), and the elements from `width` on, become zeros. Masking the scores would not be
// enough: the cache may hold NaN there, and a weight of zero times NaN is NaN.
template <int kDim, int kKeys, int kThreads, Reuse kReuse>
__device__ __forceinline__ void CopyRows(uint32_t to, const Bf16* from, int pitch, int width,
                                         int begin, int end) {
  // kAcross threads go along a row, so each instruction copies kThreads / kAcross rows.
  constexpr int kChunks = kDim / 8, kAcross = kChunks < kThreads ? kChunks : kThreads;
  const int thread = threadIdx.x % kThreads;
  // Most stages are whole and unpadded, and need neither predicates nor address arithmetic.
  if (kDim <= 128 && pitch == kDim && begin <= 0 && end >= kKeys) {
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

// Starts filling the stage at `to` with the kKeys positions from `first` on, which lie in the
// cache's page `page_id`. Only the positions in [begin, end) are read.
template <int kDim, int kKeys, int kThreads, Reuse kReuse = Reuse::kLikely>
__device__ __forceinline__ void CopyKeysAndValues(uint32_t to, const CacheView& cache, int page_id,
                                                  int kv_head, int slice, int first, int begin,
                                                  int end) {
  constexpr int kSlice = kSliceDim<kDim>;
  const int dim = cache.head_dim;
  const Bf16* keys = cache.Keys(page_id, kv_head) + first % kPageTokens * dim;
  CopyRows<kDim, kKeys, kThreads, kReuse>(to, keys, dim, dim, begin - first, end - first);
  CopyRows<kSlice, kKeys, kThreads, kReuse>(to + kKeys * kDim * 2,
                                            keys + cache.values_offset() + slice * kSlice, dim,
                                            dim - slice * kSlice, begin - first, end - first);
}

}  // namespace nibble::cuda
