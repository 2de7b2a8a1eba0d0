// Sampling and scoring, a team of blocks for each row. Nothing is sorted: top-k and top-p find
// their thresholds by radix selection, on integer weights whose sums do not depend on their order.
#include "kernels/cuda/arch/formulas.cuh"
#include "kernels/cuda/sampling/team.cuh"
#include "kernels/spec/sampling.h"

namespace nibble::cuda {
namespace {

// A thread has about kEach candidates, and keeps kHeld of them in registers.
constexpr int kEach = 16;
#if __CUDA_ARCH__ >= 1000
constexpr int kHeld = 8;
#else
constexpr int kHeld = kEach;
#endif

// The larger of two ranks has the higher value, or else the lower token.
using Rank = unsigned long long;
__device__ Rank RankOf(float value, int token) {
  return Rank{OrderedKey(value)} << 32 | static_cast<uint32_t>(~token);
}
__device__ float RankValue(Rank rank) { return FromOrderedKey(rank >> 32); }
__device__ int RankToken(Rank rank) { return static_cast<int>(~static_cast<uint32_t>(rank)); }
__device__ int GreedyToken(Rank best) {
  return RankValue(best) == INFINITY ? kNonFiniteLogits : RankToken(best);
}

// A row of logits as the sampler sees them. The row itself stays as it is, for the scores.
class Candidates {
 public:
  struct Source {
    const float* logits;
    int count;
    const TokenState* states = nullptr;
    const uint32_t* mask = nullptr;
    const SampleRow* row = nullptr;
  };

  __device__ Candidates(Team& team, const Source& source) : team_(team), source_(source) {
    const auto token = [&](int i) {
      return min(team.thread() + i * team.threads(), source.count - 1);
    };
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held_[i] = source.logits[token(i)];
    constexpr int kBatch = kHeld / 2;  // Loads that travel together.
#pragma unroll
    for (int first = 0; first < kHeld; first += kBatch) {
      TokenState known[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) known[i] = StateOf(token(first + i));
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        held_[first + i] = Adjusted(held_[first + i], known[i], token(first + i));
    }
  }

  __device__ Team& team() const { return team_; }
  __device__ int count() const { return source_.count; }

  // Calls visit(value, token) for this thread's share.
  template <class Visit>
  __device__ __forceinline__ void ForEach(Visit visit) const {
    int token = Opaque(team_.thread());
#pragma unroll
    for (int i = 0; i < kHeld; ++i, token += team_.threads()) {
      if (token < count()) visit(held_[i], token);
    }
#pragma unroll 1
    for (; token < count(); token += team_.threads()) {
      visit(Adjusted(source_.logits[token], StateOf(token), token), token);
    }
  }

  // The highest of rank(value, token).
  template <class Ranker>
  __device__ __forceinline__ Rank Best(Ranker rank) const {
    Rank best = 0;
    ForEach([&](float value, int token) { best = max(best, rank(value, token)); });
    return team_.Reduce(best, [](Rank a, Rank b) { return max(a, b); });
  }
  __device__ __forceinline__ Rank Best() const {
    return Best([](float value, int token) { return RankOf(value, token); });
  }

  template <class Term>
  __device__ __forceinline__ float Sum(Term term) const {
    float sum = 0;
    ForEach([&](float value, int) { sum += term(value); });
    return team_.Reduce(sum, [](float a, float b) { return a + b; });
  }

 private:
  __device__ TokenState StateOf(int token) const {
    return source_.states != nullptr ? source_.states[token] : TokenState{};
  }
  // A logit that is not finite becomes plus infinity on every path, as in ScreenLogit. One test
  // ahead of all three would spill registers.
  __device__ float Adjusted(float logit, TokenState state, int token) const {
    if (source_.mask != nullptr && !MaskAllows(source_.mask, token)) {
      return IsFinite(logit) ? -INFINITY : INFINITY;
    }
    if (source_.states == nullptr) return ScreenLogit(logit);
    return IsFinite(logit) ? AdjustLogit(logit, state, *source_.row) : INFINITY;
  }

