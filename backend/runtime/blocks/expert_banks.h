#pragma once

#include <memory>
#include <span>
#include <string>

#include "backend/runtime/blocks/scratch.h"
#include "kernels/spec/device.h"
#include "kernels/spec/experts.h"

namespace nibble {

// One layer's experts on a device, and the way from their routes to their weighted sum.
struct ExpertBanks {
  Routes RoutesOf(int tokens) const { return {tokens, down->shape().experts, top_k}; }
  bool grouped(int tokens) const { return tokens >= grouped_from; }

  // y[t] = the sum over slots s of routing[t][s] * expert selected[t][s] on x[t]. Both are
  // [tokens][hidden_size], and y may be x. They read the routes from `scratch`, and overwrite the
  // buffers that Scratch lists after those. Run takes the kernels that grouped() names.
  absl::Status Run(Device& device, const Scratch& scratch, std::span<const Bf16> x,
                   std::span<Bf16> y) const;
  absl::Status RunSelected(Device& device, const Scratch& scratch, std::span<const Bf16> x,
                           std::span<Bf16> y) const;
  absl::Status RunGrouped(Device& device, const Scratch& scratch, std::span<const Bf16> x,
                          std::span<Bf16> y) const;

  // RunGrouped is the sort, into these buffers, and then RunSorted.
  ExpertSortBuffers SortBuffers(const Scratch& scratch, int tokens) const;
  absl::Status RunSorted(Device& device, const Scratch& scratch, std::span<const Bf16> x,
                         std::span<Bf16> y) const;

  std::unique_ptr<Bank> gate_up, down;
  int top_k = 0;
  Activation activation = Activation::kSilu;
  std::string formats;  // Such as "bf16, nf4".
  // From 1 to kMaxSelectedTokens + 1. ChooseExpertKernels sets it after the blocks are built and
  // before the first pass, so a block reads it in Run.
  int grouped_from = kMaxSelectedTokens + 1;
};

}  // namespace nibble
