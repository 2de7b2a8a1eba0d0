// Named wrappers for the PTX of sm_90a: mbarrier, TMA, setmaxnreg and wgmma.
#pragma once

#include <cuda.h>

#include "kernels/cuda/arch/ptx.cuh"

// A kernel that uses this header has an empty body where NIBBLE_HAS_WGMMA is 0.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define NIBBLE_HAS_WGMMA 1
#else
#define NIBBLE_HAS_WGMMA 0
#endif

namespace nibble::cuda {

inline constexpr int kWarpgroupThreads = 128;  // Four warps issue a wgmma together.

// setmaxnreg: a producer warpgroup lowers its registers a thread to kCount, so that the consumer
// warpgroups can raise theirs.
template <int kCount>
__device__ __forceinline__ void GiveUpRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
__device__ __forceinline__ void TakeRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Orders ordinary writes to shared memory before later accesses by TMA or wgmma.
__device__ __forceinline__ void FenceProxyAsync() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A barrier among all the threads of a cluster.
__device__ __forceinline__ void SyncCluster() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// The address of an mbarrier, which takes eight bytes of shared memory. Its phase ends when all
// arrivals and all expected TMA bytes have come. Wait(p) returns once a phase of parity p has
// ended.
struct Mbarrier {
  uint32_t address;

  __device__ void Init(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  __device__ void Arrive() const {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address) : "memory");
  }
  // One lane calls this to arrive for all 32.
  __device__ void ArriveForWarp() const {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0], 32;" ::"r"(address) : "memory");
  }
  // Arrives at the barrier that has this place in another block of the cluster, or in this one.
  __device__ void ArriveInBlock(int rank) const {
    asm volatile(
        "{.reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
        "mbarrier.arrive.shared::cluster.b64 _, [there];}" ::"r"(address),
        "r"(rank)
        : "memory");
  }
  __device__ void ArriveExpecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }
  // Arrives once this thread's CopyAsync calls so far have landed. cp.async writes through the
  // generic proxy and wgmma reads through the async proxy, so whoever waits on this barrier must
  // call FenceProxyAsync before its wgmma.
  __device__ void ArriveAfterCopies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address) : "memory");
  }
  // Returns at once whether Wait would.
  __device__ bool HasEnded(int parity) const {
    int ended;
    asm volatile(
        "{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
        : "=r"(ended)
        : "r"(address), "r"(parity)
        : "memory");
    return ended != 0;
  }
  __device__ void Wait(int parity) const {
    asm volatile(
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again;}" ::
            "r"(address),
        "r"(parity)
        : "memory");
  }
};

__device__ __forceinline__ void PrefetchTensorMap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Starts a TMA copy to shared memory of the tensor map's box whose first element is at `corner`.
// The copied bytes count towards the barrier's expected bytes.
__device__ __forceinline__ void TmaLoad(uint32_t to, const CUtensorMap& map, int2 corner,
                                        Mbarrier barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
      "l"(&map), "r"(corner.x), "r"(corner.y), "r"(barrier.address)
      : "memory");
}
// Does the same in both blocks of a cluster of two, with one read of L2.
__device__ __forceinline__ void TmaLoadForPair(uint32_t to, const CUtensorMap& map, int2 corner,
                                               Mbarrier barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::"
      "cluster"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(corner.x), "r"(corner.y), "r"(barrier.address), "h"(uint16_t{3})
      : "memory");
}
__device__ __forceinline__ void TmaLoad(uint32_t to, const CUtensorMap& map, int4 corner,
                                        Mbarrier barrier, Reuse reuse) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(barrier.address),
      "l"(CachePolicy(reuse))
      : "memory");
}

