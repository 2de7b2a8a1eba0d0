#pragma once

#include "backend/backend.h"
#include "backend/runtime/blocks/expert_banks.h"

namespace nibble {

// Logs how many experts a decode step of 8, 32 and 128 tokens touches, as far as the back end has
// room for so many: routes that bunch up make a benchmark look faster than it is. It reads random
// prompts of at most `context_tokens`, decodes greedily, and counts the routes of the last mixture,
// where tokens have had the most layers in which to grow alike.
//
// `experts` is that mixture's, and `selected` the back end's Scratch::selected. No step may be
// outstanding. It overwrites slots and pages.
absl::Status LogRouteSpread(Backend& backend, Device& device, const ExpertBanks& experts,
                            std::span<const int32_t> selected, int context_tokens);

}  // namespace nibble
