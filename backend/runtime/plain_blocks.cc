#include "backend/runtime/plain_blocks.h"

namespace nibble {

absl::StatusOr<Blocks> BuildPlainLayers(const ModelSpec& spec, Loader& loader,
                                        const Limits& limits) {
  Blocks blocks;
  for (int index = 0; index < spec.layers.size(); ++index) {
    ASSIGN_OR_RETURN(blocks.emplace_back(), MakeAttentionBlock(spec, index, loader));
    ASSIGN_OR_RETURN(blocks.emplace_back(), MakeFeedForwardBlock(spec, index, loader, limits));
  }
  return blocks;
}

}  // namespace nibble
