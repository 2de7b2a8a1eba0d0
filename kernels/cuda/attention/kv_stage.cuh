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

// How kThreads threads share the copying of kKeys rows. kAcross of them go along a row, so each
// instruction copies kDown rows.
template <int kRowBytes, int kKeys, int kThreads, Reuse kReuse>
struct RowCopier {
  static constexpr int kChunks = kRowBytes / 16, kAcross = kChunks < kThreads ? kChunks : kThreads;
  static constexpr int kDown = kThreads / kAcross;

  __device__ static unsigned first_row() { return threadIdx.x % kThreads / kAcross; }
  __device__ static unsigned first_chunk() { return threadIdx.x % kAcross; }

  // Most stages are whole and unpadded, and need neither predicates nor address arithmetic.
  template <int kPitch>
  __device__ __forceinline__ static void CopyWhole(uint32_t to, const std::byte* from) {
    from += first_row() * kPitch + first_chunk() * 16;
#pragma unroll
    for (int skipped = 0; skipped < kChunks; skipped += kAcross) {
#pragma unroll
      for (int i = 0; i < kKeys; i += kDown) {
        CopyAsync<kReuse>(to + i / 8 * 8 * kRowBytes +
                              ChunkOffset<kRowBytes>(i % 8 + first_row(), skipped + first_chunk()),
                          from + (i * kPitch + skipped * 16));
      }
    }
  }

  // The rows outside [begin, end), and the bytes from `width` on, become zeros. Masking the scores
  // would not be enough: the cache may hold NaN there, and a weight of zero times NaN is NaN.
  __device__ __forceinline__ static void Copy(uint32_t to, const std::byte* from, int pitch,
                                              int width, int begin, int end) {
#pragma unroll
    for (int skipped = 0; skipped < kChunks; skipped += kAcross) {
      const int chunk = skipped + first_chunk();
      const std::byte* next = from + min(chunk * 16, width - 16) + first_row() * pitch;
#pragma unroll
      for (int i = 0; i < kKeys; i += kDown, next += kDown * pitch) {
        const int row = i + first_row();
        CopyAsyncOrZero<kReuse>(to + ChunkOffset<kRowBytes>(row, chunk), next,
                                chunk * 16 < width && row >= begin && row < end);
      }
    }
  }
};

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
    const unsigned page_of_head = page_id * cache.kv_heads + kv_head,
                   row = static_cast<unsigned>(first) % kPageTokens;
    const auto keys = [&](unsigned bytes) {
      return static_cast<const std::byte*>(cache.data) +
             uint64_t{page_of_head} * (2 * kPageTokens * bytes) + row * bytes;
    };
    using Keys = RowCopier<kKeyBytes, kKeys, kThreads, kReuse>;
    using Values = RowCopier<kValueBytes, kKeys, kThreads, kReuse>;
    if (pitch == kPitch && begin <= first && end >= first + kKeys) {
      Keys::template CopyWhole<kPitch>(to, keys(kPitch) + key_at);
      Values::template CopyWhole<kPitch>(to + kValuesAt,
                                         keys(kPitch) + value_at + kPageTokens * kPitch);
    } else {
      Keys::Copy(to, keys(pitch) + key_at, pitch, pitch - key_at, begin - first, end - first);
      Values::Copy(to + kValuesAt, keys(pitch) + value_at + kPageTokens * pitch, pitch,
                   pitch - value_at, begin - first, end - first);
    }
  }
};

}  // namespace nibble::cuda
