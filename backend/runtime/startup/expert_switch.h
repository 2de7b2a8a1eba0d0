// The switch: the token count at which a mixture's grouped kernels take over from the selected
// ones. Both give the same bits wherever the switch can be, so timing them changes no result.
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

// The switch whose worst slowdown, against the faster kernels at each count and pattern, is least:
// one of the counts, which ascend, or one more than the last. It is 2 without any.
int ChooseGroupedFrom(std::span<const ExpertTiming> timings);

// Sets every layer's grouped_from to `forced`, or if that is 0, times each kind of layer and logs
// the choice, within 2 s in all. It overwrites `scratch`, which has room for `max_tokens`.
absl::Status ChooseExpertKernels(Device& device, const Scratch& scratch, int max_tokens,
                                 std::span<const std::shared_ptr<ExpertBanks>> layers, int forced);

}  // namespace nibble
