// A step's inputs, packed into one block of memory so that one copy takes them to the device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "backend/capacity.h"
#include "backend/runtime/step/slot_table.h"
#include "backend/step.h"
#include "kernels/spec/attention.h"
#include "kernels/spec/recurrence.h"
#include "kernels/spec/sampling.h"

namespace nibble {

// The sizes of a step, padding included. They alone decide the launches and where each input lies.
struct StepShape {
  int tokens = 0;
  int rows = 0;  // The attention rows. Each token that takes the decode kernel is a row of its own.
  int decode_rows = 0;  // These come first, both among the rows and among the tokens.
  int outputs = 0;      // Positions that go through the head.
  // The outputs that are sampled. They come first, and the rest are scored prompt tokens.
  int sampled = 0;
  // Whether every row is a decode row, and output i is token i. Only such a step replays a CUDA
  // graph.
  bool decode_only = false;
  bool chained = false;    // Whether several decode rows are consecutive tokens of one sequence.
  int adapter_groups = 0;  // The AdapterGroups of the tokens. It is 0 unless a row has an adapter.
  int output_groups = 0;   // The AdapterGroups of the outputs. It is 0 if decode_only.

  static StepShape DecodeOnly(int rows) { return {rows, rows, rows, rows, rows, true}; }
  // Returns this shape with room for any mix of that many adapters and the base model.
  StepShape WithAdapters(int adapters) const;
  // Returns the plan's shape, without padding.
  static StepShape Of(const StepPlan& plan, const Capacity& capacity);
};

// The sizes of a step's inputs that the cache decides.
struct TableShape {
  int groups = 0;
  bool states = false;
  int page_entries = 0;
};

// The arrays within a step's block of inputs, in staging memory or on the device.
struct StepInputs {
  std::span<SampleRow> samples;        // [sampled]
  std::span<AttentionRow> rows;        // [groups][rows]
  std::span<RecurrentRow> state_rows;  // [rows], or empty without states
  std::span<int32_t> ids, positions;   // [tokens]
  std::span<int32_t> places;           // [groups][tokens]
  std::span<AdapterGroup> adapter_groups, output_groups;
  std::span<int32_t> adapters, output_adapters;  // [tokens] and [outputs], or empty without groups
  std::span<int32_t> sources;     // [outputs]: the token of each. Empty if decode_only.
  std::span<int32_t> top_counts;  // [outputs]: -1 where no score is wanted
  std::span<int32_t> chosen;      // [outputs]: the samples, which the device writes; the targets
  // [page_entries], of all groups and states. Last: only the part in use is copied.
  std::span<int32_t> pages;

  static size_t Bytes(const StepShape& shape, const TableShape& tables);
  static StepInputs In(std::span<std::byte> block, const StepShape& shape,
                       const TableShape& tables);
};

// Where a plan's rows went in a step, to find their results again.
class StepPacking {
 public:
  // Writes a checked plan to `inputs`, which is host memory. Returns the page entries in use.
  absl::StatusOr<int> Pack(const StepPlan& plan, const StepShape& shape, const Capacity& capacity,
                           int vocabulary, SlotTable& slots, const StepInputs& inputs);

  size_t masked_rows() const { return masked_.size(); }
  // Copies checked masks to `words`, and makes the rows of `samples` name them. Returns the part of
  // `words` in use.
  std::span<uint32_t> PackMasks(std::span<const RowMask> masks, std::span<SampleRow> samples,
                                std::span<uint32_t> words);

  // Whether any output wants a score.
  bool scored() const { return scored_; }
  // From the host's copies of StepInputs::chosen and, if scored(), of the outputs' scores.
  std::vector<RowResult> Unpack(std::span<const int32_t> chosen,
                                std::span<const PositionScores> scores) const;

 private:
  struct RowOutputs {
    int sample = -1;  // Its output, or -1.
    bool score_sample = false;
    int first_target = 0, targets = 0;
    int top_count = 0;
  };

  std::vector<RowOutputs> rows_;  // In the order of the plan.
  std::vector<size_t> masked_;    // Indices into `rows_`.
  bool scored_ = false;
};

}  // namespace nibble
