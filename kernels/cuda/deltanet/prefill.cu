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
//
// One long prompt has fewer heads than the GPU has SMs. So a head then gets a team of blocks, which
// take its tiles in turn. Only phase 3 needs S, which goes from block to block through mailboxes:
//
//   block 0:  | 1, 2 of tile 0 | 3 | 4 | 1, 2 of tile 2 | 3 | 4 |
//   block 1:  | 1, 2 of tile 1 |   | 3 | 4 | 1, 2 of tile 3 | 3 | 4 |
#include "base/math.h"
#include "kernels/cuda/deltanet/prefill_io.cuh"
#include "kernels/cuda/deltanet/prefill_products.cuh"
#include "kernels/cuda/launch/launch.cuh"

namespace nibble::cuda {
namespace {

// With more blocks than this, the way of S through them takes longer than all else.
constexpr int kMaxTeam = 4;

// The row, in a form that tells ptxas that whole warps follow its branches.
__device__ RecurrentRow UniformRow(const RecurrentRow& row) {
  return {Uniform(row.first_token),
          Uniform(row.tokens),
          Uniform(row.first_position),
          Uniform(row.from),
          Uniform(row.to),
          Uniform(row.snapshot),
          Uniform(row.snapshot_tokens),
          Uniform(row.repeats)};
}

// The grid is [value heads][rows][team], and a team's blocks are all resident.
template <int kDim>
__global__ void __launch_bounds__(2 * kDim, 1)
    RecurrencePrefillKernel(const __grid_constant__ Recurrence launch, float4* mailboxes) {
  extern __shared__ __align__(16) std::byte shared[];
  auto& tile = *reinterpret_cast<TileMemory<kDim>*>(shared);
  PdlLaunchDependents();
  if (!launch.params.states_readable_early) PdlWait();
  const RecurrentRow row =
      UniformRow(launch.buffers.rows.data()[launch.params.decode_rows + blockIdx.y]);
  const RecurrentHead<kDim> head{launch, static_cast<int>(blockIdx.x)};
  const int member = blockIdx.z, team = gridDim.z, skipped = row.first_position % kChunk;
  const int tiles = CeilDiv(skipped + row.tokens, kTile);
  if (row.tokens == 0 || member >= tiles) return PdlWait();
  if (row.repeats != 0) return head.Repeat(row);
  const bool snapshots = row.snapshot != RecurrentRow::kNoState;
  // A block's tiles use two sets of mailboxes in turn, so a set is long empty when its next mail
  // comes.
  const auto mail_for = [&](int index) {
    const int set = (blockIdx.y * gridDim.x + blockIdx.x) * 2 * team + index % (2 * team);
    return mailboxes + set * (kDim * kDim / 4);
  };

  const int from = member == 0 ? row.from : RecurrentRow::kNoState;
  StateRows<kDim> state(head.Matrix(from));
  TileIo<kDim> io(head, row, from, tile);
  PdlWait();
  // The first round only fetches.
#pragma unroll 1
  for (int index = member - team; index < tiles; index += team) {
    const int start = index * kTile - skipped;  // The tile's first token, counted from the row's.
    if (index >= 0) io.Prepare(start);
    if (index + team < tiles) io.Fetch(start + team * kTile);
    if (index < 0) continue;
    const int chunks = min(kChunks, CeilDiv(row.tokens - start, kChunk));
    __syncthreads();
    for (int task = WarpIndex(); task < 2 * kChunks; task += kDim / 16) {
      MakeTriangle(tile, task % kChunks, task / kChunks);
    }
    __syncthreads();
    if (team > 1 && index > 0) state.Receive(mail_for(index));
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk) {
      state.Update(tile, chunk);
      if (snapshots && start + (chunk + 1) * kChunk == row.snapshot_tokens) {
        state.Store(head.Matrix(row.snapshot));
      }
    }
    if (team > 1 && index + 1 < tiles) state.Send(mail_for(index + 1));
    __syncthreads();
    if (team > 1) FenceGpu();
    io.Finish(start);
  }
  const auto had_last_of = [&](int taken) {
    return (skipped + taken - 1) / kTile % team == member;
  };
  if (had_last_of(row.tokens)) {
    state.Store(head.Matrix(row.to));
    io.StoreHistory(row.to, row.tokens);
    io.StoreLastOutput(row.to, row.tokens);
  }
  if (!snapshots || !had_last_of(row.snapshot_tokens)) return;
  io.StoreHistory(row.snapshot, row.snapshot_tokens);
  io.StoreLastOutput(row.snapshot, row.snapshot_tokens);
}

}  // namespace

cudaError_t LaunchRecurrencePrefill(const Queue& queue, const Recurrence& recurrence) {
  const RecurrenceParams& p = recurrence.params;
  const int rows = p.rows - p.decode_rows;
  const int team = std::clamp(
      std::min(queue.limits.sm_count / (p.heads.value_heads * rows), CeilDiv(p.tokens, kTile)), 1,
      kMaxTeam);
  return WithRecurrentDim(p.heads.dim, [&]<int kDim>(std::integral_constant<int, kDim>) {
    const Grid grid{dim3(p.heads.value_heads, rows, team), 2 * kDim, sizeof(TileMemory<kDim>)};
    return Launch<RecurrencePrefillKernel<kDim>>(queue, grid, recurrence, queue.mailboxes);
  });
}

}  // namespace nibble::cuda
