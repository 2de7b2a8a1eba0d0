// Each kind of block as a composition of the plain kernels. They run on every device and for every
// spec, and define what a fused block must compute.
#pragma once

#include <memory>

#include "backend/runtime/blocks/block.h"

namespace nibble {

// Sets the residual stream, and Scratch::layer_inputs if the model has them. `matrix` is
// spec.embedding, which a tied head shares.
absl::StatusOr<std::unique_ptr<Block>> MakeEmbeddingBlock(const ModelSpec& spec,
                                                          std::shared_ptr<const Matrix> matrix,
                                                          Loader& loader);

// Layer `index` is two blocks. The first looks back: attention over Pass::caches[index], or a
// recurrence over Pass::states. The second is all that follows: the dense network, the mixture or
// both, the layer's input and its scale.
absl::StatusOr<std::unique_ptr<Block>> MakeAttentionBlock(const ModelSpec& spec, int index,
                                                          Loader& loader);
absl::StatusOr<std::unique_ptr<Block>> MakeRecurrenceBlock(const ModelSpec& spec, int index,
                                                           Loader& loader);
// Whichever of those two the layer has.
absl::StatusOr<std::unique_ptr<Block>> MakeFirstBlock(const ModelSpec& spec, int index,
                                                      Loader& loader);
absl::StatusOr<std::unique_ptr<Block>> MakeFeedForwardBlock(const ModelSpec& spec, int index,
                                                            Loader& loader);

absl::StatusOr<std::unique_ptr<Head>> MakeHead(const ModelSpec& spec,
                                               std::shared_ptr<const Matrix> matrix, Loader& loader,
                                               const Limits& limits);

// The default LayerBuilder: the two plain blocks of each layer.
absl::StatusOr<Blocks> BuildPlainLayers(const ModelSpec& spec, Loader& loader,
                                        const Limits& limits);

// Whether a block has no quirk, so that a fused form may stand in for it. Biases, head norms,
// windows, gates, the activation and RouterParams::renormalize are not quirks: a fused form checks
// those.
//
//   attention:     x += output(attention(q, k, v)), with a key, a value and a cache of its own
//   feed-forward:  x += down(activation(gate(h)) * up(h)), where h = norm(x)
//   mixture:       x += experts(h), routed by router(h) without scales, where h = norm(x); and
//                  beside it perhaps a feed-forward network of the same h, its shared expert
bool IsSimpleAttention(const LayerSpec& layer);
bool IsSimpleFeedForward(const LayerSpec& layer);
bool IsSimpleMixture(const LayerSpec& layer);

}  // namespace nibble
