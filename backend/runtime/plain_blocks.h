// Each kind of block as a composition of the plain kernels. They run on every device and for every
// spec, and define what a fused block must compute.
#pragma once

#include <memory>

#include "backend/runtime/block.h"

namespace nibble {

// Sets the residual stream, and Scratch::layer_inputs if the model has them. `matrix` is
// spec.embedding, which a tied head shares.
absl::StatusOr<std::unique_ptr<Block>> MakeEmbeddingBlock(const ModelSpec& spec,
                                                          std::shared_ptr<const Matrix> matrix,
                                                          Loader& loader);

// Layer `index` is these two blocks. The first uses Pass::caches[index]. The second is all that
// follows attention: the dense network, the mixture or both, the layer's input and its scale.
absl::StatusOr<std::unique_ptr<Block>> MakeAttentionBlock(const ModelSpec& spec, int index,
                                                          Loader& loader);
absl::StatusOr<std::unique_ptr<Block>> MakeFeedForwardBlock(const ModelSpec& spec, int index,
                                                            Loader& loader, const Limits& limits);

absl::StatusOr<std::unique_ptr<Head>> MakeHead(const ModelSpec& spec,
                                               std::shared_ptr<const Matrix> matrix, Loader& loader,
                                               const Limits& limits);

// The default LayerBuilder: an attention and a feed-forward block for each layer.
absl::StatusOr<Blocks> BuildPlainLayers(const ModelSpec& spec, Loader& loader,
                                        const Limits& limits);

// Whether a block has no quirk, so that a fused form may stand in for it. Biases, head norms,
// windows, the activation and RouterParams::renormalize are not quirks: a fused form checks those.
//
//   attention:     x += output(attention(q, k, v)), with a key, a value and a cache of its own
//   feed-forward:  x += down(activation(gate(h)) * up(h)), where h = norm(x)
//   mixture:       x += experts(h), routed by router(h) without scales, where h = norm(x)
bool IsSimpleAttention(const LayerSpec& layer);
bool IsSimpleFeedForward(const LayerSpec& layer);
bool IsSimpleMixture(const LayerSpec& layer);

}  // namespace nibble
