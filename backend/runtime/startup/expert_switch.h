// Chooses the token count at which a MoE layer changes from the selected kernels (a product for
// each token and expert) to the grouped GEMM. Both give the same bits at every count where that
// switch can fall, so timing them changes no result.
#pragma once

#include <array>
#include <memory>
#include <span>

#include "backend/runtime/blocks/expert_banks.h"

namespace nibble {

inline constexpr std::array kRoutePatterns = {RoutePattern::kBalanced, RoutePattern::kHotSet};

// Both kinds of kernel at one token count, under each of kRoutePatterns.
struct ExpertTiming {
  int tokens = 0;
  std::array<double, kRoutePatterns.size()> selected_seconds{}, grouped_seconds{};
};

// Returns the switch that minimizes the worst slowdown against the faster kernels, over all token
// counts and route patterns. It is one of the counts, which ascend, or one more than the last.
// Without timings it is 2.
int ChooseGroupedFrom(std::span<const ExpertTiming> timings);

// Sets every layer's grouped_from to `forced`, or if that is 0, times each kind of layer and logs
// the choice, within 2 s in all. It overwrites `scratch`, which has room for `max_tokens`.
absl::Status ChooseExpertKernels(Device& device, const Scratch& scratch, int max_tokens,
                                 std::span<const std::shared_ptr<ExpertBanks>> layers, int forced);

}  // namespace nibble
