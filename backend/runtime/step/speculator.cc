#include "backend/runtime/step/speculator.h"

namespace nibble {

absl::Status Speculator::Begin(const StepShape& shape) {
  RETURN_IF_ERROR(PlaceRows(shape));
  return shape.width > 1 || Guesses(shape) ? Draft(shape) : absl::OkStatus();
}

bool Speculator::Guesses(const StepShape& shape) const {
  return speculation_.drafter && speculation_.drafter->needs().guesses && shape.decode_only &&
         shape.width == 1;
}

absl::Status Speculator::PlaceRows(const StepShape& shape) const {
  if (!speculation_.drafter || shape.decode_rows == 0) return absl::OkStatus();
  const StepInputs inputs = workspace_.Inputs(shape);
  const SlotTable& slots = workspace_.slots;
  return Execute(device_,
                 PlaceRowsParams{.tokens = shape.tokens,
                                 .rows = shape.rows,
                                 .decode_rows = shape.decode_rows,
                                 .width = shape.width,
                                 .groups = workspace_.tables.groups,
                                 .page_tokens = device_.page_tokens(),
                                 .slots = slots.size(),
                                 .passes = shape.width - 1,
                                 .pass_advance = speculation_.drafter->needs().pass_advance},
                 PlaceRowsBuffers{.planned = inputs.planned,
                                  .recent = slots.recent(),
                                  .accepted = slots.accepted(),
                                  .pages = inputs.pages,
                                  .ids = inputs.ids,
                                  .positions = inputs.positions,
                                  .places = inputs.places,
                                  .rows = inputs.rows,
                                  .samples = inputs.samples,
                                  .draft = inputs.draft});
}

absl::Status Speculator::Draft(const StepShape& shape) {
  const StepInputs inputs = workspace_.Inputs(shape);
  const Pass step = forward_.PassOf(shape);
  const int count = shape.width - 1;
  std::vector<std::vector<LayerCache>> caches(count);
  std::vector<Pass> passes;
  for (int j = 0; j < count; ++j) {
    const auto part = [&](auto all) {
      return all.subspan(j * all.size() / count, all.size() / count);
    };
    caches[j] = cache_.Layers(part(inputs.draft.places), part(inputs.draft.rows), inputs.pages);
    passes.push_back({.device = device_,
                      .tokens = shape.rows,
                      .rows = shape.rows,
                      .decode_rows = shape.rows,
                      .ids = part(inputs.draft.ids),
                      .recent = inputs.ids,
                      .positions = part(inputs.draft.positions),
                      .residual = step.residual.first(step.residual.size() / shape.width),
                      .scratch = step.scratch,
                      .caches = caches[j],
                      .chained = j > 1});  // Pass 1 is the first to append a key.
  }
  return speculation_.drafter->Draft({.step = step,
                                      .ids = inputs.ids,
                                      .slots = inputs.slots,
                                      .passes = passes,
                                      .samples = inputs.draft.samples,
                                      .states = workspace_.slots.states(),
                                      .sampleable = sampleable_,
                                      .logits = workspace_.Logits(shape.tokens),
                                      .guesses = inputs.guesses});
}

absl::Status Speculator::End(const StepShape& shape) {
  if (!speculation_.drafter) return absl::OkStatus();
  const StepInputs inputs = workspace_.Inputs(shape);
  const Pass step = forward_.PassOf(shape);
  if (shape.width > 1) RETURN_IF_ERROR(speculation_.commit.Run(step, inputs.kept));
  return speculation_.drafter->Absorb({.step = step,
                                       .taps = workspace_.Taps(shape.tokens),
                                       .next_ids = inputs.next_ids,
                                       .next_recent = inputs.chosen,
                                       .slots = inputs.slots,
                                       .last_tokens = inputs.last_sources});
}

}  // namespace nibble
