#include "backend/runtime/blocks/block_parts.h"
#include "backend/runtime/blocks/plain_blocks.h"
#include "backend/runtime/blocks/recurrence_core.h"

namespace nibble {
namespace {

struct RecurrenceBlock final : Block {
  absl::Status Run(const Pass& pass) override {
    const Scratch& scratch = pass.scratch;
    const std::span<Bf16> hidden = scratch.hidden.first(pass.residual.size());
    const auto project = [&](const Projection& projection, const Array<Bf16>& room,
                             RecurrenceCore::Input& input) {
      const std::span<Bf16> y = Take(room, pass.tokens, projection.rows());
      input = {y, projection.rows()};
      return projection.Run(pass, hidden, y);
    };

    RecurrenceCore::Inputs inputs;
    RETURN_IF_ERROR(norm.Run(pass.device, pass.residual, hidden));
    RETURN_IF_ERROR(project(qkv, scratch.query, inputs.qkv));
    RETURN_IF_ERROR(project(gate, scratch.gate, inputs.gate));
    RETURN_IF_ERROR(project(decay, scratch.key, inputs.decay));
    RETURN_IF_ERROR(project(beta, scratch.value, inputs.beta));
    ASSIGN_OR_RETURN(const std::span<const Bf16> y, core.Run(pass, inputs));
    RETURN_IF_ERROR(output.Run(pass, y, hidden));
    return Add(pass, hidden, pass.residual, residual_scale);
  }

  float residual_scale = 1;
  Norm norm;
  Projection qkv, gate, decay, beta, output;
  RecurrenceCore core;
};

}  // namespace

absl::StatusOr<RecurrenceCore> RecurrenceCore::Load(const RecurrenceLayerSpec& spec, int layer,
                                                    Loader& loader) {
  RecurrenceCore core;
  core.heads_ = spec.heads;
  core.layer_ = layer;
  core.eps_ = spec.head_norm.eps;
  ASSIGN_OR_RETURN(core.convolution_, loader.LoadVector(spec.convolution));
  ASSIGN_OR_RETURN(core.decay_log_, loader.LoadVector(spec.decay_log));
  ASSIGN_OR_RETURN(core.decay_bias_, loader.LoadVector(spec.decay_bias));
  ASSIGN_OR_RETURN(core.norm_weight_, loader.LoadVector(spec.head_norm.weight));
  return core;
}

absl::StatusOr<std::span<const Bf16>> RecurrenceCore::Run(const Pass& pass,
                                                          const Inputs& inputs) const {
  const States& states = pass.states;
  const auto up_to_end = [&](const Input& input, int width) {
    return input.from.first(static_cast<size_t>(pass.tokens - 1) * input.pitch + width);
  };
  const std::span<Bf16> y = Take(pass.scratch.attended, pass.tokens, heads_.value_width());
  const int first_cell = states.first_cells[layer_];
  const size_t log_size =
      pass.width > 1 ? static_cast<size_t>(pass.tokens) * heads_.log_pitch() : 0;
  const std::span<Bf16> log = states.log.subspan(first_cell / heads_.cells() * log_size, log_size);
  RETURN_IF_ERROR(Execute(pass.device,
                          RecurrenceParams{.tokens = pass.tokens,
                                           .rows = pass.rows,
                                           .decode_rows = pass.decode_rows,
                                           .page_entries = static_cast<int>(states.pages.size()),
                                           .heads = heads_,
                                           .pool = states.pool,
                                           .first_cell = first_cell,
                                           .eps = eps_,
                                           .qkv_pitch = inputs.qkv.pitch,
                                           .gate_pitch = inputs.gate.pitch,
                                           .decay_pitch = inputs.decay.pitch,
                                           .beta_pitch = inputs.beta.pitch,
                                           .states_readable_early = true,
                                           .width = pass.width},
                          RecurrenceBuffers{.qkv = up_to_end(inputs.qkv, heads_.channels()),
                                            .gate = up_to_end(inputs.gate, heads_.value_width()),
                                            .decay = up_to_end(inputs.decay, heads_.value_heads),
                                            .beta = up_to_end(inputs.beta, heads_.value_heads),
                                            .convolution = convolution_.span(),
                                            .decay_log = decay_log_.span(),
                                            .decay_bias = decay_bias_.span(),
                                            .norm_weight = norm_weight_.span(),
                                            .rows = states.rows,
                                            .pages = states.pages,
                                            .pool = states.data,
                                            .y = y,
                                            .log = log}));
  return y;
}

absl::StatusOr<std::unique_ptr<Block>> MakeRecurrenceBlock(const ModelSpec& spec, int index,
                                                           Loader& loader) {
  const RecurrenceLayerSpec& recurrence = spec.layers[index].recurrence();
  auto block = std::make_unique<RecurrenceBlock>();
  block->residual_scale = spec.layers[index].residual_scale;
  ASSIGN_OR_RETURN(block->norm, Norm::Load(recurrence.norm, loader));
  ASSIGN_OR_RETURN(block->qkv, Projection::Load(recurrence.qkv, loader));
  ASSIGN_OR_RETURN(block->gate, Projection::Load(recurrence.gate, loader));
  ASSIGN_OR_RETURN(block->decay, Projection::Load(recurrence.decay, loader));
  ASSIGN_OR_RETURN(block->beta, Projection::Load(recurrence.beta, loader));
  ASSIGN_OR_RETURN(block->output, Projection::Load(recurrence.output, loader));
  ASSIGN_OR_RETURN(block->core, RecurrenceCore::Load(recurrence, index, loader));
  return block;
}

}  // namespace nibble
