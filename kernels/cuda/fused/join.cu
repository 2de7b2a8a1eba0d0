// A block takes whole rows, and each thread keeps its columns' weights in registers, where it loads
// them before the PDL wait. In a decode step the kernel is all latency, and it needs few enough
// registers to start beside the product before it.
#include "base/math.h"
#include "kernels/cuda/arch/formulas.cuh"
#include "kernels/cuda/fused/join.h"
#include "kernels/cuda/launch/launch.cuh"

namespace nibble::cuda {
namespace {

constexpr int kMaxThreads = 512, kRunColumns = 8;
constexpr int kRegisters = 88, kSmThreads = 65536 / kRegisters;

// One thread's columns of a row: kRuns runs, which lie blockDim.x runs apart. Those past the row's
// end are zeros.
template <int kRuns>
struct Columns {
  float values[kRuns][kRunColumns] = {};

  template <class Body>
  __device__ static void ForEachRun(int width, Body body) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int column = (run * blockDim.x + threadIdx.x) * kRunColumns;
      if (column < width) body(run, column);
    }
  }
  template <class Body>
  __device__ static void ForEach(Body body) {
#pragma unroll
    for (int i = 0; i < kRuns * kRunColumns; ++i) body(i / kRunColumns, i % kRunColumns);
  }

  __device__ void LoadWeight(const OptionalNorm& norm) {
    using Run = Values<float, kRunColumns>;
    ForEachRun(norm.weight.size(), [&](int run, int column) {
      const Run loaded = *reinterpret_cast<const Run*>(norm.weight.data() + column);
#pragma unroll
      for (int i = 0; i < kRunColumns; ++i) values[run][i] = loaded[i];
    });
  }
  __device__ float Squares() const {
    float sum = 0;
    ForEach([&](int run, int i) { sum = fmaf(values[run][i], values[run][i], sum); });
    return sum;
  }
  __device__ void Scale(float scale, const Columns& weight) {
    ForEach(
        [&](int run, int i) { values[run][i] = values[run][i] * scale * weight.values[run][i]; });
  }
};

// The same columns in bf16.
template <int kRuns>
struct Packed {
  Values<uint32_t, kRunColumns / 2> runs[kRuns] = {};

  __device__ static Packed Of(const Columns<kRuns>& columns) {
    Packed packed;
    Columns<kRuns>::ForEach([&](int run, int i) {
      if (i % 2 == 0)
        packed.runs[run][i / 2] = Pack(columns.values[run][i], columns.values[run][i + 1]);
    });
    return packed;
  }
  __device__ Columns<kRuns> Widened() const {
    Columns<kRuns> columns;
    Columns<kRuns>::ForEach([&](int run, int i) {
      const float2 pair = Unpack(runs[run][i / 2]);
      columns.values[run][i] = i % 2 == 0 ? pair.x : pair.y;
    });
    return columns;
  }
  __device__ void Load(const Bf16* row, int width) {
    Columns<kRuns>::ForEachRun(width, [&](int run, int column) {
      runs[run] = *reinterpret_cast<const Values<uint32_t, kRunColumns / 2>*>(row + column);
    });
  }
  __device__ void Store(Bf16* row, int width) const {
    Columns<kRuns>::ForEachRun(width, [&](int run, int column) {
      *reinterpret_cast<Values<uint32_t, kRunColumns / 2>*>(row + column) = runs[run];
    });
  }
};

// Adds up two numbers over the block. Calls use the two buffers in turn, so one barrier is enough.
class BlockSums {
 public:
  __device__ float2 Of(float first, float second = 0) {
    constexpr int kWarps = kMaxThreads / 32;
    __shared__ float2 of_warps[2][kWarps];
    turn_ ^= 1;
    const float2 of_warp = {LaneSum(first), LaneSum(second)};
    if (LaneIndex() == 0) of_warps[turn_][threadIdx.x / 32] = of_warp;
    __syncthreads();
    const int warp = threadIdx.x % kWarps;
    const float2 part = warp < blockDim.x / 32 ? of_warps[turn_][warp] : float2{};
    return {LaneSum<kWarps>(part.x), LaneSum<kWarps>(part.y)};
  }

 private:
  int turn_ = 0;
};

