#include "backend/cuda/fusable.h"

#include <span>
#include <variant>

#include "base/overloaded.h"

namespace nibble {
namespace {

using enum Feature;
using Supported = std::span<const Feature>;

constexpr Feature kFusedAttention[] = {
    kBias,         kPostNorm,      kResidualScale, kGivenInput,     kQkNorms,       kValueNorm,
    kValueFromKey, kSharedKvCache, kSlidingWindow, kPartialRope,    kRopeMagnitude, kAttentionGate,
    kSeparateGate, kSinks,         kQueryFactor,   kTwoWayAttention};
constexpr Feature kFusedRecurrence[] = {kBias};
constexpr Feature kFusedFeedForward[] = {
    kBias,          kPostNorm,    kResidualScale,       kGivenInput,       kMlpGelu,
    kMlpOutputGate, kExpertGelu,  kUnnormalizedRouting, kRouterNorm,       kExpertScales,
    kSeparateNorms, kOutputScale, kExpertBiases,        kClampedActivation};

Features Without(Features features, Supported supported) {
  for (const Feature feature : supported) features.erase(feature);
  return features;
}

}  // namespace

Features UnfusableMixerFeatures(const LayerSpec& layer) {
  const Overloaded supported{
      [](const AttentionLayerSpec&) { return Supported(kFusedAttention); },
      [](const RecurrenceLayerSpec&) { return Supported(kFusedRecurrence); }};
  return Without(MixerFeatures(layer), std::visit(supported, layer.mixer));
}

Features UnfusableFeedForwardFeatures(const LayerSpec& layer) {
  Features unfusable = Without(FeedForwardFeatures(layer), kFusedFeedForward);
  // The experts beside an MLP need the norm that a given input replaces.
  if (layer.mixture && layer.feed_forward && layer.feed_forward->input_is_given) {
    unfusable.insert(kGivenInput);
  }
  return unfusable;
}

bool NeedsPreparation(const AttentionLayerSpec& a, KvFormat format) {
  return a.query_norm || a.value_norm_eps || a.value_from_key || a.cache_layer || a.gated ||
         a.gate || a.query_factor.beta != 0 || a.rotation.rotary_dim != a.head_dim ||
         format != KvFormat::kBf16;
}

std::vector<NormSpec> FeedForwardNorms(const LayerSpec& layer) {
  std::vector<NormSpec> norms;
  if (layer.feed_forward) norms.push_back(layer.feed_forward->norm);
  if (!layer.mixture) return norms;
  if (norms.empty() || norms[0].weight.name != layer.mixture->norm.weight.name)
    norms.push_back(layer.mixture->norm);
  if (layer.mixture->router_norm) norms.push_back(*layer.mixture->router_norm);
  return norms;
}

}  // namespace nibble