  Team& team_;
  const Source& source_;
  float held_[kHeld];
};

// The highest value at or above which the candidates weigh needed(all their weight) or more.
template <class Weigh, class Needed>
__device__ __forceinline__ float Threshold(const Candidates& candidates, Weigh weigh,
                                           Needed needed) {
  constexpr int kBins = 2 * kTeamThreads;
  __shared__ __align__(8) uint32_t bins[kBins];  // From the highest digit down.
  __shared__ uint32_t of_warps[kTeamThreads / 32], found_digit, found_need;
  uint32_t prefix = 0, need = 0;
#pragma unroll 1
  for (int above_bits = 32; above_bits > 0; above_bits -= 11) {  // Digits of 11, 11 and 10 bits.
    const int shift = max(0, above_bits - 11);
    uint2& own_bins = reinterpret_cast<uint2*>(bins)[threadIdx.x];
    own_bins = {};
    __syncthreads();
    candidates.ForEach([&](float value, int) {
      const uint32_t digit = (OrderedKey(value) ^ prefix) >> shift;
      if (digit >> (above_bits - shift) != 0) return;
      if (const uint32_t weight = weigh(value)) atomicAdd(&bins[kBins - 1 - digit], weight);
    });
    __syncthreads();

    const uint2 pooled = candidates.team().SumAcross(own_bins);
    const uint32_t mine[] = {pooled.x, pooled.y}, sum = pooled.x + pooled.y;
    const uint32_t through_mine = LanePrefixSum(sum);
    if (LaneIndex() == 31) of_warps[threadIdx.x / 32] = through_mine;
    __syncthreads();
    const uint32_t of_warp = of_warps[LaneIndex()], total = LaneSum(of_warp);
    uint32_t above = LaneSum(LaneIndex() < threadIdx.x / 32 ? of_warp : 0) + through_mine - sum;
    if (above_bits == 32) need = min(max(needed(total), 1u), total);
    for (int i = 0; i < 2; above += mine[i++]) {
      if (above < need && above + mine[i] >= need) {
        found_digit = kBins - 1 - (2 * threadIdx.x + i);
        found_need = need - above;
      }
    }
    __syncthreads();
    prefix |= found_digit << shift;
    need = found_need;
  }
  return FromOrderedKey(prefix);
}

__device__ __forceinline__ int Draw(const Candidates& candidates, const SampleRow& row) {
  const SamplingSettings& settings = row.settings;
  const Rank greedy = candidates.Best();
  const float best = RankValue(greedy);
  if (settings.temperature < kMinTemperature || !IsFinite(best)) return GreedyToken(greedy);

  const float inverse_temperature = 1 / settings.temperature;
  const auto log_odds = [&](float value) { return (value - best) * inverse_temperature; };
  float lowest = -INFINITY;
  if (settings.top_k > 0 && settings.top_k < candidates.count()) {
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

__device__ void StoreToken(const SampleBuffers& buffers, int index, int slot, int token) {
  buffers.tokens.data()[index] = token;
  buffers.recent.data()[slot] = max(token, 0);
}

__device__ bool IsPlainlyGreedy(const SampleRow& row) {
  return row.settings.temperature < kMinTemperature && !row.use_state && row.mask < 0;
}

// Where there are rows for most blocks, such a row's one pass is faster without a team.
__device__ __forceinline__ void DrawPlainlyGreedyRows(const SampleParams& params,
                                                      const SampleBuffers& buffers) {
  PdlWait();
  for (int index = blockIdx.x; index < params.rows; index += gridDim.x) {
    const SampleRow& row = buffers.rows.data()[index];
    if (row.slot < 0 || !IsPlainlyGreedy(row)) continue;
    const float* logits = buffers.logits.data() + static_cast<size_t>(index) * params.vocabulary;
    float best = -INFINITY;
    int best_token = 0;
    for (int first = threadIdx.x; first < params.sampleable; first += kHeld * kTeamThreads) {
      float values[kHeld];
#pragma unroll
      for (int i = 0; i < kHeld; ++i)
        values[i] = logits[min(first + i * kTeamThreads, params.sampleable - 1)];
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        const float value = ScreenLogit(values[i]);
        if (value > best) best_token = min(first + i * kTeamThreads, params.sampleable - 1);
        best = fmaxf(best, value);
      }
    }
    const Rank rank =
        Team::ReduceInBlock(RankOf(best, best_token), [](Rank a, Rank b) { return max(a, b); });
    if (threadIdx.x == 0) StoreToken(buffers, index, row.slot, GreedyToken(rank));
  }
}

__global__ void __launch_bounds__(kTeamThreads)
    SampleKernel(const __grid_constant__ TeamLaunch launch,
                 const __grid_constant__ SampleParams params,
                 const __grid_constant__ SampleBuffers buffers) {
  PdlLaunchDependents();
  // These are in shared memory to save registers.
  __shared__ __align__(8) std::byte row_bytes[sizeof(SampleRow)],
      source_bytes[sizeof(Candidates::Source)];
  auto& row = reinterpret_cast<SampleRow&>(row_bytes);
  auto& source = reinterpret_cast<Candidates::Source&>(source_bytes);
  const size_t vocabulary = params.vocabulary;
  Team team(launch);
  const bool many = params.rows > 3 * team.count();
  if (many) DrawPlainlyGreedyRows(params, buffers);
  for (int index = team.index(); index < params.rows; index += team.count()) {
    __syncthreads();
    if (threadIdx.x == 0) {
      row = buffers.rows.data()[index];
      const size_t mask_words = MaskWords(params.vocabulary);
      source = {buffers.logits.data() + index * vocabulary, params.sampleable,
                row.use_state ? buffers.states.data() + row.slot * vocabulary : nullptr,
                row.mask >= 0 ? buffers.masks.data() + row.mask * mask_words : nullptr, &row};
    }
    __syncthreads();
    PdlWait();  // No kernel writes the rows.
    if (row.slot < 0 || (many && IsPlainlyGreedy(row))) continue;
    const int token = Draw({team, source}, row);
    if (team.thread() > 0) continue;
    StoreToken(buffers, index, row.slot, token);
    if (row.use_state && token >= 0) ++buffers.states.data()[row.slot * vocabulary + token].marks;
  }
}

__global__ void __launch_bounds__(kTeamThreads)
    ScoreKernel(const __grid_constant__ TeamLaunch launch,
                const __grid_constant__ ScoreParams params,
                const __grid_constant__ ScoreBuffers buffers) {
  PdlReleaseAndWait();
  Team team(launch);
  for (int index = team.index(); index < params.rows; index += team.count()) {
    const int top_count = buffers.top_counts.data()[index];
    if (top_count < 0) continue;
    const Candidates::Source source{
        buffers.logits.data() + static_cast<size_t>(index) * params.vocabulary, params.vocabulary};
    const Candidates row(team, source);
    Rank rank = row.Best();
    const float best = RankValue(rank);
    const float log_total = logf(row.Sum([&](float value) { return expf(value - best); }));
    PositionScores& scores = buffers.scores.data()[index];
    if (team.thread() == 0) {
      // An infinite `best` has made log_total NaN.
      const int token = max(buffers.tokens.data()[index], 0);
      scores.logprob = ScreenLogit(source.logits[token]) - best - log_total;
    }
    for (int i = 0; i < top_count; ++i) {
      if (i > 0) {
        rank = row.Best([last = rank](float value, int token) {
          const Rank other = RankOf(value, token);
          return other < last ? other : 0;
        });
      }
      if (team.thread() == 0) scores.top[i] = {RankToken(rank), RankValue(rank) - best - log_total};
    }
  }
}

}  // namespace

template <>
cudaError_t Enqueue(const Queue& queue, const SampleParams& p, const SampleBuffers& b) {
  const auto launch = TeamLaunch::Of(queue, CeilDiv(p.sampleable, kEach * kTeamThreads));
  return Launch<SampleKernel>(queue, launch.GridFor(queue, p.rows), launch, p, b);
}

template <>
cudaError_t Enqueue(const Queue& queue, const ScoreParams& p, const ScoreBuffers& b) {
  const auto launch = TeamLaunch::Of(queue, CeilDiv(p.vocabulary, kEach * kTeamThreads));
  return Launch<ScoreKernel>(queue, launch.GridFor(queue, p.rows), launch, p, b);
}

}  // namespace nibble::cuda
