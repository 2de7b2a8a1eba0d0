// Sampling and scoring, a block for each row. Nothing is sorted: top-k and top-p find their
// thresholds by radix selection, on integer weights whose sums do not depend on their order.
#include "kernels/cuda/formulas.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/sampling.h"

namespace nibble::cuda {
namespace {

constexpr int kThreads = 1024;

// The larger of two ranks has the higher value, or else the lower token.
using Rank = unsigned long long;
__device__ Rank RankOf(float value, int token) {
  return Rank{KeyOf(value)} << 32 | static_cast<uint32_t>(~token);
}
__device__ float RankValue(Rank rank) { return ValueOf(rank >> 32); }
__device__ int RankToken(Rank rank) { return static_cast<int>(~static_cast<uint32_t>(rank)); }

// Every thread gets the result, and the order of the operations is fixed.
template <class T, class Combine>
__device__ T BlockReduce(T value, Combine combine) {
  __shared__ T of_warps[kThreads / 32];
  const auto over_lanes = [&](T v) {
    for (int step = 16; step > 0; step /= 2) v = combine(v, __shfl_xor_sync(kAllLanes, v, step));
    return v;
  };
  value = over_lanes(value);
  __syncthreads();
  if (LaneIndex() == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  return over_lanes(of_warps[LaneIndex()]);
}

// A row of logits as the sampler sees them. They are adjusted at each reading, because the scores
// need them as they were.
struct Candidates {
  const float* logits;
  int count;
  const TokenState* states = nullptr;
  const SampleRow* row = nullptr;

  // Calls visit(value, token) for this thread's share.
  template <class Visit>
  __device__ void ForEach(Visit visit) const {
    constexpr int kBatch = 8;  // Loads that travel together.
    for (int first = threadIdx.x; first < count; first += kBatch * kThreads) {
      float values[kBatch];
      TokenState known[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int token = min(first + i * kThreads, count - 1);
        values[i] = logits[token];
        if (states != nullptr) known[i] = states[token];
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kThreads >= count) break;
        visit(states != nullptr ? AdjustLogit(values[i], known[i], *row) : FiniteLogit(values[i]),
              first + i * kThreads);
      }
    }
  }

  // The highest of rank(value, token).
  template <class Ranker>
  __device__ Rank Best(Ranker rank) const {
    Rank best = 0;
    ForEach([&](float value, int token) { best = max(best, rank(value, token)); });
    return BlockReduce(best, [](Rank a, Rank b) { return max(a, b); });
  }
  __device__ Rank Best() const {
    return Best([](float value, int token) { return RankOf(value, token); });
  }

  template <class Term>
  __device__ float Sum(Term term) const {
    float sum = 0;
    ForEach([&](float value, int) { sum += term(value); });
    return BlockReduce(sum, [](float a, float b) { return a + b; });
  }
};

// The highest value at or above which the candidates weigh needed(all their weight) or more.
template <class Weigh, class Needed>
__device__ float Threshold(const Candidates& candidates, Weigh weigh, Needed needed) {
  constexpr int kBinsEach = 4, kBins = kBinsEach * kThreads;
  __shared__ uint32_t bins[kBins];  // From the highest digit down.
  __shared__ uint32_t of_warps[kThreads / 32], found_digit, found_need;
  uint32_t prefix = 0, need = 0;
#pragma unroll 1
  for (int shift = 20; shift >= 0; shift -= 10) {  // Digits of 12, 10 and 10 bits.
    uint32_t* mine = bins + kBinsEach * threadIdx.x;
    for (int i = 0; i < kBinsEach; ++i) mine[i] = 0;
    __syncthreads();
    candidates.ForEach([&](float value, int) {
      const uint32_t digit = (KeyOf(value) - prefix) >> shift;
      if (shift < 20 && digit >= 1024) return;
      if (const uint32_t weight = weigh(value)) atomicAdd(&bins[kBins - 1 - digit], weight);
    });
    __syncthreads();

    uint32_t sum = 0;
    for (int i = 0; i < kBinsEach; ++i) sum += mine[i];
    const uint32_t through_mine = LanePrefixSum(sum);
    if (LaneIndex() == 31) of_warps[threadIdx.x / 32] = through_mine;
    __syncthreads();
    const uint32_t of_warp = of_warps[LaneIndex()], total = LaneSum(of_warp);
    uint32_t above = LaneSum(LaneIndex() < threadIdx.x / 32 ? of_warp : 0) + through_mine - sum;
    if (shift == 20) need = min(max(needed(total), 1u), total);
    for (int i = 0; i < kBinsEach; above += mine[i++]) {
      if (above < need && above + mine[i] >= need) {
        found_digit = kBins - 1 - (kBinsEach * threadIdx.x + i);
        found_need = need - above;
      }
    }
    __syncthreads();
    prefix |= found_digit << shift;
    need = found_need;
  }
  return ValueOf(prefix);
}

__device__ int Draw(const Candidates& candidates, const SampleRow& row) {
  const SamplingSettings& settings = row.settings;
  const Rank greedy = candidates.Best();
  const float best = RankValue(greedy);
  if (settings.temperature < kMinTemperature || best == -INFINITY) return RankToken(greedy);

  const float inverse_temperature = 1 / settings.temperature;
  const auto log_odds = [&](float value) { return (value - best) * inverse_temperature; };
  float lowest = -INFINITY;
  if (settings.top_k > 0 && settings.top_k < candidates.count) {
    lowest = Threshold(
        candidates, [](float) { return 1u; },
        [&](uint32_t) { return static_cast<uint32_t>(settings.top_k); });
  }
  if (settings.top_p < 1) {
    const auto odds = [&](float value) { return value >= lowest ? expf(log_odds(value)) : 0; };
    const float unit = 0x1p30f / candidates.Sum(odds);
    lowest = Threshold(
        candidates, [&](float value) { return __float2uint_rn(odds(value) * unit); },
        [&](uint32_t total) { return __double2uint_ru(double{settings.top_p} * total); });
  }
  const float least_log_odds = logf(settings.min_p);
  const uint64_t key = NoiseKey(row);
  return RankToken(candidates.Best([&](float value, int token) -> Rank {
    if (value < lowest || log_odds(value) < least_log_odds) return 0;
    return RankOf(log_odds(value) + GumbelNoise(key, token), token);
  }));
}

__global__ void __launch_bounds__(kThreads)
    SampleKernel(const SampleParams params, const float* logits, const SampleRow* rows,
                 TokenState* all_states, int32_t* recent, int32_t* tokens) {
  TakeTurn();
  __shared__ __align__(8) std::byte settings[sizeof(SampleRow)];  // Saves registers.
  auto& row = reinterpret_cast<SampleRow&>(settings);
  if (threadIdx.x == 0) row = rows[blockIdx.x];
  __syncthreads();
  if (row.slot < 0) return;
  const size_t vocabulary = params.vocabulary;
  TokenState* states = row.use_state ? all_states + row.slot * vocabulary : nullptr;
  const int token = Draw({logits + blockIdx.x * vocabulary, params.sampleable, states, &row}, row);
  if (threadIdx.x > 0) return;
  tokens[blockIdx.x] = recent[row.slot] = token;
  if (states != nullptr) ++states[token].marks;
}

__global__ void __launch_bounds__(kThreads)
    ScoreKernel(int vocabulary, const float* logits, const int32_t* tokens,
                const int32_t* top_counts, PositionScores* all_scores) {
  TakeTurn();
  const int top_count = top_counts[blockIdx.x];
  if (top_count < 0) return;
  const Candidates row{logits + size_t{blockIdx.x} * vocabulary, vocabulary};
  Rank rank = row.Best();
  const float best = RankValue(rank);
  const float log_total = logf(row.Sum([&](float value) { return expf(value - best); }));
  PositionScores& scores = all_scores[blockIdx.x];
  if (threadIdx.x == 0) {
    scores.logprob = FiniteLogit(row.logits[tokens[blockIdx.x]]) - best - log_total;
  }
  for (int i = 0; i < top_count; ++i) {
    if (i > 0) {
      rank = row.Best([last = rank](float value, int token) {
        const Rank other = RankOf(value, token);
        return other < last ? other : 0;
      });
    }
    if (threadIdx.x == 0) scores.top[i] = {RankToken(rank), RankValue(rank) - best - log_total};
  }
}

}  // namespace

cudaError_t Enqueue(const Queue& queue, const SampleParams& p, const SampleBuffers& b) {
  return Launch<SampleKernel>(queue, {dim3(p.rows), kThreads}, p, b.logits.data(), b.rows.data(),
                              b.states.data(), b.recent.data(), b.tokens.data());
}

cudaError_t Enqueue(const Queue& queue, const ScoreParams& p, const ScoreBuffers& b) {
  return Launch<ScoreKernel>(queue, {dim3(p.rows), kThreads}, p.vocabulary, b.logits.data(),
                             b.tokens.data(), b.top_counts.data(), b.scores.data());
}

}  // namespace nibble::cuda
