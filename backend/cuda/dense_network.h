// A gated MLP in fused products: a layer's own, or the one beside its experts.
#pragma once

#include <optional>

#include "backend/cuda/fused_block.h"
#include "backend/runtime/blocks/block_parts.h"

namespace nibble {

// Its one row is too few for a fused product with adapters, so with those it takes the plain form.
class OutputGate {
 public:
  absl::Status Load(const FeedForwardLayerSpec& spec, Loader& loader);
  absl::Status Run(const FusedBlock::Call& call, std::span<Bf16> y) const;

 private:
  StackedProjection fused_;
  std::optional<Norm> plain_norm_;
  Projection plain_;
};

class DenseNetwork {
 public:
  static absl::StatusOr<bool> CanLoad(const FeedForwardLayerSpec& spec, const Loader& loader);
  absl::Status Load(const FeedForwardLayerSpec& spec, Loader& loader);
  absl::Status Run(const FusedBlock::Call& call) const;
  std::span<const std::byte> FirstWeights() const;

 private:
  StackedProjection gate_up_, down_;
  Activation activation_ = Activation::kSilu;
  std::optional<OutputGate> output_gate_;
};

}  // namespace nibble
