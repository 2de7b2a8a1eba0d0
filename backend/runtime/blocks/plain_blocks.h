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

// Layer `index` is two blocks. The first is its token mixer: attention over Pass::caches[index], or
// a recurrence over Pass::states. The second is all that follows: the MLP, the MoE or both, the
// per-layer input and the output scale.
absl::StatusOr<std::unique_ptr<Block>> MakeAttentionBlock(const ModelSpec& spec, int index,
                                                          Loader& loader);
absl::StatusOr<std::unique_ptr<Block>> MakeRecurrenceBlock(const ModelSpec& spec, int index,
                                                           Loader& loader);
// Whichever of those two the layer has.
absl::StatusOr<std::unique_ptr<Block>> MakeMixerBlock(const ModelSpec& spec, int index,
                                                      Loader& loader);
absl::StatusOr<std::unique_ptr<Block>> MakeFeedForwardBlock(const ModelSpec& spec, int index,
                                                            Loader& loader);

absl::StatusOr<std::unique_ptr<Head>> MakeHead(const ModelSpec& spec,
                                               std::shared_ptr<const Matrix> matrix, Loader& loader,
                                               const Limits& limits);

// The default LayerBuilder: the two plain blocks of each layer.
absl::StatusOr<Blocks> BuildPlainLayers(const ModelSpec& spec, Loader& loader,
                                        const Limits& limits);

}  // namespace nibble
