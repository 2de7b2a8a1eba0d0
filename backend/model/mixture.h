// What the families with a mixture of experts share.
#pragma once

#include <optional>
#include <string>

#include "backend/model/model_spec.h"
#include "base/json_file.h"

namespace nibble {

struct MixtureOptions {
  // The names of these modules within a layer. The expert weights are `experts`.gate_up_proj and
  // `experts`.down_proj.
  std::string router, experts;
  // Without a default, the key is required.
  std::optional<int> default_experts, default_top_k;
  const char* top_k_key = "num_experts_per_tok";
  std::optional<int> width;  // An expert's width; by default that of the dense MLP.
  bool renormalize = true;
  bool biases = false;  // Of the router and of every expert.
};

// A mixture with the norm and the activation of `dense`, the MLP of that layer.
absl::StatusOr<MixtureLayerSpec> ReadMixture(const JsonNode& config, const MixtureOptions& options,
                                             int layer, const FeedForwardLayerSpec& dense);

// Puts such a mixture in the place of the layer's MLP.
absl::Status ReplaceWithMixture(const JsonNode& config, const MixtureOptions& options, int layer,
                                ModelSpec& model);

}  // namespace nibble
