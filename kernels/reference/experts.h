#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/reference/expected.h"
#include "kernels/spec/experts.h"

namespace nibble::reference {

struct Routing {
  std::vector<int32_t> selected;  // [tokens][top_k], exact
  Values routing;
};

// `scales` is empty unless the weights are scaled.
Routing Router(const RouterParams& params, std::span<const float> scores,
               std::span<const float> scales);
Routing Pattern(const RoutePatternParams& params);

struct SortedRoutes {
  std::vector<int32_t> offsets, sources, places;
};

SortedRoutes ExpertSort(const Routes& routes, std::span<const int32_t> selected);

// What Weights() gave for each matrix of a BankSource.
struct BankWeights {
  std::vector<const Values*> experts, up;
  std::vector<float> biases{};
};

// As with Linear(), the signs of x should be random.
Values SelectedGateUp(const BankProduct& params, std::span<const Bf16> x,
                      std::span<const int32_t> selected, const BankWeights& bank);
Values SelectedReduce(const BankProduct& params, std::span<const Bf16> x,
                      std::span<const int32_t> selected, std::span<const float> routing,
                      const BankWeights& bank);
Values GroupedLinear(const BankProduct& params, std::span<const Bf16> x,
                     std::span<const int32_t> offsets, std::span<const int32_t> sources,
                     const BankWeights& bank);
Values ExpertCombine(const ExpertCombineParams& params, std::span<const float> parts,
                     std::span<const int32_t> places, std::span<const float> routing);

}  // namespace nibble::reference
