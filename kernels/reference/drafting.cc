#include "kernels/reference/drafting.h"

#include <algorithm>
#include <functional>

namespace nibble::reference {

Values InnerNormed(const Values& x, const InnerNorm& norm) {
  if (norm.weight.empty()) return x;
  double squares = 0, squared_errors = 0;
  for (const Expected& each : x) {
    squares += each.value * each.value;
    squared_errors += each.tolerance * each.tolerance;
  }
  const double root = std::sqrt(squares / static_cast<double>(x.size()) + norm.eps);
  const double root_error = std::sqrt(squared_errors / squares) + 64 * kF32Rounding;
  Values y;
  for (size_t i = 0; i < x.size(); ++i) {
    const double factor = norm.weight[i] / root, value = x[i].value * factor;
    y.push_back(
        RoundedToBf16({value, std::fabs(factor) * x[i].tolerance + std::fabs(value) * root_error}));
  }
  return y;
}

Values BlockConvolution(const BlockConvolutionParams& params, std::span<const Bf16> x,
                        std::span<const float> base, std::span<const Bf16> dynamic,
                        std::span<const Bf16> y) {
  const size_t columns = params.columns, groups = columns / params.group;
  Values result;
  for (size_t token = 0; token < x.size() / columns; ++token) {
    for (size_t c = 0; c < columns; ++c) {
      Sum sum;
      if (params.adds) sum.Add(ToFloat(y[token * columns + c]), 0);
      for (size_t j = 0; j < params.kernel && j <= token % params.width; ++j) {
        const Bf16 own = dynamic[token * params.dynamic_pitch + j * groups + c / params.group];
        const double weight = double{base[j * columns + c]} + ToFloat(own);
        sum.Add(weight * ToFloat(x[(token - j) * columns + c]), 0);
      }
      result.push_back(RoundedToBf16(sum.Total(params.kernel)));
    }
  }
  return result;
}

std::vector<float> SelectorLogits(std::span<const float> logits, std::span<const int> candidates,
                                  int before, std::span<const Bf16> hidden,
                                  const Values& predecessors, const Values& successors,
                                  double pair_scale) {
  const size_t rank = hidden.size();
  std::vector<float> result(logits.size(), -kLargestLogit);
  for (const int token : candidates) {
    double pair = 0;
    for (size_t r = 0; r < rank; ++r) {
      pair += predecessors[before * rank + r].value * ToFloat(hidden[r]) *
              successors[token * rank + r].value;
    }
    result[token] = static_cast<float>(logits[token] + pair_scale * pair);
  }
  return result;
}

Values KeepClusters(int kept, std::span<const float> scores, std::span<const int32_t> tokens,
                    std::span<const float> logits) {
  std::vector<float> sorted(scores.begin(), scores.end());
  std::ranges::sort(sorted, std::greater());
  const size_t size = tokens.size() / scores.size();
  Values result(logits.size());
  for (size_t i = 0; i < tokens.size(); ++i) {
    result[tokens[i]] = {scores[i / size] >= sorted[kept - 1] ? logits[tokens[i]] : -kLargestLogit};
  }
  return result;
}

}  // namespace nibble::reference
