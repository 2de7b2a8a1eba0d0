// LoRA's term, scale * B (A x), for tokens with any mix of adapters, in two launches on mma.sync.
// blockIdx.y is a group of up to 32 tokens with one adapter.
//
// 1. ShrinkKernel multiplies by A. It splits K into segments of 1,024 columns, and leaves each
//    segment's fp32 sums in the workspace, as [token][part][segment][rank].
// 2. ExpandKernel adds up the segments in order, and multiplies by B.
//
// Both load their weights straight into registers, before the PDL wait. The tensor cores accept any
// order along K that both operands agree on, so a lane takes neighbouring columns, in one load.
#include "kernels/cuda/arch/ptx.cuh"
#include "kernels/cuda/launch/launch.cuh"
#include "kernels/cuda/lora/low_rank.h"

namespace nibble::cuda {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps;
constexpr int kTokens = AdapterGroup::kMaxTokens;
constexpr int kChunkColumns = 32;  // Four lanes load 8 columns each.
constexpr int kWarpChunks = LowRankParams::kSegmentColumns / kWarps / kChunkColumns;
constexpr int kRunRows = 32, kWarpRuns = 2, kBlockRows = kWarps * kWarpRuns * kRunRows;

struct Work {
  LowRankProduct product;
  int segments;

  __device__ const AdapterGroup& group() const { return product.buffers.groups.data()[blockIdx.y]; }
  __device__ LowRank FactorsOf(int part) const {
    const int adapter = group().adapter;
    if (adapter == kNoAdapter) return {};
    return product.buffers.factors.data()[adapter * product.parts + part];
  }
  // Returns one token's sums for one part, as [segments][max_rank].
  __device__ float* SumsOf(int token, int part) const {
    return product.buffers.workspace.data() +
           (static_cast<size_t>(token) * product.parts + part) * segments * product.params.max_rank;
  }
};

template <class Words>
__device__ Words LoadIf(bool wanted, const Bf16* from) {
  return wanted ? __ldcg(reinterpret_cast<const Words*>(from)) : Words{};
}

// With a signal, the grid has one more part, whose first block drives the signal. It turns the
// signal off before any later kernel can start, and on after its own PDL wait.
__device__ void Announce(unsigned* signal) {
  if (blockIdx.x + blockIdx.y > 0) return;
  if (threadIdx.x == 0) {
    SetSignal(signal, false);
    __threadfence();
  }
  __syncthreads();
  PdlReleaseAndWait();
  if (threadIdx.x == 0) SetSignal(signal, true);
}

// A block takes one group, one segment of the columns, and kRankStep rows of one part's `a`.
__global__ void __launch_bounds__(kThreads) ShrinkKernel(const __grid_constant__ Work work) {
  __shared__ float warp_sums[kWarps][kTokens][kRankStep + 4];
  const LowRankProduct& product = work.product;
  const int columns = product.params.columns, lane = LaneIndex(), warp = WarpIndex();
  const int segment = blockIdx.x % work.segments,
            first_rank = blockIdx.x / work.segments * kRankStep;
  const int part = blockIdx.z;
  if (product.x_readable_signal != nullptr && part == product.parts)
    return Announce(product.x_readable_signal);
  const int count = work.group().count;
  PdlLaunchDependents();
  const LowRank factors = work.FactorsOf(part);
  if (count == 0 || first_rank >= factors.rank) return PdlWait();

  const int first_column = (segment * kWarps + warp) * kWarpChunks * kChunkColumns + lane % 4 * 8;
  uint4 a[kWarpChunks][2];
#pragma unroll
  for (int i = 0; i < 2 * kWarpChunks; ++i) {
    const int column = first_column + i / 2 * kChunkColumns;
    const size_t rank = first_rank + lane / 4 + i % 2 * 8;
    a[i / 2][i % 2] = LoadIf<uint4>(column < columns, factors.a + rank * columns + column);
  }
  const int own_token = work.group().tokens[min(lane, count - 1)];
  // The blocks of a part prefetch its `b` into L2 between them.
  const int blocks = work.segments * factors.rank / kRankStep;
  for (int at = 32 * (blockIdx.x * kThreads + threadIdx.x);
       at < product.part_rows[part] * factors.rank; at += 32 * blocks * kThreads) {
    PrefetchToL2(factors.b + at);
  }
  PdlWait();

#pragma unroll 1
  for (int first = 0; first < count; first += 8) {
    const size_t token = __shfl_sync(kAllLanes, own_token, first + lane / 4);
    uint4 x[kWarpChunks];
#pragma unroll
    for (int i = 0; i < kWarpChunks; ++i) {
      const int column = first_column + i * kChunkColumns;
      x[i] = LoadIf<uint4>(column < columns && first + lane / 4 < count,
                           product.buffers.x.data() + token * columns + column);
    }
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < kWarpChunks; ++i) {
      Mma(sums, {a[i][0].x, a[i][1].x, a[i][0].y, a[i][1].y}, x[i].x, x[i].y);
      Mma(sums, {a[i][0].z, a[i][1].z, a[i][0].w, a[i][1].w}, x[i].z, x[i].w);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      warp_sums[warp][first + lane % 4 * 2 + i % 2][lane / 4 + i / 2 * 8] = sums[i];
  }
  __syncthreads();
  for (int first = 2 * warp; first < count; first += 2 * kWarps) {
    const int index = first + lane / kRankStep, rank = lane % kRankStep;
    const int token = __shfl_sync(kAllLanes, own_token, index);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kWarps; ++i) sum += warp_sums[i][index][rank];
    if (index < count)
      work.SumsOf(token, part)[segment * product.params.max_rank + first_rank + rank] = sum;
  }
}

