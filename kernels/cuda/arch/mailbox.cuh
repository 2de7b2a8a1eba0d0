// Hands floats from one block to another without a fence or a counter: the reader polls the data
// itself. A mailbox holds kEmptyMail between uses, which is a NaN that no arithmetic produces.
//
// Whatever is posted must be collected exactly once, in the same launch. The sender must not need
// the reader's place on the GPU: either it has a lower block index, or the whole grid fits at once.
#pragma once

#include <cstdint>

#include "kernels/cuda/launch/gpu_limits.h"

namespace nibble::cuda {

__device__ __forceinline__ void Post(float4* box, float4 mail) {
  asm volatile("st.relaxed.gpu.global.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(box), "f"(mail.x),
               "f"(mail.y), "f"(mail.z), "f"(mail.w));
}

// Waits for mail(i) = *box(i), for each i that is wanted(i), and empties those boxes.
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
