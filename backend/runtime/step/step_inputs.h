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
#include "kernels/spec/speculation.h"

namespace nibble {

// The sizes of a step, padding included. They alone decide the launches and where each input lies.
struct StepShape {
  int tokens = 0;
  // The attention rows. Apart from drafts, each token that takes the decode kernel is a row of its
  // own.
  int rows = 0;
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
  int width = 1;           // As Pass::width. It is 1 unless decode_only.
  bool images = false;     // Whether a row has tokens of an image.

  static StepShape DecodeOnly(int rows, int width = 1) {
    const int tokens = rows * width;
    return {tokens, rows, rows, tokens, tokens, /*decode_only=*/true, false, 0, 0, width};
  }
  int sampling_rows() const { return sampled / width; }
  // Returns this shape with room for any mix of that many adapters and the base model.
  StepShape WithAdapters(int adapters) const;
  // Returns the plan's shape, without padding.
  static StepShape Of(const StepPlan& plan, const Capacity& capacity);
};

// The sizes of a step's inputs that the cache and the drafter decide.
struct TableShape {
  int groups = 0;
  bool states = false;
  int page_entries = 0;
  bool drafter = false;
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
  // These three are as in PassImages, and empty unless the step has images.
  std::span<int32_t> image_sources, grid_positions, last_seen;
  // These three are empty without a drafter.
  std::span<PlannedRow> planned;  // [decode_rows]
  std::span<int32_t> next_ids;    // [tokens], as StepOutcome::next_ids
  std::span<int32_t> slots;       // [sampling_rows]
  // The device writes these three, and the host reads them back.
  std::span<int32_t> chosen;   // [outputs]: the samples; and the targets, which the host writes
  std::span<int32_t> kept;     // [sampling_rows]
  std::span<int32_t> guesses;  // [sampling_rows], or empty without a drafter
  // [page_entries], of all groups and states. The upload ends with the part that is in use.
  std::span<int32_t> pages;
  // Only the device uses these.
  std::span<int32_t> last_sources;  // [sampling_rows]
  DraftPasses draft;

  // The bytes from the first array through that many entries of `pages`.
  std::span<std::byte> Uploaded(int page_entries) const;
  // The bytes of the arrays that the host reads back.
  std::span<std::byte> Results() const;

  static size_t Bytes(const StepShape& shape, const TableShape& tables);
  static StepInputs In(std::span<std::byte> block, const StepShape& shape,
                       const TableShape& tables);
};

// Where a plan's rows went in a step, to find their results again.
class StepPacking {
 public:
  // Writes a checked plan to `inputs`, which is host memory. Returns the page entries in use.
  // `image_token` is TowerSpec::lookup_token.
  absl::StatusOr<int> Pack(const StepPlan& plan, const StepShape& shape, const Capacity& capacity,
                           int vocabulary, TokenId image_token, SlotTable& slots,
                           const StepInputs& inputs);

  // The number of drafts of each masked row.
  std::vector<int> MaskedDraftCounts() const;
  bool masked() const { return !masked_.empty(); }
  // From the host's copy of StepInputs::ids.
  MaskedDrafts DraftsOf(std::span<const int32_t> ids) const;
  // Copies checked masks to `words`, and makes the rows of `samples` name them. Returns the part of
  // `words` in use.
  std::span<uint32_t> PackMasks(std::span<const RowMask> masks, size_t mask_words,
                                std::span<SampleRow> samples, std::span<uint32_t> words) const;

  // Whether any output wants a score.
  bool scored() const { return scored_; }
  // From the host's copies of StepInputs::Results and, if scored(), of the outputs' scores.
  std::vector<RowResult> Unpack(const StepInputs& fetched, int width, bool has_guesses,
                                std::span<const PositionScores> scores) const;

 private:
  struct RowOutputs {
    int sample = -1;  // Its first output, or -1.
    int drafts = 0;
    bool score_sample = false;
    int first_target = 0, targets = 0;
    int top_count = 0;
  };

  static absl::Status PackSamples(const StepRow& row, const RowOutputs& outputs, int last_token,
                                  const StepShape& shape, SlotTable& slots,
                                  const StepInputs& inputs);

  std::vector<RowOutputs> rows_;  // In the order of the plan.
  std::vector<size_t> masked_;    // Indices into `rows_`.
  bool scored_ = false;
};

}  // namespace nibble
