#include "backend/runtime/step/forward_pass.h"

#include <algorithm>

namespace nibble {

absl::Status ForwardPass::Run(const StepShape& shape) {
  const Pass pass = PassOf(shape);
  const size_t last = model_.blocks.size() - 1;
  for (size_t index = 0; index < last; ++index) RETURN_IF_ERROR(RunBlock(index, pass));
  if (!DrafterReadsLastBlock()) {
    if (shape.outputs == 0) return absl::OkStatus();
    if (CanGatherBeforeLastBlock(shape)) return RunLastBlockGathered(shape, pass);
  }
  RETURN_IF_ERROR(RunBlock(last, pass));
  return shape.outputs == 0 ? absl::OkStatus() : RunHead(shape, 0);
}

// The embedding is block 0, and each layer is two blocks.
absl::Status ForwardPass::RunBlock(size_t index, const Pass& pass) const {
  RETURN_IF_ERROR(model_.blocks[index]->Run(pass));
  const int width = model_.spec.hidden_size, pitch = static_cast<int>(workspace_.tap_elements);
  for (size_t tap = 0; tap < needs_.taps.size(); ++tap) {
    if (2 * needs_.taps[tap] != index) continue;
    RETURN_IF_ERROR(
        Execute(device_, CopyRowsParams{pass.tokens, width, width, pitch},
                CopyRowsBuffers{pass.residual, workspace_.Taps(pass.tokens).subspan(tap * width)}));
  }
  return absl::OkStatus();
}

bool ForwardPass::DrafterReadsLastBlock() const {
  return needs_.last_residual ||
         std::ranges::count(needs_.taps, std::ssize(model_.spec.layers)) > 0;
}

absl::Status ForwardPass::RunHead(const StepShape& shape, int first) {
  const int rows = std::min(limits_.head_rows, shape.outputs - first);
  HeadSlice slice{.rows = rows, .logits = workspace_.Logits(rows)};
  if (!shape.decode_only) slice.sources = workspace_.Inputs(shape).sources.subspan(first, rows);
  return model_.head->Run(PassOf(shape), slice);
}

Pass ForwardPass::PassOf(const StepShape& shape) {
  const StepInputs inputs = workspace_.Inputs(shape);
  layer_caches_ = cache_.Layers(inputs.places, inputs.rows, inputs.pages);
  States states = cache_.states();
  states.rows = inputs.state_rows;
  states.pages = inputs.pages;
  if (shape.width > 1) states.log = workspace_.StateLog(shape.tokens);
  const size_t residual_elements = static_cast<size_t>(shape.tokens) * model_.spec.hidden_size;
  return {.device = device_,
          .tokens = shape.tokens,
          .rows = shape.rows,
          .decode_rows = shape.decode_rows,
          .ids = inputs.ids,
          .recent = workspace_.slots.recent(),
          .positions = inputs.positions,
          .residual = workspace_.residual.first(residual_elements),
          .scratch = workspace_.scratch,
          .caches = layer_caches_,
          .states = states,
          .chained = shape.chained,
          .adapter_groups = inputs.adapter_groups,
          .adapters = inputs.adapters,
          .width = shape.width,
          .images = shape.images ? ImagesOf(inputs) : PassImages()};
}

PassImages ForwardPass::ImagesOf(const StepInputs& inputs) const {
  PassImages images{.embeddings = tower_->embeddings(),
                    .sources = inputs.image_sources,
                    .pair_axes = tower_->decoder_axes()};
  if (!images.pair_axes.empty()) images.grid_positions = inputs.grid_positions;
  if (tower_->spec().two_way) images.last_seen = inputs.last_seen;
  return images;
}

// Per-layer inputs are indexed by a token's place in the whole step, so they rule a gather out.
bool ForwardPass::CanGatherBeforeLastBlock(const StepShape& shape) const {
  return shape.outputs < shape.tokens && shape.outputs <= limits_.head_rows &&
         !model_.spec.layers.back().input;
}

absl::Status ForwardPass::RunLastBlockGathered(const StepShape& shape, const Pass& whole) {
  const int width = model_.spec.hidden_size;
  const StepInputs inputs = workspace_.Inputs(shape);
  const Pass pass{.device = device_,
                  .tokens = shape.outputs,
                  .residual = workspace_.gathered.first(static_cast<size_t>(shape.outputs) * width),
                  .scratch = workspace_.scratch,
                  .adapter_groups = inputs.output_groups,
                  .adapters = inputs.output_adapters,
                  .gathered = true};
  RETURN_IF_ERROR(Execute(device_, GatherParams{shape.tokens, shape.outputs, width},
                          GatherBuffers{whole.residual, inputs.sources, pass.residual}));
  RETURN_IF_ERROR(model_.blocks.back()->Run(pass));
  return model_.head->Run(pass,
                          {.rows = shape.outputs, .logits = workspace_.Logits(shape.outputs)});
}

}  // namespace nibble
