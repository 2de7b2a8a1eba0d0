// The features that each fused block implements. This file needs no CUDA, so a CPU's tests cover
// it.
#pragma once

#include "backend/model/features.h"

namespace nibble {

// The features of a layer's two blocks that no fused block implements. With none, a block is fused
// if its shapes and weight formats suit the kernels too.
Features UnfusableMixerFeatures(const LayerSpec& layer);
Features UnfusableFeedForwardFeatures(const LayerSpec& layer);

}  // namespace nibble
