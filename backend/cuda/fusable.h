// The features that each fused block implements. This file needs no CUDA, so a CPU's tests cover
// it.
#pragma once

#include <vector>

#include "backend/model/features.h"
#include "kernels/spec/attention.h"

namespace nibble {

// The features of a layer's two blocks that no fused block implements. With none, a block is fused
// if its shapes and weight formats suit the kernels too.
Features UnfusableMixerFeatures(const LayerSpec& layer);
Features UnfusableFeedForwardFeatures(const LayerSpec& layer);

// Whether the layer's heads need more than the epilogue of their projection can do.
bool NeedsPreparation(const AttentionLayerSpec& a, KvFormat format);

// The different norms through which a layer's MLP, experts and router read the residual stream.
std::vector<NormSpec> FeedForwardNorms(const LayerSpec& layer);

}  // namespace nibble
