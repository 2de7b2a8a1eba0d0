// The drafters' kernels. They mostly run on a few tokens, so what counts is how few loads wait for
// each other. None reads anything early.
#include "kernels/cuda/arch/formulas.cuh"
#include "kernels/cuda/attention/cache_store.cuh"
#include "kernels/cuda/drafting/drafting.h"
#include "kernels/cuda/launch/launch.cuh"

namespace nibble::cuda {
namespace {

constexpr int kJoinThreads = 1024, kJoinHeld = JoinParams::kMaxColumns / kJoinThreads;
constexpr int kWarpKernelThreads = 128;  // For the kernels in which each warp has its own work.

__device__ int GridWarp() { return blockIdx.x * (kWarpKernelThreads / 32) + WarpIndex(); }
Grid GridOfWarps(int warps) {
  return {dim3(CeilDiv(warps, kWarpKernelThreads / 32)), kWarpKernelThreads};
}

// A row of bf16 values, spread over a block's registers. Elements past its end are zero.
struct HeldRow {
  template <class Read>
  __device__ __forceinline__ void Load(Read read) {
#pragma unroll
    for (int i = 0; i < kJoinHeld; ++i) values[i] = column(i) < columns ? read(column(i)) : 0;
  }

  __device__ __forceinline__ void Normalize(const InnerNorm& norm) {
    __shared__ float warp_sums[32];
    if (norm.weight.empty()) return;
    HeldRow weights{columns};
    weights.Load([&](int at) { return norm.weight.data()[at]; });
    float sum = 0;
#pragma unroll
    for (const float value : values) sum = fmaf(value, value, sum);
    sum = LaneSum(sum);
    __syncthreads();
    if (LaneIndex() == 0) warp_sums[threadIdx.x / 32] = sum;
    __syncthreads();
    sum = LaneSum(LaneIndex() < blockDim.x / 32 ? warp_sums[LaneIndex()] : 0);
    const float scale = InverseRms(sum, columns, norm.eps);
#pragma unroll
    for (int i = 0; i < kJoinHeld; ++i) {
      values[i] = column(i) < columns ? RoundedToBf16(values[i] * scale * weights.values[i]) : 0;
    }
  }

  __device__ __forceinline__ void Store(Bf16* y) const {
#pragma unroll
    for (int i = 0; i < kJoinHeld; ++i) {
      if (column(i) < columns) y[column(i)] = ToBf16(values[i]);
    }
  }

  __device__ static int column(int i) { return threadIdx.x + i * blockDim.x; }

