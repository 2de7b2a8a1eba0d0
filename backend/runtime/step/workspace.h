#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "backend/backend.h"
#include "backend/runtime/blocks/block.h"
#include "backend/runtime/draft/drafter.h"
#include "backend/runtime/step/slot_table.h"
#include "backend/runtime/step/step_inputs.h"

namespace nibble {

// The pinned host memory of one outstanding step.
struct Staging {
  Array<std::byte> inputs;   // As Workspace::inputs. Downloads come back to their own places in it.
  Array<SampleRow> samples;  // Replaces StepInputs::samples once a step has its masks.
  Array<uint32_t> masks;     // As Workspace::masks.
  Array<PositionScores> scores;  // A copy of Workspace::scores.
  std::unique_ptr<Fence> drafted, done;
};

// All the memory that steps use besides the weights and the cache, sized for the largest step. The
// queue runs in order, so outstanding steps can share its device arrays.
struct Workspace {
  static absl::StatusOr<Workspace> Create(Device& device, const ModelSpec& spec,
                                          const Limits& limits, const DrafterNeeds& needs);
  static size_t DeviceBytes(const ModelSpec& spec, const Limits& limits, const DrafterNeeds& needs);

  StepInputs Inputs(const StepShape& shape) const {
    return StepInputs::In(inputs.span(), shape, tables);
  }
  std::span<float> Logits(int rows) const {
    return logits.first(static_cast<size_t>(rows) * vocabulary);
  }

  std::span<Bf16> Taps(int tokens) const { return taps.first(tokens * tap_elements); }
  std::span<Bf16> StateLog(int tokens) const { return state_log.first(tokens * log_elements); }

  int vocabulary = 0;
  size_t tap_elements = 0, log_elements = 0;  // Of one token.
  TableShape tables;
  Array<std::byte> inputs;  // Holds a StepInputs.
  Array<Bf16> residual;     // [max_batch_tokens][hidden_size]
  Array<Bf16> gathered;     // [head_rows][hidden_size]: the residual of a gathered Pass
  Array<Bf16> taps;         // [max_batch_tokens], as StepOutcome::taps
  Array<Bf16> state_log;    // For States::log, with room for Limits::draft_positions.
  Scratch scratch;
  Array<float> logits;           // [head_rows][vocabulary_size]
  Array<uint32_t> masks;         // [the most samples][MaskWords(vocabulary_size)]
  Array<PositionScores> scores;  // One for each output.
  SlotTable slots;
  std::array<Staging, Backend::kMaxOutstanding> staging;
};

}  // namespace nibble
