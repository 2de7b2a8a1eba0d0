// Gated DeltaNet in its chunked form, on tensor cores. A block takes one value head of one row.
//
// Let S be the head's matrix before a chunk of 16 tokens, and d(j, i) the product of the decays of
// the chunk's tokens j + 1 to i. Token i adds outer(u[i], k[i]) to S. The vectors u depend on each
// other through a triangular system, which T solves:
//
//   A[i][j] = beta[i] d(j, i) k[i].k[j]   for j < i       T = (I + A)^-1 diag(beta)
//   P[i][j] = d(j, i) q[i].k[j]           for j <= i
//   u[i] = the sum over j of T[i][j] (v[j] - d(-1, j) S k[j])
//   read[i] = d(-1, i) S q[i] + the sum over j of P[i][j] u[j]
//   S = d(-1, 15) S + the sum over j of d(j, 15) outer(u[j], k[j])
//
// T and P do not depend on S. In the other three lines, each row of S is independent of the others.
// So each warp keeps 16 rows of S in fp32 accumulators for the whole sequence, and waits for no
// other warp from chunk to chunk. Only the operands of products are rounded to bf16.
//
// The block works on a tile of four chunks at a time, with block barriers between these phases:
//
// 1. TileIo::Prepare leaves q, k, v and the decays in shared memory, and Fetch starts the next
// loads.
// 2. MakeTriangle computes T and P for all four chunks in parallel.
// 3. StateRows::Update takes the chunks in order.
// 4. TileIo::Finish normalizes and gates `read`, and writes the output.
//
// Chunks are aligned to absolute positions, so the first tile may begin before the row does.
#include "base/math.h"
#include "kernels/cuda/deltanet/prefill_io.cuh"
#include "kernels/cuda/deltanet/prefill_products.cuh"
#include "kernels/cuda/launch/launch.cuh"

namespace nibble::cuda {
namespace {

template <int kDim>
__global__ void __launch_bounds__(2 * kDim, 1)
    RecurrencePrefillKernel(const __grid_constant__ Recurrence launch) {
  extern __shared__ __align__(16) std::byte shared[];
  auto& tile = *reinterpret_cast<TileMemory<kDim>*>(shared);
  PdlLaunchDependents();
  if (!launch.params.states_readable_early) PdlWait();
  const RecurrentRow row = launch.buffers.rows.data()[launch.params.decode_rows + blockIdx.y];
  const RecurrentHead<kDim> head{launch, static_cast<int>(blockIdx.x)};
  if (row.tokens == 0) return PdlWait();
  if (row.repeats != 0) return head.Repeat(row);
  const bool snapshots = row.snapshot != RecurrentRow::kNoState;

  StateRows<kDim> state(head.Matrix(row.from));
  TileIo<kDim> io(head, row, tile);
  PdlWait();
  // `start` is the tile's first token, counted from the row's. The first round only fetches.
#pragma unroll 1
  for (int start = -(row.first_position % kChunk) - kTile; start < row.tokens; start += kTile) {
    const bool works = start + kTile > 0;
    if (works) io.Prepare(start);
    if (start + kTile < row.tokens) io.Fetch(start + kTile);
    if (!works) continue;
    const int chunks = min(kChunks, CeilDiv(row.tokens - start, kChunk));
    __syncthreads();
    for (int task = WarpIndex(); task < 2 * kChunks; task += kDim / 16) {
      MakeTriangle(tile, task % kChunks, task / kChunks);
    }
    __syncthreads();
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk) {
      state.Update(tile, chunk);
      if (snapshots && start + (chunk + 1) * kChunk == row.snapshot_tokens) {
        state.Store(head.Matrix(row.snapshot));
      }
    }
    __syncthreads();
    io.Finish(start);
  }
  state.Store(head.Matrix(row.to));
  io.StoreHistory(row.to, row.tokens);
  io.StoreLastOutput(row.to, row.tokens);
  if (!snapshots) return;
  io.StoreHistory(row.snapshot, row.snapshot_tokens);
  io.StoreLastOutput(row.snapshot, row.snapshot_tokens);
}

}  // namespace

cudaError_t LaunchRecurrencePrefill(const Queue& queue, const Recurrence& recurrence) {
  const RecurrenceParams& p = recurrence.params;
  return WithRecurrentDim(p.heads.dim, [&]<int kDim>(std::integral_constant<int, kDim>) {
    const Grid grid{dim3(p.heads.value_heads, p.rows - p.decode_rows), 2 * kDim,
                    sizeof(TileMemory<kDim>)};
    return Launch<RecurrencePrefillKernel<kDim>>(queue, grid, recurrence);
  });
}

}  // namespace nibble::cuda
