// Copies consecutive keys and their values from a page of the cache to a stage in shared memory,
// with cp.async. A stage holds one row for each key, and then one for each value. A row may be only
// part of a wide head:
//
//   | key 0: kKeyDim elements | key 1 | ... | value 0: kValueDim elements | value 1 | ... |
//
// The 16-byte chunks of each row are swizzled, so that ldmatrix reads the same chunk of eight rows
// without a bank conflict.
#pragma once

#include "kernels/cuda/arch/ptx.cuh"
#include "kernels/cuda/attention/head_dim.cuh"

namespace nibble::cuda {

// The byte offset of a chunk, among swizzled rows of kRowBytes.
template <int kRowBytes>
__device__ __forceinline__ uint32_t ChunkOffset(int row, int chunk) {
  return row * kRowBytes + (chunk ^ (kRowBytes >= 128 ? row % 8 : row / 2 % 4)) * 16;
}

// kThreads threads start copying kKeys rows, which lie `pitch` bytes apart. The rows outside
// [begin, end), and the bytes from `width` on, become zeros. Masking the scores would not be
// enough: the cache may hold NaN there, and a weight of zero times NaN is NaN.
template <int kRowBytes, int kUsualPitch, int kKeys, int kThreads, Reuse kReuse>
__device__ __forceinline__ void CopyRows(uint32_t to, const std::byte* from, int pitch, int width,
                                         int begin, int end) {
  // kAcross threads go along a row, so each instruction copies kThreads / kAcross rows.
  constexpr int kChunks = kRowBytes / 16, kAcross = kChunks < kThreads ? kChunks : kThreads;
  const int thread = threadIdx.x % kThreads;
  // Most stages are whole and unpadded, and need neither predicates nor address arithmetic.
  if (kRowBytes <= 256 && pitch == kUsualPitch && begin <= 0 && end >= kKeys) {
#pragma unroll
    for (int i = 0; i < kKeys; i += kThreads / kAcross) {
      CopyAsync<kReuse>(
          to + ChunkOffset<kRowBytes>(i + thread / kAcross, thread % kAcross),
          from + i * kUsualPitch + (thread / kAcross * kUsualPitch + thread % kAcross * 16));
    }
    return;
  }
#pragma unroll
  for (int skipped = 0; skipped < kChunks; skipped += kAcross) {
    const int chunk = skipped + thread % kAcross;
    const std::byte* next = from + min(chunk * 16, width - 16) + thread / kAcross * pitch;
#pragma unroll
    for (int i = 0; i < kKeys; i += kThreads / kAcross, next += kThreads / kAcross * pitch) {
      const int row = i + thread / kAcross;
      CopyAsyncOrZero<kReuse>(to + ChunkOffset<kRowBytes>(row, chunk), next,
                              chunk * 16 < width && row >= begin && row < end);
    }
  }
}

// A stage of kKeyCount keys, for heads of up to kDim.
template <class CacheElement, int kDim, int kKeyCount, int kKeyElements, int kValueElements>
struct KvStage {
  using Element = CacheElement;
  static constexpr int kKeys = kKeyCount, kKeyDim = kKeyElements, kValueDim = kValueElements;
  static constexpr int kKeyBytes = kKeyDim * sizeof(Element),
                       kValueBytes = kValueDim * sizeof(Element);
  static constexpr int kValuesAt = kKeys * kKeyBytes, kBytes = kValuesAt + kKeys * kValueBytes;

  // Starts filling the stage at `to` with the positions from `first` on, which lie in the cache's
  // page `page_id`. Only those in [begin, end) are read. Its rows are number `part` of the heads'
  // rows of that length.
  template <int kThreads, Reuse kReuse = Reuse::kLikely>
  __device__ __forceinline__ static void Fill(uint32_t to, const CacheView& cache, int page_id,
                                              int kv_head, int part, int first, int begin,
                                              int end) {
    constexpr int kPitch = kDim * sizeof(Element);
    const int pitch = cache.head_dim * sizeof(Element);
    const int key_at = kKeyDim == kDim ? 0 : part * kKeyBytes,
              value_at = kValueDim == kDim ? 0 : part * kValueBytes;
    const auto* keys = reinterpret_cast<const std::byte*>(cache.Keys<Element>(page_id, kv_head)) +
                       first % kPageTokens * pitch;
    CopyRows<kKeyBytes, kPitch, kKeys, kThreads, kReuse>(to, keys + key_at, pitch, pitch - key_at,
                                                         begin - first, end - first);
    CopyRows<kValueBytes, kPitch, kKeys, kThreads, kReuse>(
        to + kValuesAt, keys + kPageTokens * pitch + value_at, pitch, pitch - value_at,
        begin - first, end - first);
  }
};

}  // namespace nibble::cuda
