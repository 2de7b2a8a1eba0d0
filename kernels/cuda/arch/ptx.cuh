// Named wrappers for inline PTX, and the warp-level idioms that several kernels share.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>

#include "base/float16.h"

namespace nibble::cuda {

inline constexpr unsigned kAllLanes = ~0u;

// An array that is loaded and stored up to 16 bytes at a time.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Values {
  T items[kCount];

  __device__ T& operator[](int i) { return items[i]; }
  __device__ const T& operator[](int i) const { return items[i]; }
};

__device__ __forceinline__ int LaneIndex() { return threadIdx.x % 32; }
// Tells the compiler that the value is the same throughout the warp.
__device__ __forceinline__ int Uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }
__device__ __forceinline__ int WarpIndex() { return Uniform(threadIdx.x / 32); }

// Of whole warps. Barrier 0 is __syncthreads.
template <int kBarrier>
__device__ __forceinline__ void SyncThreadsAt(int threads) {
  asm volatile("bar.sync %0, %1;" ::"n"(kBarrier), "r"(threads) : "memory");
}
template <int kBarrier>
__device__ __forceinline__ void ArriveAt(int threads) {
  asm volatile("bar.arrive %0, %1;" ::"n"(kBarrier), "r"(threads) : "memory");
}

// Programmatic dependent launch.
__device__ __forceinline__ void PdlLaunchDependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
__device__ __forceinline__ void PdlWait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
// For kernels that have nothing to load early.
__device__ __forceinline__ void PdlReleaseAndWait() {
  PdlLaunchDependents();
  PdlWait();
}

__device__ __forceinline__ uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Keeps a value in a register, where the compiler would rather compute it later, or again.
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

__device__ __forceinline__ void StoreShared(uint32_t address, uint16_t value) {
  asm volatile("st.shared.u16 [%0], %1;" ::"r"(address), "h"(value) : "memory");
}

// A decode step streams gigabytes through L2. Marked as read once, they do not push out the
// activations, the parameters and the code.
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

// Asynchronous copies of 16 bytes from global to shared memory, in groups.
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
// CopyAsync<Reuse::kNone>, without a branch.
__device__ __forceinline__ void StreamIf(bool copy, uint32_t to, const void* from) {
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

// It does nothing before Hopper. The address and the size are multiples of 16.
__device__ __forceinline__ void PrefetchToL2(const void* address, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

// Four 8 x 8 matrices of 16-bit values. Lane 8m + r gives the address of row r of matrix m.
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

// Of an 8 x 8 matrix of 16-bit values, in which lane 4g + t has columns 2t and 2t + 1 of row g.
__device__ __forceinline__ uint32_t Transposed(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// c (16 x 8) += a (16 x 16) b (16 x 8). Lane 4g + t has columns 2t and 2t + 1 of c: of row g in
// c[0] and c[1], and of row g + 8 in c[2] and c[3].
__device__ __forceinline__ void Mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                    uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// (value & mask) | bits, in one instruction.
__device__ __forceinline__ uint32_t MaskAndSet(uint32_t value, uint32_t mask, uint32_t bits) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
  return result;
}

inline constexpr float kLog2E = 1.44269504f;
__device__ __forceinline__ float Exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Two bf16 values in a word, the first in its low half.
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

// Over each run of kLanes lanes. Every lane of the warp must take part.
template <int kLanes = 32, class T>
__device__ __forceinline__ T LaneSum(T value) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}
template <int kLanes = 32>
__device__ __forceinline__ float LaneMax(float value) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}
// Of this lane's value and those of the lanes below it.
__device__ __forceinline__ int LanePrefixSum(int value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const int below = __shfl_up_sync(kAllLanes, value, step);
    if (LaneIndex() >= step) value += below;
  }
  return value;
}

// One warp of each of `count` blocks, which must all be running, waits here for the others. What
// they wrote before is then visible (through __ldcg). The last to leave puts the counter back to
// zero.
__device__ __forceinline__ void MeetBlocks(unsigned* counter, int count) {
  if (LaneIndex() == 0) asm volatile("red.release.gpu.add.u32 [%0], 1;" ::"l"(counter) : "memory");
  unsigned arrived;
  do {
    asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(arrived) : "l"(counter) : "memory");
  } while (__any_sync(kAllLanes, arrived < count));
  if (LaneIndex() == 0) {
    asm volatile("red.relaxed.gpu.inc.u32 [%0], %1;" ::"l"(counter), "r"(2 * count - 1) : "memory");
  }
}

// Whoever sees a signal on also sees what its sender saw.
__device__ __forceinline__ void SetSignal(unsigned* signal, bool on) {
  asm volatile("st.release.gpu.u32 [%0], %1;" ::"l"(signal), "r"(unsigned{on}) : "memory");
}
__device__ __forceinline__ void AwaitSignal(const unsigned* signal) {
  unsigned on;
  do {
    asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(on) : "l"(signal) : "memory");
  } while (__any_sync(kAllLanes, on == 0));
}

}  // namespace nibble::cuda
