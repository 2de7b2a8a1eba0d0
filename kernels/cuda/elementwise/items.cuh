// Kernels in the form of a functor that computes one "item" of the output. ItemKernel runs it in a
// grid-stride loop.
#pragma once

#include <span>

#include "base/math.h"
#include "kernels/cuda/arch/ptx.cuh"
#include "kernels/cuda/launch/launch.cuh"

namespace nibble::cuda {

template <class Functor>
__global__ void ItemKernel(size_t count, const __grid_constant__ Functor functor) {
  PdlReleaseAndWait();
  ForEachItem(count, [&](size_t i) { functor(i); });
}

template <class Functor>
cudaError_t LaunchItems(const Queue& queue, size_t count, const Functor& functor) {
  return Launch<ItemKernel<Functor>>(queue, GridFor(queue, count), count, functor);
}

// A run is this many consecutive elements. One that is whole and aligned moves 16 bytes at a time.
inline constexpr int kRunElements = 8;
template <class T>
using RunOf = Values<T, kRunElements>;

__device__ inline bool IsWideRun(const void* first, size_t left) {
  return left >= kRunElements && reinterpret_cast<uintptr_t>(first) % 16 == 0;
}

// `left` counts the array's elements from the run's first on. Those beyond it load as zeros.
template <class T>
__device__ RunOf<T> LoadRun(const T* from, size_t left = kRunElements) {
  if (IsWideRun(from, left)) return *reinterpret_cast<const RunOf<T>*>(from);
  RunOf<T> run;
#pragma unroll
  for (int i = 0; i < kRunElements; ++i) run[i] = i < left ? from[i] : T{};
  return run;
}

__device__ inline void StoreRun(const RunOf<Bf16>& run, Bf16* to, size_t left = kRunElements) {
  // The compiler would merge a plain assignment with the narrow stores below.
  if (IsWideRun(to, left)) return __stwb(reinterpret_cast<uint4*>(to), BitCast<uint4>(run));
#pragma unroll
  for (int i = 0; i < kRunElements; ++i) {
    if (i < left) to[i] = run[i];
  }
}

// Rounds value_of(0), value_of(1) and so on to bf16.
template <class ValueOf>
__device__ RunOf<Bf16> RoundedRun(ValueOf value_of) {
  Values<uint32_t, kRunElements / 2> pairs;
#pragma unroll
  for (int i = 0; i < kRunElements; i += 2) pairs[i / 2] = Pack(value_of(i), value_of(i + 1));
  return BitCast<RunOf<Bf16>>(pairs);
}

// y = formula(x) or, with a second input, formula(x, other). An item is a run, and y may be either.
template <class Formula>
struct Map {
  Formula formula;
  size_t count;
  const Bf16 *x, *other;
  Bf16* y;

  __device__ void operator()(size_t item) const {
    const size_t first = item * kRunElements, left = count - first;
    const RunOf<Bf16> a = LoadRun(x + first, left);
    if constexpr (requires { formula(0.0f); }) {
      StoreRun(RoundedRun([&](int i) { return formula(ToFloat(a[i])); }), y + first, left);
    } else {
      const RunOf<Bf16> b = LoadRun(other + first, left);
      StoreRun(RoundedRun([&](int i) { return formula(ToFloat(a[i]), ToFloat(b[i])); }), y + first,
               left);
    }
  }
};

template <class Formula>
cudaError_t LaunchMap(const Queue& queue, const Formula& formula, std::span<Bf16> y, const Bf16* x,
                      const Bf16* other = nullptr) {
  return LaunchItems(queue, CeilDiv(y.size(), size_t{kRunElements}),
                     Map<Formula>{formula, y.size(), x, other, y.data()});
}

}  // namespace nibble::cuda
