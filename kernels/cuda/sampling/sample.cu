// Samples a token from each row of logits. A BlockGroup takes a row, and makes these passes over
// it:
//
// 1. An argmax, which is the answer if the row is greedy, and which detects logits that are not
//    finite.
// 2. For top-k, a radix selection in which each token weighs 1.
// 3. For top-p, a sum of the remaining probabilities, and a radix selection that weighs by them.
// 4. Gumbel-max: an argmax of logit / temperature + noise, over the tokens that the filters kept.
#include "kernels/cuda/sampling/candidates.cuh"
#include "kernels/cuda/sampling/radix_select.cuh"

namespace nibble::cuda {
namespace {

__device__ __forceinline__ int Draw(const Candidates& candidates, const SampleRow& row) {
  const SamplingSettings& settings = row.settings;
  const Rank greedy = candidates.Best();
  const float best = RankValue(greedy);
  if (settings.temperature < kMinTemperature || !IsFinite(best)) return GreedyToken(greedy);

  const float inverse_temperature = 1 / settings.temperature;
  const auto log_odds = [&](float value) { return (value - best) * inverse_temperature; };
  float lowest = -INFINITY;  // The lowest logit that top-k and top-p keep.
  if (settings.top_k > 0 && settings.top_k < candidates.count()) {
    lowest = Threshold(
        candidates, [](float) { return 1u; },
        [&](uint32_t) { return static_cast<uint32_t>(settings.top_k); });
  }
  if (settings.top_p < 1) {
    const auto odds = [&](float value) { return value >= lowest ? expf(log_odds(value)) : 0; };
    // The probabilities become fixed-point weights that add up to about 2^30.
    const float unit = 0x1p30f / candidates.Sum(odds);
    lowest = Threshold(
        candidates, [&](float value) { return __float2uint_rn(odds(value) * unit); },
        [&](uint32_t total) { return __double2uint_ru(double{settings.top_p} * total); });
  }
  const float least_log_odds = logf(settings.min_p);
  const uint64_t key = NoiseKey(row);
  return RankToken(candidates.Best([&](float value, int token) -> Rank {
    if (value < lowest || log_odds(value) < least_log_odds) return 0;
    return RankOf(log_odds(value) + GumbelNoise(key, candidates.IdOf(token)), token);
  }));
}

__device__ void StoreToken(const SampleParams& params, const SampleBuffers& buffers, int index,
                           int token) {
  const bool maps = token >= 0 && !buffers.token_ids.empty();
  buffers.tokens.data()[index * params.token_pitch] =
      maps ? buffers.token_ids.data()[token] : token;
}

__device__ bool IsPlainlyGreedy(const SampleRow& row) {
  return row.settings.temperature < kMinTemperature && !row.use_state && row.mask < 0;
}

// A plainly greedy row needs only one pass. In a large batch it is faster to give each such row to
// one block than to pass the rows through the few groups.
__device__ __forceinline__ void DrawPlainlyGreedyRows(const SampleParams& params,
                                                      const SampleBuffers& buffers) {
  PdlWait();
  for (int index = blockIdx.x; index < params.rows; index += gridDim.x) {
    const SampleRow& row = buffers.rows.data()[index];
    if (row.slot < 0 || !IsPlainlyGreedy(row)) continue;
    const float* logits = buffers.logits.data() + static_cast<size_t>(index) * params.vocabulary;
    float best = -INFINITY;
    int best_token = 0;
    for (int first = threadIdx.x; first < params.sampleable; first += kHeld * kSamplerThreads) {
      float values[kHeld];
#pragma unroll
      for (int i = 0; i < kHeld; ++i)
        values[i] = logits[min(first + i * kSamplerThreads, params.sampleable - 1)];
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        const float value = ScreenLogit(values[i]);
        if (value > best) best_token = min(first + i * kSamplerThreads, params.sampleable - 1);
        best = fmaxf(best, value);
      }
    }
    const Rank rank = BlockGroup::ReduceInBlock(RankOf(best, best_token),
                                                [](Rank a, Rank b) { return max(a, b); });
    if (threadIdx.x == 0) StoreToken(params, buffers, index, GreedyToken(rank));
  }
}

__global__ void __launch_bounds__(kSamplerThreads)
    SampleKernel(const __grid_constant__ GroupLaunch launch,
                 const __grid_constant__ SampleParams params,
                 const __grid_constant__ SampleBuffers buffers) {
  PdlLaunchDependents();
  // The row and its source are kept in shared memory, to save registers.
  __shared__ __align__(8) std::byte row_bytes[sizeof(SampleRow)],
      source_bytes[sizeof(Candidates::Source)];
  auto& row = reinterpret_cast<SampleRow&>(row_bytes);
  auto& source = reinterpret_cast<Candidates::Source&>(source_bytes);
  const size_t vocabulary = params.vocabulary;
  BlockGroup group(launch);
  const bool many = params.rows > 3 * group.count();
  if (many) DrawPlainlyGreedyRows(params, buffers);
  for (int index = group.index(); index < params.rows; index += group.count()) {
    __syncthreads();
    if (threadIdx.x == 0) {
      row = buffers.rows.data()[index];
      const size_t mask_words = MaskWords(params.vocabulary);
      const bool reduced = !buffers.token_ids.empty();
      source = {buffers.logits.data() + index * vocabulary,
                params.sampleable,
                row.use_state && !reduced ? buffers.states.data() + row.slot * vocabulary : nullptr,
                row.mask >= 0 && !reduced ? buffers.masks.data() + row.mask * mask_words : nullptr,
                &row,
                buffers.drafts.data() + row.first_draft,
                reduced ? buffers.token_ids.data() : nullptr};
    }
    __syncthreads();
    PdlWait();  // The row was read early, since only the upload writes it.
    if (row.slot < 0 || (many && IsPlainlyGreedy(row))) continue;
    const int token = Draw({group, source}, row);
    if (group.thread() == 0) StoreToken(params, buffers, index, token);
  }
}

}  // namespace

template <>
cudaError_t Enqueue(const Queue& queue, const SampleParams& p, const SampleBuffers& b) {
  const auto launch =
      GroupLaunch::Of(queue, CeilDiv(p.sampleable, kCandidatesPerThread * kSamplerThreads));
  return Launch<SampleKernel>(queue, launch.GridFor(queue, p.rows), launch, p, b);
}

}  // namespace nibble::cuda
