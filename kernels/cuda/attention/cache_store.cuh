#pragma once

#include "kernels/cuda/arch/fp8.cuh"
#include "kernels/cuda/attention/cache_layout.h"

namespace nibble::cuda {

// Stores one element of a key or a value. `place` and `head` are as for CacheView::At.
__device__ inline void StoreInCache(const ScaledCache& cache, int place, int head, int element,
                                    Bf16 value) {
  switch (cache.format) {
    case KvFormat::kBf16:
      cache.At<Bf16>(place, head)[element] = value;
      break;
    case KvFormat::kFp8:
      cache.At<Fp8>(place, head)[element] =
          static_cast<Fp8>(PackE4M3(ToFloat(value) * (1 / cache.Scale(head)), 0));
  }
}

}  // namespace nibble::cuda