  int columns;
  float values[kJoinHeld];
};

// The first p.rows blocks take a row of features each, and any others an embedding.
__global__ void __launch_bounds__(kJoinThreads)
    JoinKernel(const __grid_constant__ JoinParams p, const __grid_constant__ JoinBuffers b,
               const __grid_constant__ TiledMatrix table) {
  PdlReleaseAndWait();
  const size_t row = blockIdx.x % p.rows;
  Bf16* y = b.y.data() + row * p.y_pitch;
  if (blockIdx.x >= p.rows) {
    const int given = b.ids.data()[row];
    const int id = given < 0 ? max(b.recent.data()[-1 - given], 0) : given;
    HeldRow embedding{table.columns};
    embedding.Load([&](int at) { return RoundedToBf16(ToFloat(table.At(id, at)) * p.scale); });
    embedding.Normalize(b.embedding_norm);
    return embedding.Store(y);
  }
  const Bf16* x = b.x.data() + (b.sources.empty() ? row : b.sources.data()[row]) * p.x_pitch;
  HeldRow features{p.columns};
  features.Load([&](int at) { return ToFloat(x[at]); });
  if (!b.copy.empty() && !p.copies_normed) features.Store(b.copy.data() + row * p.columns);
  features.Normalize(b.first_norm);
  features.Normalize(b.second_norm);
  if (!b.copy.empty() && p.copies_normed) features.Store(b.copy.data() + row * p.columns);
  features.Store(y + p.table.columns);
}

// A warp takes one key head or value head of one token and layer.
__global__ void AppendKeysKernel(const __grid_constant__ AppendKeysParams p,
                                 const __grid_constant__ AppendKeysBuffers b) {
  PdlReleaseAndWait();
  const int heads = 2 * p.cache.kv_heads, dim = p.cache.head_dim, warp = GridWarp();
  const int token = warp / (p.layers * heads), within = warp % (p.layers * heads);
  if (token >= p.tokens) return;
  const AppendKeysBuffers::Layer& layer = b.layers.data()[within / heads];
  const int head = within % heads, place = layer.places.data()[token];
  const int position = b.positions.data()[token];
  const Bf16* x = b.x.data() + static_cast<size_t>(token) * p.pitch + within * dim;
  float squares = 0;
#pragma unroll 4
  for (int i = LaneIndex(); i < dim; i += 32) squares = fmaf(ToFloat(x[i]), ToFloat(x[i]), squares);
  const float scale = InverseRms(LaneSum(squares), dim, layer.key_norm.eps);
  if (place < 0) return;

  const bool is_key = head < p.cache.kv_heads, normed = is_key && !layer.key_norm.weight.empty();
  const auto element = [&](int i) {
    return normed ? RoundedToBf16(ToFloat(x[i]) * scale * layer.key_norm.weight.data()[i])
                  : ToFloat(x[i]);
  };
  const int pairs = is_key ? p.rotation.rotary_dim / 2 : 0, distance = p.rotation.pairing_dim / 2;
  const auto cache = ScaledCache::Of(p.cache, layer.cache);
  const auto store = [&](int i, float value) {
    StoreInCache(cache, place, head, i, ToBf16(value));
  };
  for (int i = LaneIndex(); i < dim; i += 32) {
    if (i < pairs) {
      float first = element(i), second = element(i + distance);
      Rotate(first, second, CosAndSin(b.turns.data()[i], position), p.rotation.magnitude);
      store(i, first);
      store(i + distance, second);
    } else if (i < distance || i >= distance + pairs) {
      store(i, element(i));
    }
  }
}

__global__ void BlockConvolutionKernel(size_t count,
                                       const __grid_constant__ BlockConvolutionParams p,
                                       const __grid_constant__ BlockConvolutionBuffers b) {
  PdlReleaseAndWait();
  ForEachItem(count, [&](size_t i) { Convolve(p, b, i / p.columns, i % p.columns); });
}

// A block takes a row, with a warp for each candidate. The first warp then has a lane for each.
__global__ void __launch_bounds__(32 * kMaxTopLogprobs)
    SelectDraftsKernel(const __grid_constant__ SelectDraftsParams p,
                       const __grid_constant__ SelectDraftsBuffers b,
                       const __grid_constant__ TiledMatrix predecessors,
                       const __grid_constant__ TiledMatrix successors) {
  __shared__ float logits[kMaxTopLogprobs];
  __shared__ int tokens[kMaxTopLogprobs], draft;
  PdlReleaseAndWait();
  const int candidate = WarpIndex(), lane = LaneIndex(), rank = successors.columns;
  int32_t* ids = b.ids.data() + blockIdx.x * p.width;
  int before = ids[0];
  for (int j = 0; j + 1 < p.width; ++j) {
    const int entry = j * p.rows + blockIdx.x;
    const SampleRow& sample = b.samples.data()[entry];
    if (sample.slot < 0) return;
    const int token = CandidateToken(p, b, entry, candidate);
    const Bf16* hidden = b.hidden.data() + static_cast<size_t>(entry) * rank;
    float pair = 0;
#pragma unroll 2
    for (int r = lane; r < rank; r += 32) {
      pair = fmaf(ToFloat(predecessors.At(max(before, 0), r)) * ToFloat(hidden[r]),
                  ToFloat(successors.At(max(token, 0), r)), pair);
    }
    pair = LaneSum(pair);
    if (lane == 0) {
      tokens[candidate] = token;
      logits[candidate] = CandidateLogit(p, b, entry, token, pair);
    }
    __syncthreads();
    if (candidate == 0) {
      const float merit = lane < p.candidates
                              ? CandidateMerit(sample, logits, p.candidates, lane, tokens[lane])
                              : -INFINITY;
      const float best = LaneMax(merit);
      const int winner = __ffs(__ballot_sync(kAllLanes, merit == best)) - 1;
      if (lane == 0) ids[j + 1] = draft = best > -INFINITY ? tokens[winner] : kNonFiniteLogits;
    }
    __syncthreads();
    before = draft;
  }
}

// A warp takes one cluster of one row, and counts the better ones until there are enough.
__global__ void KeepClustersKernel(const __grid_constant__ KeepClustersParams p,
                                   const __grid_constant__ KeepClustersBuffers b) {
  constexpr int kRound = 256;
  PdlReleaseAndWait();
  const size_t row = GridWarp() / p.clusters;
  if (row >= p.rows) return;
  const int cluster = GridWarp() % p.clusters, size = p.vocabulary / p.clusters;
  const float* scores = b.scores.data() + row * p.clusters;
  const float own = scores[cluster];
  int better = 0;
  for (int first = 0; first < p.clusters && better < p.kept; first += kRound) {
    int found = 0;
#pragma unroll
    for (int i = 0; i < kRound; i += 32) {
      const int other = first + i + LaneIndex();
      found += other < p.clusters && scores[other] > own;
    }
    better += LaneSum(found);
  }
  if (better < p.kept) return;
  for (int i = LaneIndex(); i < size; i += 32) {
    b.logits.data()[row * p.vocabulary + b.tokens.data()[cluster * size + i]] = -kLargestLogit;
  }
}

}  // namespace

cudaError_t LaunchJoin(const Queue& queue, const JoinParams& p, const JoinBuffers& b,
                       const TiledMatrix& table) {
  // Few rows want many threads, to be quick. Many rows want few, to fit more blocks on an SM.
  const int each = p.rows <= queue.limits.sm_count ? 1 : kJoinHeld;
  const int threads = RoundUp(CeilDiv(std::max(p.columns, p.table.columns), each), 32);
  const Grid grid{dim3(p.rows * (p.table.columns > 0 ? 2 : 1)), std::min(threads, kJoinThreads)};
  return Launch<JoinKernel>(queue, grid, p, b, table);
}

template <>
cudaError_t Enqueue(const Queue& queue, const AppendKeysParams& p, const AppendKeysBuffers& b) {
  return Launch<AppendKeysKernel>(queue, GridOfWarps(p.tokens * p.layers * 2 * p.cache.kv_heads), p,
                                  b);
}

template <>
cudaError_t Enqueue(const Queue& queue, const BlockConvolutionParams& p,
                    const BlockConvolutionBuffers& b) {
  return Launch<BlockConvolutionKernel>(queue, GridFor(queue, b.y.size()), b.y.size(), p, b);
}

cudaError_t LaunchSelectDrafts(const Queue& queue, const SelectDraftsParams& p,
                               const SelectDraftsBuffers& b, const TiledMatrix& predecessors,
                               const TiledMatrix& successors) {
  return Launch<SelectDraftsKernel>(queue, {dim3(p.rows), 32 * p.candidates}, p, b, predecessors,
                                    successors);
}

template <>
cudaError_t Enqueue(const Queue& queue, const KeepClustersParams& p, const KeepClustersBuffers& b) {
  return Launch<KeepClustersKernel>(queue, GridOfWarps(p.rows * p.clusters), p, b);
}

}  // namespace nibble::cuda
