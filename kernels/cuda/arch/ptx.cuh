// Named wrappers for the PTX that every supported GPU has: shared-memory access by address,
// cp.async, L2 hints, ldmatrix, mma.sync and packed bf16.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>

#include "base/float16.h"
#include "kernels/cuda/arch/pdl.cuh"
#include "kernels/cuda/arch/warp.cuh"

namespace nibble::cuda {

// An array that is aligned so that the compiler loads and stores it up to 16 bytes at a time.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Values {
  T items[kCount];

  __device__ T& operator[](int i) { return items[i]; }
  __device__ const T& operator[](int i) const { return items[i]; }
};

// The 32-bit shared-memory address that the wrappers below take in place of a pointer.
__device__ __forceinline__ uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Hides a value's origin from the compiler, which must then compute it here and keep it in a
// register. Kernels use this to move address arithmetic ahead of the PDL wait. On an input such as
// the thread index, it keeps what derives from that input from being hoisted out of a loop.
__device__ __forceinline__ uint32_t Opaque(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}
template <class T>
__device__ __forceinline__ T* Opaque(T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

template <int kWords>
__device__ __forceinline__ void LoadShared(uint32_t* to, uint32_t address) {
  if constexpr (kWords == 1) {
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(to[0]) : "r"(address));
  } else if constexpr (kWords == 2) {
    asm volatile("ld.shared.v2.b32 {%0,%1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "r"(address));
  } else {
    asm volatile("ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address));
  }
}

__device__ __forceinline__ void StoreShared(uint32_t address, float value) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(value) : "memory");
}

__device__ __forceinline__ void StoreShared(uint32_t address, uint32_t value) {
  StoreShared(address, __uint_as_float(value));
}

__device__ __forceinline__ void StoreShared(uint32_t address, uint4 words) {
  asm volatile("st.shared.v4.b32 [%0], {%1,%2,%3,%4};" ::"r"(address), "r"(words.x), "r"(words.y),
               "r"(words.z), "r"(words.w)
               : "memory");
}

__device__ __forceinline__ void StoreShared(uint32_t address, uint16_t value) {
  asm volatile("st.shared.u16 [%0], %1;" ::"r"(address), "h"(value) : "memory");
}

// The L2 eviction policy of a load. A decode step streams gigabytes of weights and cache through
// L2. Loading them as kNone (evict-first) keeps the activations, launch parameters and code
// resident.
enum class Reuse { kLikely, kNone };
__device__ __forceinline__ uint64_t CachePolicy(Reuse reuse) {
  uint64_t policy;
  if (reuse == Reuse::kNone) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }
  return policy;
}

// cp.async: starts a copy of 16 bytes from global to shared memory. CommitCopies closes a group of
// a thread's copies, and AwaitCopiesBut<n> waits until at most its n newest groups are in flight.
template <Reuse kReuse = Reuse::kLikely>
__device__ __forceinline__ void CopyAsync(uint32_t to, const void* from) {
  if constexpr (kReuse == Reuse::kNone) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(to),
                 "l"(from), "l"(CachePolicy(kReuse))
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
  }
}
// Unless `copy` is set, this reads nothing and writes 16 zero bytes.
template <Reuse kReuse = Reuse::kLikely>
__device__ __forceinline__ void CopyAsyncOrZero(uint32_t to, const void* from, bool copy) {
  if constexpr (kReuse == Reuse::kNone) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to),
                 "l"(from), "r"(copy ? 16 : 0), "l"(CachePolicy(kReuse))
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(copy ? 16 : 0)
                 : "memory");
  }
}
// A predicated CopyAsync<Reuse::kNone>, which costs no branch.
__device__ __forceinline__ void CopyAsyncIf(bool copy, uint32_t to, const void* from) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.cg.shared.global.L2::cache_hint [%0], "
      "[%1], 16, %2;}" ::"r"(to),
      "l"(from), "l"(CachePolicy(Reuse::kNone)), "r"(int{copy})
      : "memory");
}
__device__ __forceinline__ void CopyWordAsync(uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}
__device__ __forceinline__ void CommitCopies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}
template <int kPending>
__device__ __forceinline__ void AwaitCopiesBut() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ __forceinline__ void AwaitAllCopies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

__device__ __forceinline__ void PrefetchToL2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// A bulk prefetch, which does nothing before Hopper. The address and the size are multiples of 16.
__device__ __forceinline__ void PrefetchToL2(const void* address, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

// ldmatrix: loads four 8 x 8 matrices of 16-bit values. Lane 8m + r gives the address of row r of
// matrix m. Lane 4g + t receives columns 2t and 2t + 1 of row g of matrix m in to[m].
__device__ __forceinline__ void LoadMatrices(uint32_t (&to)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(address)
               : "memory");
}
__device__ __forceinline__ void LoadMatricesTransposed(uint32_t (&to)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(address)
               : "memory");
}

// movmatrix: transposes one 8 x 8 matrix that a warp holds as LoadMatrices leaves it.
__device__ __forceinline__ uint32_t Transposed(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// mma.sync.m16n8k16: c (16 x 8, fp32) += a (16 x 16, bf16) b (16 x 8, bf16). Lane 4g + t holds:
//
//                 a: k = 2t, 2t+1   k = 2t+8, 2t+9      c: n = 2t   n = 2t+1
//   row g              a[0]            a[2]                 c[0]      c[1]
//   row g + 8          a[1]            a[3]                 c[2]      c[3]
//   column g of b      b0              b1
__device__ __forceinline__ void Mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                    uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Returns (value & mask) | bits, in one LOP3 instruction.
__device__ __forceinline__ uint32_t MaskAndSet(uint32_t value, uint32_t mask, uint32_t bits) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
  return result;
}

// prmt: each hex digit of `choice` picks a byte of `word` or, with 8 added, spreads that byte's
// sign.
__device__ __forceinline__ uint32_t PermuteBytes(uint32_t word, uint32_t choice) {
  uint32_t result;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(result) : "r"(word), "r"(choice));
  return result;
}

inline constexpr float kLog2E = 1.44269504f;
__device__ __forceinline__ float Exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// A "pair" is two bf16 values in one word, with the first in its low half.
__device__ __forceinline__ __nv_bfloat162 AsPair(uint32_t word) {
  return reinterpret_cast<const __nv_bfloat162&>(word);
}
__device__ __forceinline__ uint32_t AsWord(__nv_bfloat162 pair) {
  return reinterpret_cast<const uint32_t&>(pair);
}
__device__ __forceinline__ uint32_t Pack(float first, float second) {
  return AsWord(__floats2bfloat162_rn(first, second));
}
__device__ __forceinline__ float2 Unpack(uint32_t word) {
  return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
}
__device__ __forceinline__ void StorePair(Bf16* to, float first, float second) {
  *reinterpret_cast<uint32_t*>(to) = Pack(first, second);
}
__device__ __forceinline__ uint32_t LoadPair(const Bf16* from) {
  return *reinterpret_cast<const uint32_t*>(from);
}

}  // namespace nibble::cuda
