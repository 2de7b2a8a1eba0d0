// Every spec is taken apart with a structured binding, which names all of its fields. A new field
// therefore fails to compile here, until it becomes a feature or is left out on purpose. Otherwise
// a fused block would ignore it on CUDA, while the CPU's tests passed.
#include "backend/model/features.h"

#include <variant>

#include "absl/strings/str_join.h"

namespace nibble {
namespace {

using enum Feature;

struct FeatureFinder {
  void AddIf(bool present, Feature feature) {
    if (present) found.insert(feature);
  }

  void Add(const ProjectionSpec& projection) {
    const auto& [weight, bias] = projection;
    AddIf(bias.has_value(), kBias);
  }

  // Loading folds a weight's offset and factor into its values, so a norm has no features.
  void Add(const NormSpec& norm) { [[maybe_unused]] const auto& [weight, eps] = norm; }

  // Theta and the scaling only change the table of frequencies.
  void Add(const Rotation& rotation) {
    const auto& [head_dim, rotary_dim, pairing_dim, theta, scaling, magnitude] = rotation;
    AddIf(rotary_dim != head_dim || pairing_dim != head_dim, kPartialRope);
    AddIf(magnitude != 1, kRopeMagnitude);
  }

  void Add(Activation activation, Feature gelu) {
    switch (activation.kind) {
      case Activation::Kind::kSilu:
        return;
      case Activation::Kind::kGeluTanh:
        return AddIf(true, gelu);
      case Activation::Kind::kClampedSilu:
        return AddIf(true, kClampedActivation);
    }
  }

  void Add(const AttentionLayerSpec& attention) {
    const auto& [norm, query_heads, kv_heads, head_dim, query, key, value, output, query_norm,
                 key_norm, rotation, scale, window, value_norm_eps, value_from_key, cache_layer,
                 post_norm, gated, gate, sinks, query_factor, two_way, input_is_given] = attention;
    AddAll(norm, query, key, value, output, rotation);
    const bool even_norms =
        query_norm && (cache_layer || (key_norm && query_norm->eps == key_norm->eps));
    AddIf(query_norm || key_norm, even_norms ? kQkNorms : kUnevenQkNorms);
    AddIf(window > 0, kSlidingWindow);
    AddIf(value_norm_eps.has_value(), kValueNorm);
    AddIf(value_from_key, kValueFromKey);
    AddIf(cache_layer.has_value(), kSharedKvCache);
    AddIf(post_norm.has_value(), kPostNorm);
    AddIf(gated, kAttentionGate);
    AddIf(gate.has_value(), kSeparateGate);
    AddIf(sinks.has_value(), kSinks);
    AddIf(query_factor.beta != 0, kQueryFactor);
    AddIf(two_way, kTwoWayAttention);
    AddIf(input_is_given, kGivenInput);
  }

  // The plain and the fused block share all that lies between the projections.
  void Add(const RecurrenceLayerSpec& recurrence) {
    const auto& [norm, heads, qkv, gate, decay, beta, output, convolution, decay_log, decay_bias,
                 head_norm] = recurrence;
    AddAll(norm, qkv, gate, decay, beta, output);
  }

  void Add(const FeedForwardLayerSpec& mlp) {
    const auto& [norm, width, activation, gate, up, down, output_gate, post_norm, input_is_given] =
        mlp;
    AddAll(norm, gate, up, down);
    Add(activation, kMlpGelu);
    AddIf(output_gate.has_value(), kMlpOutputGate);
    AddIf(input_is_given, kGivenInput);
    AddIf(post_norm.has_value(), kPostNorm);
  }

  void Add(const MixtureLayerSpec& mixture) {
    const auto& [norm, experts, top_k, width, activation, router, router_norm, renormalize,
                 expert_scales, gate_up, down, post_norm] = mixture;
    AddAll(norm, router);
    Add(activation, kExpertGelu);
    AddIf(gate_up.shape.biased || down.shape.biased, kExpertBiases);
    AddIf(router_norm.has_value(), kRouterNorm);
    AddIf(!renormalize, kUnnormalizedRouting);
    AddIf(expert_scales.has_value(), kExpertScales);
    AddIf(post_norm.has_value(), kPostNorm);
  }

  template <class... Parts>
  void AddAll(const Parts&... parts) {
    (Add(parts), ...);
  }

  Features found;
};

const char* NameOf(Feature feature) {
  switch (feature) {
    case kBias:
      return "bias";
    case kPostNorm:
      return "post-norm";
    case kResidualScale:
      return "residual scale";
    case kGivenInput:
      return "given input";
    case kQkNorms:
      return "QK norms";
    case kUnevenQkNorms:
      return "uneven QK norms";
    case kValueNorm:
      return "value norm";
    case kValueFromKey:
      return "value from key";
    case kSharedKvCache:
      return "shared KV cache";
    case kSlidingWindow:
      return "sliding window";
    case kPartialRope:
      return "partial RoPE";
    case kRopeMagnitude:
      return "RoPE magnitude";
    case kAttentionGate:
      return "attention gate";
    case kSeparateGate:
      return "separate attention gate";
    case kSinks:
      return "attention sinks";
    case kQueryFactor:
      return "query factor";
    case kTwoWayAttention:
      return "two-way attention";
    case kMlpGelu:
      return "GELU in the MLP";
    case kMlpOutputGate:
      return "MLP output gate";
    case kExpertGelu:
      return "GELU in the experts";
    case kClampedActivation:
      return "clamped activation";
    case kExpertBiases:
      return "expert biases";
    case kUnnormalizedRouting:
      return "unnormalized routing";
    case kRouterNorm:
      return "router norm";
    case kExpertScales:
      return "expert scales";
    case kSeparateNorms:
      return "separate norms for MLP and MoE";
    case kLayerInput:
      return "per-layer input";
    case kOutputScale:
      return "output scale";
  }
  return "";
}

}  // namespace

Features MixerFeatures(const LayerSpec& layer) {
  const auto& [mixer, feed_forward, mixture, joint_norm, input, residual_scale, output_scale] =
      layer;
  FeatureFinder finder;
  std::visit([&finder](const auto& kind) { finder.Add(kind); }, mixer);
  finder.AddIf(residual_scale != 1, kResidualScale);
  return finder.found;
}

Features FeedForwardFeatures(const LayerSpec& layer) {
  const auto& [mixer, mlp, mixture, joint_norm, input, residual_scale, output_scale] = layer;
  FeatureFinder finder;
  if (mlp) finder.Add(*mlp);
  if (mixture) finder.Add(*mixture);
  finder.AddIf(mlp && mixture && mlp->norm.weight.name != mixture->norm.weight.name,
               kSeparateNorms);
  finder.AddIf(joint_norm.has_value(), kPostNorm);
  finder.AddIf(input.has_value(), kLayerInput);
  finder.AddIf(residual_scale != 1, kResidualScale);
  finder.AddIf(output_scale.has_value(), kOutputScale);
  return finder.found;
}

std::string FeatureNames(const Features& features) {
  return absl::StrJoin(features, ", ", [](std::string* out, Feature f) { *out += NameOf(f); });
}

}  // namespace nibble
