// The kernels that choose and sort routes. They read no weights.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "kernels/cpu/kernels.h"

namespace nibble::cpu {

template <>
void Run(Context& context, const RouterParams& params, const RouterBuffers& buffers) {
  const int experts = params.routes.experts, top_k = params.routes.top_k;
  context.ForEach(params.routes.tokens, experts * top_k, [&](int64_t token, int) {
    std::array<float, kMaxExperts> scores;
    context.simd.screen_logits(&buffers.scores[token * experts], experts, scores.data());
    std::array<int32_t, kMaxExperts> order;
    std::iota(order.begin(), order.begin() + experts, 0);
    std::partial_sort(order.begin(), order.begin() + top_k, order.begin() + experts,
                      [&](int32_t a, int32_t b) {
                        return scores[a] != scores[b] ? scores[a] > scores[b] : a < b;
                      });

    const auto share = [&](int rank) { return std::exp(scores[order[rank]] - scores[order[0]]); };
    double total = 0;
    for (int rank = 0; rank < (params.renormalize ? top_k : experts); ++rank) total += share(rank);
    for (int pick = 0; pick < top_k; ++pick) {
      const float scale = params.scaled ? buffers.scales[order[pick]] : 1;
      buffers.selected[token * top_k + pick] = order[pick];
      buffers.routing[token * top_k + pick] = static_cast<float>(share(pick) / total * scale);
    }
  });
}

template <>
void Run(Context&, const RoutePatternParams& params, const RoutePatternBuffers& buffers) {
  const Routes& routes = params.routes;
  const size_t period = params.pattern == RoutePattern::kBalanced ? routes.experts : routes.top_k;
  for (size_t i = 0; i < routes.assignments(); ++i) {
    buffers.selected[i] = static_cast<int32_t>(i % period);
  }
  std::ranges::fill(buffers.routing, 1 / static_cast<float>(routes.top_k));
}

template <>
void Run(Context&, const ExpertSortParams& params, const ExpertSortBuffers& buffers) {
  const Routes& routes = params.routes;
  std::ranges::fill(buffers.offsets, 0);
  for (const int32_t expert : buffers.selected) ++buffers.offsets[expert + 1];
  std::partial_sum(buffers.offsets.begin(), buffers.offsets.end(), buffers.offsets.begin());

  std::array<int32_t, kMaxExperts> next;
  std::copy_n(buffers.offsets.begin(), routes.experts, next.begin());
  for (size_t i = 0; i < routes.assignments(); ++i) {
    const int32_t place = next[buffers.selected[i]]++;
    buffers.places[i] = place;
    buffers.sources[place] = static_cast<int32_t>(i / routes.top_k);
  }
}

}  // namespace nibble::cpu
