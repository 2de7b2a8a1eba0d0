// To reorder a row, a block copies it to shared memory and gathers from there, so that both its
// reads and its writes of global memory are coalesced.
#include "kernels/cuda/elementwise/items.cuh"
#include "kernels/cuda/matmul/copy_input.h"
#include "kernels/cuda/matmul/norm_scales.cuh"

namespace nibble::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kRun = kRunElements;

// An item is one run of `y`, which is aligned.
struct Pad {
  int columns, pitch;
  const Bf16* x;
  Bf16* y;

  __device__ void operator()(size_t i) const {
    const int column = static_cast<int>(i * kRun % pitch);
    reinterpret_cast<RunOf<Bf16>*>(y)[i] =
        LoadRun(x + i * kRun / pitch * columns + column, max(columns - column, 0));
  }
};

// The whole block calls this to find the expert of an assignment.
__device__ int ExpertOf(const ExpertRoutes& routes, int row) {
  if (routes.routed != Routed::kGrouped) return __ldcg(routes.selected + row);
  int expert = 0;
  for (int first = 0; first < routes.experts; first += kThreads) {
    const int mine = first + threadIdx.x;
    expert +=
        __syncthreads_count(mine < routes.experts && __ldcg(routes.offsets + mine + 1) <= row);
  }
  return expert;
}

// Each block copies one row.
__global__ void __launch_bounds__(kThreads)
    ReorderKernel(const __grid_constant__ Gemm gemm, const int32_t* order, Bf16* y) {
  extern __shared__ __align__(16) Bf16 staged[];
  __shared__ float scale;
  const ExpertRoutes& routes = gemm.routes;
  const int columns = gemm.matrix.columns, pitch = RoundUp(columns, kTileColumns), row = blockIdx.x;
  PdlLaunchDependents();
  if (routes.routed == Routed::kNo && row == 0) {
    for (int i = kRun * threadIdx.x; i < columns; i += kRun * kThreads) PrefetchToL2(order + i);
  }
  if (threadIdx.x == 0) scale = 1;
  PdlWait();

  int source = row;
  if (routes.routed != Routed::kNo) {
    order += static_cast<size_t>(ExpertOf(routes, row)) * columns;
    if (routes.x_by_token) {
      source =
          routes.routed == Routed::kGrouped ? __ldcg(routes.sources + row) : row / routes.top_k;
    }
    if (gemm.norm.squares != nullptr && WarpIndex() == 0) {
      const float own = WarpNormScale(gemm, source).Compute();
      if (LaneIndex() == 0) scale = own;
    }
  }
  const Bf16* x = gemm.x + static_cast<size_t>(source) * columns;
  if (reinterpret_cast<uintptr_t>(x) % 16 == 0) {
    for (int i = kRun * threadIdx.x; i < columns; i += kRun * kThreads) {
      CopyAsync(SharedAddress(staged + i), x + i);
    }
    AwaitAllCopies();
  } else {
    for (int i = threadIdx.x; i < columns; i += kThreads) staged[i] = x[i];
  }
  __syncthreads();

#pragma unroll 4
  for (int i = kRun * threadIdx.x; i < pitch; i += kRun * kThreads) {
    Values<uint32_t, kRun / 2> pairs{};
    if (i < columns) {
      const auto from = *reinterpret_cast<const Values<int32_t, kRun>*>(order + i);
#pragma unroll
      for (int j = 0; j < kRun; j += 2) {
        pairs[j / 2] = Pack(ToFloat(staged[from[j]]) * scale, ToFloat(staged[from[j + 1]]) * scale);
      }
    }
    *reinterpret_cast<Values<uint32_t, kRun / 2>*>(y + static_cast<size_t>(row) * pitch + i) =
        pairs;
  }
}

}  // namespace

cudaError_t LaunchPad(const Queue& queue, const Bf16* x, int rows, int columns, Bf16* y) {
  const int pitch = RoundUp(columns, kTileColumns);
  const size_t count = static_cast<size_t>(rows) * pitch / kRun;
  return LaunchItems(queue, count, Pad{columns, pitch, x, y});
}

cudaError_t LaunchReorder(const Queue& queue, const Gemm& gemm, int rows, const int32_t* orders,
                          Bf16* y) {
  const int shared_bytes = gemm.matrix.columns * static_cast<int>(sizeof(Bf16));
  return Launch<ReorderKernel>(queue, {dim3(rows), kThreads, shared_bytes}, gemm, orders, y);
}

}  // namespace nibble::cuda
