#include "backend/runtime/blocks/plain_blocks.h"

namespace nibble {

absl::StatusOr<std::unique_ptr<Block>> MakeFirstBlock(const ModelSpec& spec, int index,
                                                      Loader& loader) {
  return spec.layers[index].recurrence ? MakeRecurrenceBlock(spec, index, loader)
                                       : MakeAttentionBlock(spec, index, loader);
}

absl::StatusOr<Blocks> BuildPlainLayers(const ModelSpec& spec, Loader& loader,
                                        const Limits& /*limits*/) {
  Blocks blocks;
  for (int index = 0; index < spec.layers.size(); ++index) {
    ASSIGN_OR_RETURN(blocks.emplace_back(), MakeFirstBlock(spec, index, loader));
    ASSIGN_OR_RETURN(blocks.emplace_back(), MakeFeedForwardBlock(spec, index, loader));
  }
  return blocks;
}

}  // namespace nibble