// A warp's share of the second launch: runs of 32 rows, of which a lane finishes 8 neighbours.
class Expansion {
 public:
  __device__ Expansion(const Work& work) : work_(work), product_(work.product) {
    int block = blockIdx.x;
    for (; block >= CeilDiv(rows(), kBlockRows); ++part_) {
      block -= CeilDiv(rows(), kBlockRows);
      rows_before_ += rows();
    }
    first_row_ = block * kBlockRows + WarpIndex() * kWarpRuns * kRunRows;
    factors_ = work.FactorsOf(part_);
#pragma unroll
    for (int run = 0; run < kWarpRuns; ++run) {
      targets_[run] =
          Opaque(product_.order.Target(rows_before_ + OwnRow(run), product_.params.rows));
    }
  }

  __device__ int rank() const { return factors_.rank; }

  // The tokens are mma's A operand here, and `b` its B operand. Columns 2t and 2t + 1 of a run's
  // mma j are rows 8t + 2j and 8t + 2j + 1, so a lane ends up with 8 neighbouring rows.
  __device__ void LoadWeights(uint2 (&b)[4], int run, int first_rank) const {
    const int column = LaneIndex() / 4;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int row = first_row_ + run * kRunRows + column / 2 * 8 + 2 * j + column % 2;
      b[j] = LoadIf<uint2>(row < rows() && first_rank < rank(),
                           factors_.b + row * rank() + first_rank + LaneIndex() % 4 * 4);
    }
  }

  // Adds up the segments of the first launch. Each sum becomes two bf16 values, a high and a low
  // one, because so few terms make up a result that their rounding errors would not cancel.
  template <int kPitch>
  __device__ void Gather(const int* tokens, int count, Bf16 (*shrunk)[kTokens][kPitch]) const {
    for (int i = threadIdx.x; i < count * rank(); i += kThreads) {
      const float* from = work_.SumsOf(tokens[i / rank()], part_) + i % rank();
      float sum = 0;
#pragma unroll 1
      for (int first = 0; first < work_.segments; first += kAtOnce) {
        float parts[kAtOnce];
#pragma unroll
        for (int j = 0; j < kAtOnce; ++j) {
          parts[j] = first + j < work_.segments
                         ? __ldcg(from + (first + j) * product_.params.max_rank)
                         : 0;
        }
        for (const float part : parts) sum += part;
      }
      const Bf16 high = shrunk[0][i / rank()][i % rank()] = ToBf16(sum);
      shrunk[1][i / rank()][i % rank()] = ToBf16(sum - ToFloat(high));
    }
  }

  // A lane has sums for two tokens, g and g + 8 of the mma, and `half` says which of them `token`
  // is.
  __device__ void Store(int run, int token, int half, const float (&sums)[4][4]) const {
    const int row = OwnRow(run), all_rows = product_.params.rows;
    if (row >= rows()) return;
    Bf16* const first =
        product_.buffers.y.data() + static_cast<size_t>(token) * all_rows + targets_[run];
    if (all_rows % 8 != 0) {  // Only a plain product has such rows.
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (row + i >= all_rows) break;
        first[i] = ToBf16(fmaf(factors_.scale, sums[i / 2][2 * half + i % 2], ToFloat(first[i])));
      }
      return;
    }
    auto* y = reinterpret_cast<Values<uint32_t, 4>*>(first);
    Values<uint32_t, 4> pairs{};
    if (product_.adds) pairs = *y;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float2 before = Unpack(pairs[j]);
      pairs[j] = Pack(fmaf(factors_.scale, sums[j][2 * half], before.x),
                      fmaf(factors_.scale, sums[j][2 * half + 1], before.y));
    }
    *y = pairs;
  }

 private:
  static constexpr int kAtOnce = 8;

  __device__ int OwnRow(int run) const { return first_row_ + run * kRunRows + LaneIndex() % 4 * 8; }
  __device__ int rows() const { return product_.part_rows[part_]; }

  const Work& work_;
  const LowRankProduct& product_;
  int part_ = 0, rows_before_ = 0, first_row_;
  unsigned targets_[kWarpRuns];  // Where each run's OwnRow goes in the stacked matrix's RowOrder.
  LowRank factors_;
};

