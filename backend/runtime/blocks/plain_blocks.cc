#include "backend/runtime/blocks/plain_blocks.h"

#include "base/overloaded.h"

namespace nibble {

absl::StatusOr<std::unique_ptr<Block>> MakeMixerBlock(const ModelSpec& spec, int index,
                                                      Loader& loader) {
  const auto make =
      std::visit(Overloaded{[](const AttentionLayerSpec&) { return MakeAttentionBlock; },
                            [](const RecurrenceLayerSpec&) { return MakeRecurrenceBlock; }},
                 spec.layers[index].mixer);
  return make(spec, index, loader);
}

absl::StatusOr<Blocks> BuildPlainLayers(const ModelSpec& spec, Loader& loader,
                                        const Limits& /*limits*/) {
  Blocks blocks;
  for (int index = 0; index < spec.layers.size(); ++index) {
    ASSIGN_OR_RETURN(blocks.emplace_back(), MakeMixerBlock(spec, index, loader));
    ASSIGN_OR_RETURN(blocks.emplace_back(), MakeFeedForwardBlock(spec, index, loader));
  }
  return blocks;
}

}  // namespace nibble