// stmatrix: the reverse of LoadMatricesTransposed.
__device__ __forceinline__ void StoreMatricesTransposed(uint32_t address,
                                                        const uint32_t (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(address),
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

__device__ __forceinline__ void BeginWgmmas() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
__device__ __forceinline__ void CommitWgmmas() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int kPending>
__device__ __forceinline__ void AwaitWgmmasBut() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler does not know that a wgmma reads and writes its registers asynchronously. Pin keeps
// other arithmetic on those registers from moving across the call.
template <int kCount>
__device__ __forceinline__ void Pin(uint32_t* words) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(words[i])::"memory");
}
template <int kN8Tiles>
__device__ __forceinline__ void Pin(float (*sums)[4]) {
#pragma unroll
  for (int i = 0; i < 4 * kN8Tiles; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

// The descriptor of a wgmma B operand in shared memory with the 128-byte swizzle: it consists of
// lines of 128 bytes, and the 16-byte chunk c of line l is stored at chunk c ^ (l % 8).
// `address_16` is its address divided by 16. In a transposed operand of more than 64 columns, each
// further 64 columns start `part_bytes` later.
__device__ __forceinline__ uint64_t WgmmaDescriptor(uint32_t address_16, int part_bytes = 0) {
  return uint64_t{1} << 62 | uint64_t{8 * 128 / 16} << 32 | (address_16 + (part_bytes / 16 << 16));
}

// clang-format off
#define NIBBLE_N16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define NIBBLE_N32 NIBBLE_N16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NIBBLE_N48 NIBBLE_N32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define NIBBLE_N64 NIBBLE_N48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define NIBBLE_N80 NIBBLE_N64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define NIBBLE_N96 NIBBLE_N80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define NIBBLE_N112 NIBBLE_N96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define NIBBLE_N128 NIBBLE_N112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define NIBBLE_N144 NIBBLE_N128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define NIBBLE_N160 NIBBLE_N144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define NIBBLE_N176 NIBBLE_N160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define NIBBLE_N192 NIBBLE_N176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define NIBBLE_N208 NIBBLE_N192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define NIBBLE_N224 NIBBLE_N208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define NIBBLE_N240 NIBBLE_N224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define NIBBLE_N256 NIBBLE_N240 ",%120,%121,%122,%123,%124,%125,%126,%127"
#define NIBBLE_SUMS4(i) "+f"(at(i)), "+f"(at(i + 1)), "+f"(at(i + 2)), "+f"(at(i + 3))
#define NIBBLE_SUMS16(i) NIBBLE_SUMS4(i), NIBBLE_SUMS4(i + 4), NIBBLE_SUMS4(i + 8), NIBBLE_SUMS4(i + 12)
#define NIBBLE_SUMS64(i) NIBBLE_SUMS16(i), NIBBLE_SUMS16(i + 16), NIBBLE_SUMS16(i + 32), NIBBLE_SUMS16(i + 48)
#define NIBBLE_WGMMA(n)                                                                          \
  if constexpr (8 * kN8Tiles == n)                                                                \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %133, 0;"                                          \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" NIBBLE_N##n "},"     \
               "{%128,%129,%130,%131}, %132, p, 1, 1, %134;}"                                    \
               : NIBBLE_SUMS64(0), NIBBLE_SUMS64(64)                                             \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add), "n"(int{kTransposed}) \
               : "memory");

// wgmma.m64nNk16 with N = 8 kN8Tiles: c (64 x N) = a (64 x 16) b (16 x N), plus c if `add`. Each warp
// holds 16 rows of a and c, laid out as for Mma with one c[i] for each 8 columns, and gets the same
// bits as from Mma. A line of b is one of its columns or, if kTransposed, one of its rows.
template <int kN8Tiles, bool kTransposed = false>
__device__ __forceinline__ void Wgmma(float (*c)[4], const uint32_t (&a)[4], uint64_t b, int add) {
  static_assert(kN8Tiles % 2 == 0 && kN8Tiles <= 32);
  float unused = 0;  // Every width has the operands of the widest, so that they are numbered alike.
  const auto at = [&](int i) -> float& { return i < 4 * kN8Tiles ? c[i / 4][i % 4] : unused; };
  NIBBLE_WGMMA(16) NIBBLE_WGMMA(32) NIBBLE_WGMMA(48) NIBBLE_WGMMA(64)
  NIBBLE_WGMMA(80) NIBBLE_WGMMA(96) NIBBLE_WGMMA(112) NIBBLE_WGMMA(128)
  NIBBLE_WGMMA(144) NIBBLE_WGMMA(160) NIBBLE_WGMMA(176) NIBBLE_WGMMA(192)
  NIBBLE_WGMMA(208) NIBBLE_WGMMA(224) NIBBLE_WGMMA(240) NIBBLE_WGMMA(256)
}

#define NIBBLE_FP8_WGMMA(n)                                                                      \
  if constexpr (8 * kN8Tiles == n)                                                               \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %69, 0;"                                           \
               "wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3 {" NIBBLE_N##n "},"     \
               "{%64,%65,%66,%67}, %68, p, 1, 1;}"                                               \
               : NIBBLE_SUMS64(0)                                                                \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add)                    \
               : "memory");

// wgmma.m64nNk32 in E4M3. Each register of `a` has four columns where Wgmma's has two.
template <int kN8Tiles>
__device__ __forceinline__ void Fp8Wgmma(float (*c)[4], const uint32_t (&a)[4], uint64_t b, int add) {
  static_assert(kN8Tiles % 2 == 0 && kN8Tiles <= 16);
  float unused = 0;
  const auto at = [&](int i) -> float& { return i < 4 * kN8Tiles ? c[i / 4][i % 4] : unused; };
  NIBBLE_FP8_WGMMA(16) NIBBLE_FP8_WGMMA(32) NIBBLE_FP8_WGMMA(48) NIBBLE_FP8_WGMMA(64)
  NIBBLE_FP8_WGMMA(80) NIBBLE_FP8_WGMMA(96) NIBBLE_FP8_WGMMA(112) NIBBLE_FP8_WGMMA(128)
}

// This is Wgmma for N = 64 that always adds, with `a` in shared memory: a line is one of its rows.
__device__ __forceinline__ void WgmmaFromShared(float (&c)[8][4], uint64_t a, uint64_t b) {
  const auto at = [&](int i) -> float& { return c[i / 4][i % 4]; };
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" NIBBLE_N64 "}, %32, %33, 1, 1, 1, 0, 0;"
               : NIBBLE_SUMS16(0), NIBBLE_SUMS16(16)
               : "l"(a), "l"(b)
               : "memory");
}
// clang-format on

}  // namespace nibble::cuda
