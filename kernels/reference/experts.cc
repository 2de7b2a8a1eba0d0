#include "kernels/reference/experts.h"

#include <numeric>

#include "kernels/reference/elementwise.h"
#include "kernels/reference/linear.h"

namespace nibble::reference {
namespace {

// Of fast exponentials far from zero, and of their sum in fp32.
constexpr double kSoftmaxError = 4e-5;

double Screened(float score) {
  constexpr double kLimit = 1e30f;
  return std::isfinite(score) ? std::clamp<double>(score, -kLimit, kLimit) : INFINITY;
}

// Appends what one expert makes of row `row` of x.
void Apply(const BankProduct& params, const BankWeights& bank, int expert, std::span<const Bf16> x,
           size_t row, Values& y) {
  const BankShape& shape = params.bank;
  const LinearParams linear{.tokens = 1,
                            .matrix = {shape.rows, shape.columns},
                            .has_bias = shape.biased,
                            .output = shape.gated ? FloatType::kBf16 : FloatType::kF32};
  const std::span<const Bf16> input = x.subspan(row * shape.columns, shape.columns);
  const size_t each = shape.bias_count() / shape.experts;
  const std::span<const float> biases = std::span(bank.biases).subspan(expert * each, each);
  Values products = Linear(linear, input, *bank.experts[expert], biases);
  if (shape.gated) {
    const Values up = Linear(linear, input, *bank.up[expert], biases.last(each / 2));
    for (int i = 0; i < shape.rows; ++i) products[i] = Gate(params.activation, products[i], up[i]);
  }
  y.insert(y.end(), products.begin(), products.end());
}

// `parts` has a row for each assignment.
Values Weigh(const Routes& routes, size_t columns, const Values& parts,
             std::span<const float> routing) {
  Values y;
  for (size_t first = 0; first < routes.assignments(); first += routes.top_k) {
    for (size_t column = 0; column < columns; ++column) {
      Sum sum;
      for (size_t i = first; i < first + routes.top_k; ++i) {
        const Expected& part = parts[i * columns + column];
        sum.Add(routing[i] * part.value, std::fabs(routing[i]) * part.tolerance);
      }
      y.push_back(RoundedToBf16(sum.Total(routes.top_k)));
    }
  }
  return y;
}

}  // namespace

Routing Router(const RouterParams& params, std::span<const float> scores,
               std::span<const float> scales) {
  const Routes& routes = params.routes;
  Routing routing;
  for (size_t first = 0; first < scores.size(); first += routes.experts) {
    const auto score = [&](int expert) { return Screened(scores[first + expert]); };
    std::vector<int32_t> ranked(routes.experts);
    std::iota(ranked.begin(), ranked.end(), 0);
    std::ranges::stable_sort(ranked, std::greater(), score);
    if (params.renormalize) ranked.resize(routes.top_k);
    double mass = 0;
    for (const int expert : ranked) mass += std::exp(score(expert) - score(ranked[0]));
    for (const int expert : std::span(ranked).first(routes.top_k)) {
      const double share = std::exp(score(expert) - score(ranked[0])) / mass;
      const double weight = params.scaled ? share * scales[expert] : share;
      routing.selected.push_back(expert);
      // Shares too small to matter may be dropped.
      routing.routing.push_back({weight, kSoftmaxError * std::fabs(weight) + 1e-25});
    }
  }
  return routing;
}

Routing Pattern(const RoutePatternParams& params) {
  const auto [tokens, experts, top_k] = params.routes;
  Routing routing;
  for (int token = 0; token < tokens; ++token) {
    for (int pick = 0; pick < top_k; ++pick) {
      const bool balanced = params.pattern == RoutePattern::kBalanced;
      routing.selected.push_back(balanced ? (token * top_k + pick) % experts : pick);
      routing.routing.push_back({1.0 / top_k, 4 * kF32Rounding / top_k});
    }
  }
  return routing;
}

SortedRoutes ExpertSort(const Routes& routes, std::span<const int32_t> selected) {
  SortedRoutes sorted{.offsets = {0}, .places = std::vector<int32_t>(selected.size())};
  for (int expert = 0; expert < routes.experts; ++expert) {
    for (int i = 0; i < std::ssize(selected); ++i) {
      if (selected[i] != expert) continue;
      sorted.places[i] = std::ssize(sorted.sources);
      sorted.sources.push_back(i / routes.top_k);
    }
    sorted.offsets.push_back(std::ssize(sorted.sources));
  }
  return sorted;
}

Values SelectedGateUp(const BankProduct& params, std::span<const Bf16> x,
                      std::span<const int32_t> selected, const BankWeights& bank) {
  Values y;
  for (size_t i = 0; i < selected.size(); ++i) {
    Apply(params, bank, selected[i], x, i / params.routes.top_k, y);
  }
  return y;
}

Values SelectedReduce(const BankProduct& params, std::span<const Bf16> x,
                      std::span<const int32_t> selected, std::span<const float> routing,
                      const BankWeights& bank) {
  Values parts;
  for (size_t i = 0; i < selected.size(); ++i) Apply(params, bank, selected[i], x, i, parts);
  return Weigh(params.routes, params.bank.rows, parts, routing);
}

Values GroupedLinear(const BankProduct& params, std::span<const Bf16> x,
                     std::span<const int32_t> offsets, std::span<const int32_t> sources,
                     const BankWeights& bank) {
  Values y;
  for (int expert = 0; expert < params.bank.experts; ++expert) {
    for (int place = offsets[expert]; place < offsets[expert + 1]; ++place) {
      Apply(params, bank, expert, x, params.bank.gated ? sources[place] : place, y);
    }
  }
  return y;
}

Values ExpertCombine(const ExpertCombineParams& params, std::span<const float> parts,
                     std::span<const int32_t> places, std::span<const float> routing) {
  Values gathered;
  for (const size_t place : places) {
    for (const float part : parts.subspan(place * params.columns, params.columns)) {
      gathered.push_back({part});
    }
  }
  return Weigh(params.routes, params.columns, gathered, routing);
}

}  // namespace nibble::reference
