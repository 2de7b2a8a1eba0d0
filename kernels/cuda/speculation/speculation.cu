// The integer kernels of speculative decoding, whose arithmetic is in their specs. All but the
// lookup give a thread to each work item.
//
// In the lookup a block takes a row. Its threads scan the row's history four tokens at a time for
// the row's last token, and rank the few places that have it. The first threads then write a draft
// each.
#include "kernels/cuda/launch/launch.cuh"
#include "kernels/cuda/sampling/block_group.cuh"
#include "kernels/spec/lookup.h"
#include "kernels/spec/speculation.h"

namespace nibble::cuda {
namespace {

// This kernel does not release its dependents, so they start only once it has ended. The fence
// makes its writes visible to their early reads.
__global__ void PlaceRowsKernel(const __grid_constant__ PlaceRowsParams params,
                                const __grid_constant__ PlaceRowsBuffers buffers) {
  PdlWait();
  ForEachItem(params.items(), [&](size_t item) { PlaceToken(params, buffers, item); });
  __threadfence();
}

__global__ void AcceptKernel(const __grid_constant__ AcceptParams params,
                             const __grid_constant__ AcceptBuffers buffers) {
  PdlReleaseAndWait();
  ForEachItem(params.rows, [&](size_t row) { AcceptRow(params, buffers, row); });
}

__global__ void RememberTokensKernel(int tokens, const int32_t* ids, const int32_t* places,
                                     int32_t* history) {
  PdlReleaseAndWait();
  ForEachItem(tokens, [&](size_t token) {
    if (places[token] >= 0) history[places[token]] = ids[token];
  });
}

__global__ void __launch_bounds__(kSamplerThreads, 1)
    LookupKernel(const __grid_constant__ LookupParams params,
                 const __grid_constant__ LookupBuffers buffers) {
  constexpr int kBatch = 4, kStride = 4 * kSamplerThreads;  // A thread has kBatch loads in flight.
  PdlReleaseAndWait();
  const LookupRow row(params, buffers, blockIdx.x);
  const int begin = row.begin(), end = row.end();
  unsigned long long best = 0;
  for (int first = begin / 4 * 4 + 4 * threadIdx.x; first < end; first += kBatch * kStride) {
    unsigned equal = 0;  // Bit 4n + i is for position first + n * kStride + i.
#pragma unroll
    for (int n = 0; n < kBatch; ++n) {
      const int position = min(first + n * kStride, (end - 1) / 4 * 4);
      const int4 ids = *reinterpret_cast<const int4*>(row.Address(position));
      const int last = row.last();
      equal |=
          ((ids.x == last) | (ids.y == last) << 1 | (ids.z == last) << 2 | (ids.w == last) << 3)
          << 4 * n;
    }
    for (; equal != 0; equal &= equal - 1) {
      const int bit = __ffs(equal) - 1, position = first + bit / 4 * kStride + bit % 4;
      if (position >= begin && position < end) best = max(best, 1ull * row.RankAt(position));
    }
  }
  best = BlockGroup::ReduceInBlock(best, [](auto a, auto b) { return max(a, b); });
  if (threadIdx.x < params.width) row.Draft(best, threadIdx.x);
}

}  // namespace

template <>
cudaError_t Enqueue(const Queue& queue, const PlaceRowsParams& p, const PlaceRowsBuffers& b) {
  return Launch<PlaceRowsKernel>(queue, GridFor(queue, p.items()), p, b);
}

template <>
cudaError_t Enqueue(const Queue& queue, const AcceptParams& p, const AcceptBuffers& b) {
  return Launch<AcceptKernel>(queue, GridFor(queue, p.rows), p, b);
}

template <>
cudaError_t Enqueue(const Queue& queue, const RememberTokensParams& p,
                    const RememberTokensBuffers& b) {
  return Launch<RememberTokensKernel>(queue, GridFor(queue, p.tokens), p.tokens, b.ids.data(),
                                      b.places.data(), b.history.data());
}

template <>
cudaError_t Enqueue(const Queue& queue, const LookupParams& p, const LookupBuffers& b) {
  return Launch<LookupKernel>(queue, {dim3(p.rows), kSamplerThreads}, p, b);
}

}  // namespace nibble::cuda
