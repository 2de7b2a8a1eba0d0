#pragma once

#include <memory>
#include <span>
#include <string>

#include "backend/runtime/blocks/scratch.h"
#include "kernels/spec/device.h"
#include "kernels/spec/mixture.h"

namespace nibble {

// One layer's experts on a device, and the way from their routes to their weighted sum.
struct ExpertBanks {
  Routes RoutesOf(int tokens) const { return {tokens, down->shape().experts, top_k}; }
  bool grouped(int tokens) const { return tokens >= grouped_from; }

  // y[t] = the sum over picks s of routing[t][s] * expert selected[t][s] on x[t]. Both are
  // [tokens][hidden_size], and y may be x. They read the routes from `scratch`, and overwrite the
  // buffers that Scratch lists after those. Run takes the kernels that grouped() names.
  absl::Status Run(Device& device, const Scratch& scratch, std::span<const Bf16> x,
                   std::span<Bf16> y) const;
  absl::Status RunSelected(Device& device, const Scratch& scratch, std::span<const Bf16> x,
                           std::span<Bf16> y) const;
  absl::Status RunGrouped(Device& device, const Scratch& scratch, std::span<const Bf16> x,
                          std::span<Bf16> y) const;

  // These give what Run executes, for a caller that launches it in another way: an ExpertSort into
  // SortBuffers if grouped(), and then the Operations.
  ExpertSortBuffers SortBuffers(const Scratch& scratch, int tokens) const;
  MixtureOperations Operations(const Scratch& scratch, std::span<const Bf16> x,
                               std::span<Bf16> y) const;

  std::unique_ptr<Bank> gate_up, down;
  int top_k = 0;
  Activation activation = Activation::kSilu;
  std::string formats;  // Such as "bf16, nf4".
  // The token count from which the grouped kernels run, between 1 and kMaxSelectedTokens + 1.
  // ChooseExpertKernels sets it after the blocks are built and before the first pass, so a block
  // must read it in Run.
  int grouped_from = kMaxSelectedTokens + 1;
  // Whether the last expert is the layer's shared one, which every token picks. `top_k` counts it.
  bool has_shared = false;
};

}  // namespace nibble
