#include "backend/cuda/fused_blocks.h"

#include <utility>

#include "backend/cuda/fused_block.h"
#include "backend/runtime/blocks/plain_blocks.h"

namespace nibble {

absl::StatusOr<Blocks> BuildFusedLayers(const ModelSpec& spec, Loader& loader,
                                        const Limits& limits) {
  if (spec.hidden_size % cuda::kTileColumns != 0) return BuildPlainLayers(spec, loader, limits);
  FusedScratch scratch;
  Allocator allocate{&loader.device()};
  RETURN_IF_ERROR(scratch.Allocate(allocate, spec, limits));
  Blocks blocks;
  FusedBlock* before = nullptr;
  const auto add = [&](std::unique_ptr<FusedBlock> fused, const auto& make_plain) -> absl::Status {
    if (fused != nullptr && before != nullptr) fused->Follow(*before);
    before = fused.get();
    blocks.push_back(std::move(fused));
    if (blocks.back() == nullptr) {
      ASSIGN_OR_RETURN(blocks.back(), make_plain());
    }
    return absl::OkStatus();
  };
  for (int index = 0; index < spec.layers.size(); ++index) {
    const LayerSpec& layer = spec.layers[index];
    const auto make_fused = layer.recurrence ? MakeFusedRecurrence : MakeFusedAttention;
    ASSIGN_OR_RETURN(auto first, make_fused(layer, index, scratch, loader));
    RETURN_IF_ERROR(add(std::move(first), [&] { return MakeFirstBlock(spec, index, loader); }));
    ASSIGN_OR_RETURN(auto rest, MakeFusedFeedForward(layer, scratch, loader));
    RETURN_IF_ERROR(
        add(std::move(rest), [&] { return MakeFeedForwardBlock(spec, index, loader); }));
  }
  return blocks;
}

}  // namespace nibble
