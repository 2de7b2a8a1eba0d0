// Each kind of block as a composition of the plain kernels. They run on every device and for every
// spec, and define what a fused block must compute.
#pragma once

#include <memory>

#include "backend/runtime/block.h"

namespace nibble {

// Sets the residual stream. A tied head shares the matrix.
std::unique_ptr<Block> MakeEmbeddingBlock(std::shared_ptr<const Matrix> matrix);

// Uses Pass::caches[layer].
absl::StatusOr<std::unique_ptr<Block>> MakeAttentionBlock(const AttentionLayerSpec& spec, int layer,
                                                          Loader& loader);

absl::StatusOr<std::unique_ptr<Block>> MakeFeedForwardBlock(const FeedForwardLayerSpec& spec,
                                                            Loader& loader);

absl::StatusOr<std::unique_ptr<Head>> MakeHead(const NormSpec& norm,
                                               std::shared_ptr<const Matrix> matrix,
                                               Loader& loader);

// The default LayerBuilder: an attention and a feed-forward block for each layer.
absl::StatusOr<Blocks> BuildPlainLayers(const ModelSpec& spec, Loader& loader,
                                        const Limits& limits);

}  // namespace nibble
