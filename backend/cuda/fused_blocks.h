#pragma once

#include "backend/runtime/blocks/block.h"

namespace nibble {

// A LayerBuilder for a CUDA device: a fused block wherever a layer's spec and formats allow one,
// and a plain block elsewhere.
absl::StatusOr<Blocks> BuildFusedLayers(const ModelSpec& spec, Loader& loader,
                                        const Limits& limits);

}  // namespace nibble
