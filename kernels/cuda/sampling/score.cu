// Log-probabilities. A BlockGroup takes a row, finds its maximum and its sum of exponentials, and
// then finds each of the top tokens by one more argmax over the ranks below the last.
#include "kernels/cuda/sampling/candidates.cuh"

namespace nibble::cuda {
namespace {

__global__ void __launch_bounds__(kSamplerThreads)
    ScoreKernel(const __grid_constant__ GroupLaunch launch,
                const __grid_constant__ ScoreParams params,
                const __grid_constant__ ScoreBuffers buffers) {
  PdlReleaseAndWait();
  BlockGroup group(launch);
  for (int index = group.index(); index < params.rows; index += group.count()) {
    const int top_count = buffers.top_counts.data()[index];
    if (top_count < 0) continue;
    const Candidates::Source source{
        buffers.logits.data() + static_cast<size_t>(index) * params.vocabulary, params.vocabulary};
    const Candidates row(group, source);
    Rank rank = row.Best();
    const float best = RankValue(rank);
    const float log_total = logf(row.Sum([&](float value) { return expf(value - best); }));
    PositionScores& scores = buffers.scores.data()[index];
    if (group.thread() == 0) {
      // If any logit is not finite, `best` is infinite, and log_total and the result are NaN.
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
      if (group.thread() == 0)
        scores.top[i] = {RankToken(rank), RankValue(rank) - best - log_total};
    }
  }
}

}  // namespace

template <>
cudaError_t Enqueue(const Queue& queue, const ScoreParams& p, const ScoreBuffers& b) {
  const auto launch =
      GroupLaunch::Of(queue, CeilDiv(p.vocabulary, kCandidatesPerThread * kSamplerThreads));
  return Launch<ScoreKernel>(queue, launch.GridFor(queue, p.rows), launch, p, b);
}

}  // namespace nibble::cuda
