#include "backend/cuda/fused_blocks.h"

#include <spdlog/spdlog.h>

#include <utility>

#include "backend/cuda/fusable.h"
#include "backend/cuda/fused_block.h"
#include "backend/runtime/blocks/plain_blocks.h"
#include "base/overloaded.h"

namespace nibble {
namespace {

// A model's blocks, each fused if it can be.
class BlockChain {
 public:
  absl::Status Append(const Features& unfusable, const auto& make_fused, const auto& make_plain) {
    std::unique_ptr<FusedBlock> fused;
    if (unfusable.empty()) {
      ASSIGN_OR_RETURN(fused, make_fused());
      has_unfusable_shapes_ |= fused == nullptr;
    }
    unfusable_.insert(unfusable.begin(), unfusable.end());
    if (fused != nullptr && last_fused_ != nullptr) fused->Follow(*last_fused_);
    last_fused_ = fused.get();
    if (fused == nullptr) {
      ASSIGN_OR_RETURN(blocks_.emplace_back(), make_plain());
    } else {
      blocks_.push_back(std::move(fused));
      ++fused_count_;
    }
    return absl::OkStatus();
  }

  // Logs how many blocks are fused, and why the others are not.
  Blocks Finish() && {
    std::string causes = FeatureNames(unfusable_);
    if (has_unfusable_shapes_) {
      absl::StrAppend(&causes, causes.empty() ? "" : ", ", "shapes or weight formats");
    }
    spdlog::info("{} of {} blocks are fused{}{}", fused_count_, blocks_.size(),
                 causes.empty() ? "" : "; the others are slower, because of their ", causes);
    return std::move(blocks_);
  }

 private:
  Blocks blocks_;
  FusedBlock* last_fused_ = nullptr;  // The last block, if it is fused.
  int fused_count_ = 0;
  Features unfusable_;
  bool has_unfusable_shapes_ = false;
};

}  // namespace

absl::StatusOr<Blocks> BuildFusedLayers(const ModelSpec& spec, Loader& loader,
                                        const Limits& limits) {
  if (!FusedScratch::Suits(spec)) {
    spdlog::info("No block is fused, because the hidden size is no multiple of {}",
                 cuda::kTileColumns);
    return BuildPlainLayers(spec, loader, limits);
  }
  FusedScratch scratch;
  Allocator allocate{&loader.device()};
  RETURN_IF_ERROR(scratch.Allocate(allocate, spec, limits));
  const Overloaded mixer_maker{[](const AttentionLayerSpec&) { return MakeFusedAttention; },
                               [](const RecurrenceLayerSpec&) { return MakeFusedRecurrence; }};
  BlockChain chain;
  for (int index = 0; index < std::ssize(spec.layers); ++index) {
    const LayerSpec& layer = spec.layers[index];
    RETURN_IF_ERROR(chain.Append(
        UnfusableMixerFeatures(layer),
        [&] { return std::visit(mixer_maker, layer.mixer)(layer, index, scratch, loader); },
        [&] { return MakeMixerBlock(spec, index, loader); }));
    RETURN_IF_ERROR(chain.Append(
        UnfusableFeedForwardFeatures(layer),
        [&] { return MakeFusedFeedForward(layer, scratch, loader); },
        [&] { return MakeFeedForwardBlock(spec, index, loader); }));
  }
  return std::move(chain).Finish();
}

}  // namespace nibble
