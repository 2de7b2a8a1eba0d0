// The shared memory of the DeltaNet prefill kernel. prefill.cu defines the names.
#pragma once

#include "kernels/cuda/deltanet/head.cuh"

namespace nibble::cuda {

constexpr int kChunk = kRecurrenceChunk, kChunks = 4, kTile = kChunks * kChunk;
constexpr int kRun = 8;  // One thread convolves, and later gates, this many consecutive tokens.
static_assert(kChunk == 16);

// A tile's operands. The padding of the rows avoids bank conflicts.
template <int kDim>
struct TileMemory {
  float4 weights[3][4][kDim / 4];  // The convolution's. Channel 4i + j is at [j][i].
  Bf16 parts[3][kTile][kDim + 8];  // q, k and v. `read` overwrites v.
  Bf16 triangles[kChunks][2][kChunk][kChunk + 8];  // T and P
  float system[kChunks][kChunk][kChunk + 4];       // A
  // For token i of each chunk, these are log2 d(-1, i), d(-1, i) and d(i, 15).
  float log_decay[kTile], from_start[kTile], to_end[kTile];
  float beta[kTile];
  Bf16 history[3][kHistory][kDim];  // The inputs before the row's first token.
};

}  // namespace nibble::cuda