template <bool kFull>
__global__ void __maxnreg__(kRegisters) BranchJoinKernel(const __grid_constant__ BranchJoin join) {
  constexpr int kRuns = kFull ? 1 : 2;
  constexpr int kBranches = kFull ? BranchJoin::kMaxBranches : 1,
                kOutputs = kFull ? BranchJoin::kMaxOutputs : 1;
  using Row = Columns<kRuns>;
  const BranchJoin::Branch* const branches = join.branches.data();
  const BranchJoin::Output* const outputs = join.outputs.data();
  const int width = join.width;
  PdlLaunchDependents();
  Row branch_weights[kBranches], joint_weight, output_weights[kOutputs];
#pragma unroll
  for (int i = 0; i < kBranches; ++i) branch_weights[i].LoadWeight(branches[i].norm);
  if (kFull) joint_weight.LoadWeight(join.joint_norm);
#pragma unroll
  for (int i = 0; i < kOutputs; ++i) output_weights[i].LoadWeight(outputs[i].norm);
  PdlWait();

  BlockSums sums;
#pragma unroll 1
  for (int token = blockIdx.x; token < join.tokens; token += gridDim.x) {
    const size_t at = static_cast<size_t>(token) * width;
    Packed<kRuns> residual, inputs[kBranches];
    residual.Load(join.residual.data() + at, width);
#pragma unroll
    for (int i = 0; i < kBranches; ++i)
      inputs[i].Load(branches[i].x.data() + at, branches[i].x.empty() ? 0 : width);
    if (threadIdx.x <= kBranches && token + 2 * gridDim.x < join.tokens) {
      const Bf16* from =
          threadIdx.x == kBranches ? join.residual.data() : branches[threadIdx.x].x.data();
      if (from != nullptr)
        PrefetchToL2(from + at + size_t{2} * gridDim.x * width, width * sizeof(Bf16));
    }

    if (!branches[0].x.empty()) {
      const float2 squares = sums.Of(inputs[0].Widened().Squares(),
                                     kFull ? inputs[kBranches - 1].Widened().Squares() : 0);
      Row joint;
#pragma unroll
      for (int b = 0; b < kBranches; ++b) {
        Row branch = inputs[b].Widened();
        const OptionalNorm& norm = branches[b].norm;
        if (!norm.weight.empty())
          branch.Scale(InverseRms(b == 0 ? squares.x : squares.y, width, norm.eps),
                       branch_weights[b]);
        Row::ForEach([&](int run, int i) { joint.values[run][i] += branch.values[run][i]; });
      }
      if (kFull && !join.joint_norm.weight.empty()) {
        joint.Scale(InverseRms(sums.Of(joint.Squares()).x, width, join.joint_norm.eps),
                    joint_weight);
      }
      Row h = residual.Widened();
      Row::ForEach([&](int run, int i) {
        h.values[run][i] =
            fmaf(join.residual_scale, joint.values[run][i], h.values[run][i]) * join.output_scale;
      });
      residual = Packed<kRuns>::Of(h);
      residual.Store(join.residual.data() + at, width);
    }

    if (outputs[0].y.empty()) continue;
    const float squares = sums.Of(residual.Widened().Squares()).x;
#pragma unroll
    for (int i = 0; i < kOutputs; ++i) {
      if (outputs[i].y.empty()) break;
      Row normed = residual.Widened();
      normed.Scale(InverseRms(squares, width, outputs[i].norm.eps), output_weights[i]);
      Packed<kRuns>::Of(normed).Store(outputs[i].y.data() + at, width);
    }
  }
}

}  // namespace

cudaError_t LaunchBranchJoin(const Queue& queue, const BranchJoin& join) {
  static_assert(kMaxThreads * kRunColumns == BranchJoin::kMaxFullWidth);
  const bool full = join.width <= BranchJoin::kMaxFullWidth;
  const int threads = RoundUp(CeilDiv(join.width, (full ? 1 : 2) * kRunColumns), 32);
  const int blocks = queue.limits.sm_count * (kSmThreads / threads);
  const Grid grid{dim3(std::min(join.tokens, blocks)), threads};
  return full ? Launch<BranchJoinKernel<true>>(queue, grid, join)
              : Launch<BranchJoinKernel<false>>(queue, grid, join);
}

}  // namespace nibble::cuda
