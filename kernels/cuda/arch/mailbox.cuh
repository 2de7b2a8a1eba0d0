// A mailbox is a float4 in global memory through which one block hands partial sums to another. It
// needs no fence and no counter, because the reader polls the data itself. Between uses each of its
// words holds kEmptyMail, a NaN that no arithmetic produces.
//
// Whatever is posted must be collected exactly once, in the same launch. A reader spins, so the
// sender must be able to run while the reader occupies its SM: either the sender has a lower block
// index, or the whole grid is resident at once.
#pragma once

#include <cstdint>

#include "kernels/cuda/launch/gpu_limits.h"

namespace nibble::cuda {

__device__ __forceinline__ void Post(float4* box, float4 mail) {
  asm volatile("st.relaxed.gpu.global.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(box), "f"(mail.x),
               "f"(mail.y), "f"(mail.z), "f"(mail.w));
}

// A launch that uses a mailbox twice needs this between emptying it and releasing its sender.
__device__ __forceinline__ void FenceGpu() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// For each i with wanted(i), waits until *box(i) is full, reads it into mail[i] and empties it. The
// other entries of `mail` become zero.
template <int kMost, class Wanted, class Box>
__device__ __forceinline__ void Collect(float4 (&mail)[kMost], Wanted wanted, Box box) {
  for (bool missing = true; missing;) {
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      mail[i] = {};
      if (!wanted(i)) continue;
      asm volatile("ld.relaxed.gpu.global.v4.f32 {%0,%1,%2,%3}, [%4];"
                   : "=f"(mail[i].x), "=f"(mail[i].y), "=f"(mail[i].z), "=f"(mail[i].w)
                   : "l"(box(i)));
    }
    uint32_t highest = 0;
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      const auto bits = reinterpret_cast<const uint4&>(mail[i]);
      highest = max(max(highest, max(bits.x, bits.y)), max(bits.z, bits.w));
    }
    missing = highest == kEmptyMail;
  }
  const float empty = __uint_as_float(kEmptyMail);
#pragma unroll
  for (int i = 0; i < kMost; ++i) {
    if (wanted(i)) Post(box(i), {empty, empty, empty, empty});
  }
}

}  // namespace nibble::cuda
