// What a layer computes beyond the plainest transformer layer. A fused block lists the features
// that it implements, and stands in only for a block that has no others.
#pragma once

#include <set>
#include <string>

#include "backend/model/model_spec.h"

namespace nibble {

enum class Feature {
  // Of any block.
  kBias,
  kPostNorm,
  kResidualScale,
  kGivenInput,
  // Of attention.
  kQkNorms,        // An RMSNorm of each query head and each key head, with one eps.
  kUnevenQkNorms,  // Only one of those norms, or two with different eps.
  kValueNorm,
  kValueFromKey,
  kSharedKvCache,
  kSlidingWindow,
  kPartialRope,
  kRopeMagnitude,
  kAttentionGate,
  kSeparateGate,
  kSinks,
  kQueryFactor,
  kTwoWayAttention,
  // Of the MLP and the MoE.
  kMlpGelu,
  kMlpOutputGate,
  kExpertGelu,
  kClampedActivation,
  kExpertBiases,
  kUnnormalizedRouting,
  kRouterNorm,
  kExpertScales,
  kSeparateNorms,  // The MLP and the MoE of one layer read different norms.
  kLayerInput,
  kOutputScale,
};
using Features = std::set<Feature>;

// The features of a layer's two blocks: its token mixer, and all that follows it.
Features MixerFeatures(const LayerSpec& layer);
Features FeedForwardFeatures(const LayerSpec& layer);

// For the log, such as "post-norm, value norm".
std::string FeatureNames(const Features& features);

}  // namespace nibble