// A block takes one group, and kBlockRows rows of one part's `b`.
__global__ void __launch_bounds__(kThreads, 4) ExpandKernel(const __grid_constant__ Work work) {
  __shared__ __align__(8) Bf16 shrunk[2][kTokens][kMaxRank + kRankStep];
  __shared__ int tokens[kTokens];
  const int count = work.group().count, lane = LaneIndex();
  PdlLaunchDependents();
  const Expansion expansion(work);
  if (count == 0 || (expansion.rank() == 0 && work.product.adds)) return PdlWait();

  uint2 first_b[kWarpRuns][4];
#pragma unroll
  for (int run = 0; run < kWarpRuns; ++run) expansion.LoadWeights(first_b[run], run, 0);
  if (threadIdx.x < count) tokens[threadIdx.x] = work.group().tokens[threadIdx.x];
  __syncthreads();
  PdlWait();
  expansion.Gather(tokens, count, shrunk);
  __syncthreads();

#pragma unroll 1
  for (int first = 0; first < count; first += 16) {
    const int upper = first + lane / 4, lower = upper + 8;
#pragma unroll
    for (int run = 0; run < kWarpRuns; ++run) {
      float sums[4][4] = {};
      uint2 b[4] = {first_b[run][0], first_b[run][1], first_b[run][2], first_b[run][3]};
#pragma unroll 1
      for (int rank = 0; rank < expansion.rank(); rank += kRankStep) {
        if (rank > 0) expansion.LoadWeights(b, run, rank);
#pragma unroll
        for (const auto& part : shrunk) {
          const auto of = [&](int index) {
            return index < count
                       ? *reinterpret_cast<const uint2*>(&part[index][rank + lane % 4 * 4])
                       : uint2{};
          };
          const uint2 top = of(upper), bottom = of(lower);
#pragma unroll
          for (int j = 0; j < 4; ++j)
            Mma(sums[j], {top.x, bottom.x, top.y, bottom.y}, b[j].x, b[j].y);
        }
      }
      if (upper < count) expansion.Store(run, tokens[upper], 0, sums);
      if (lower < count) expansion.Store(run, tokens[lower], 1, sums);
    }
  }
}

}  // namespace

cudaError_t LaunchLowRank(const Queue& queue, const LowRankProduct& product) {
  const LowRankParams& params = product.params;
  const Work work{product, CeilDiv(params.columns, LowRankParams::kSegmentColumns)};
  const dim3 shrink(work.segments * params.max_rank / kRankStep, params.groups,
                    product.parts + (product.x_readable_signal != nullptr));
  if (const cudaError_t error = Launch<ShrinkKernel>(queue, {shrink, kThreads}, work)) return error;
  int blocks = 0;
  for (int part = 0; part < product.parts; ++part)
    blocks += CeilDiv(product.part_rows[part], kBlockRows);
  return Launch<ExpandKernel>(queue, {dim3(blocks, params.groups), kThreads}, work);
}

}  // namespace nibble::cuda
