#include "backend/runtime/step/step_inputs.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <iterator>

#include "backend/runtime/blocks/block.h"
#include "base/check.h"
#include "base/math.h"

namespace nibble {
namespace {

constexpr size_t kAlignment = 16;
constexpr int32_t kNoState = RecurrentRow::kNoState;
constexpr RecurrentRow kStatePadding{.from = kNoState, .to = kNoState, .snapshot = kNoState};

bool TakesDecodeForm(const StepRow& row, const Capacity& capacity) {
  return (row.tokens.size() == 1 || capacity.deterministic) && row.position >= row.prompt_length;
}

// Calls place(field, count) for each input, in the order of the block.
template <class Place>
void ForEachInput(StepInputs& inputs, const StepShape& shape, const TableShape& tables,
                  Place place) {
  place(inputs.samples, shape.sampled);
  place(inputs.rows, tables.groups * shape.rows);
  place(inputs.state_rows, tables.states ? shape.rows : 0);
  place(inputs.ids, shape.tokens);
  place(inputs.positions, shape.tokens);
  place(inputs.places, tables.groups * shape.tokens);
  place(inputs.adapter_groups, shape.adapter_groups);
  place(inputs.adapters, shape.adapter_groups > 0 ? shape.tokens : 0);
  place(inputs.output_groups, shape.output_groups);
  place(inputs.output_adapters, shape.output_groups > 0 ? shape.outputs : 0);
  place(inputs.sources, shape.decode_only ? 0 : shape.outputs);
  place(inputs.top_counts, shape.outputs);
  const int image_tokens = shape.images ? shape.tokens : 0;
  place(inputs.image_sources, image_tokens);
  place(inputs.grid_positions, PassImages::kAxes * image_tokens);
  place(inputs.last_seen, image_tokens);
  place(inputs.planned, tables.drafter ? shape.decode_rows : 0);
  place(inputs.next_ids, tables.drafter ? shape.tokens : 0);
  place(inputs.slots, tables.drafter ? shape.sampling_rows() : 0);
  place(inputs.chosen, shape.outputs);
  place(inputs.kept, shape.sampling_rows());
  place(inputs.guesses, tables.drafter ? shape.sampling_rows() : 0);
  place(inputs.pages, tables.page_entries);
  place(inputs.last_sources, shape.sampling_rows());
  const int drafts = (shape.width - 1) * shape.decode_rows;
  place(inputs.draft.ids, drafts);
  place(inputs.draft.positions, drafts);
  place(inputs.draft.places, tables.groups * drafts);
  place(inputs.draft.rows, tables.groups * drafts);
  place(inputs.draft.samples, drafts);
}

// Makes all rows of a decode-only step padding, which real rows then replace.
void FillWithPadding(const StepInputs& inputs, const StepShape& shape) {
  for (int i = 0; i < std::ssize(inputs.rows); ++i) {
    inputs.rows[i] = {.first_token = i % shape.rows * shape.width};
  }
  for (const std::span<int32_t> zeros :
       {inputs.ids, inputs.positions, inputs.chosen, inputs.next_ids, inputs.slots}) {
    std::ranges::fill(zeros, 0);
  }
  std::ranges::fill(inputs.places, -1);
  std::ranges::fill(inputs.top_counts, -1);
  std::ranges::fill(inputs.samples, SampleRow{.slot = -1});
  std::ranges::fill(inputs.planned, PlannedRow{.slot = -1, .first_sample = -1});
}

void WriteTokens(const StepRow& row, int first_token, const StepInputs& inputs) {
  for (int i = 0; i < std::ssize(row.tokens); ++i) {
    inputs.ids[first_token + i] = row.tokens[i] == kLastSampled ? -1 - row.slot : row.tokens[i];
    inputs.positions[first_token + i] = row.position + i + row.rope_offset;
  }
}

// In a step with images, this follows WriteTokens for every row.
void WriteImages(const StepRow& row, int first_token, const ImageCapacity& tower,
                 TokenId image_token, const StepInputs& inputs) {
  auto image = row.images.begin();
  int rope_offset = row.rope_offset;
  for (int i = 0; i < std::ssize(row.tokens); ++i) {
    const int token = first_token + i, position = row.position + i;
    if (image != row.images.end() && position == image->end()) {
      rope_offset += tower.RopeOffset(image->grid);
      ++image;
    }
    int rope = position + rope_offset, grid_row = 0, grid_column = 0;
    inputs.image_sources[token] = -1;
    inputs.last_seen[token] = position;
    if (image != row.images.end() && position >= image->position) {
      const int index = position - image->position;
      const int page = image->pages[index / kImagePageTokens - image->FirstPage(row.position)];
      inputs.ids[token] = image_token;
      inputs.image_sources[token] = page * kImagePageTokens + index % kImagePageTokens;
      inputs.last_seen[token] = image->end() - 1;
      if (tower.grid_positions) {
        rope -= index;
        grid_row = index / image->grid.columns;
        grid_column = index % image->grid.columns;
      }
    }
    inputs.positions[token] = rope;
    std::ranges::copy(std::array{rope, rope + grid_row, rope + grid_column},
                      &inputs.grid_positions[size_t{PassImages::kAxes} * token]);
  }
}

// Writes what a drafter needs of a row, whose first sample is output `sample`, or -1 for none. The
// positions and places of its drafts are left to PlaceRowsParams.
void WriteForDrafter(const StepRow& row, int index, int first_token, int sample,
                     const StepShape& shape, const StepInputs& inputs) {
  const auto tokens = static_cast<int>(row.tokens.size());
  auto next = std::copy(row.tokens.begin() + 1, row.tokens.end(), &inputs.next_ids[first_token]);
  for (int j = 0; j <= row.drafts; ++j) *next++ = sample < 0 ? row.next_token : -1 - (sample + j);
  if (sample >= 0) inputs.slots[sample / shape.width] = row.slot;
  for (int i = 0; index < shape.decode_rows && i < tokens; ++i) {
    inputs.planned[index + i] = {row.slot, row.position + i, row.slack,
                                 i + 1 == tokens ? sample : -1, row.rope_offset};
  }
}

// Sorts tokens into AdapterGroups, if there are any.
class AdapterGrouping {
 public:
  AdapterGrouping(std::span<AdapterGroup> groups, std::span<int32_t> of_tokens, int adapters)
      : groups_(groups), of_tokens_(of_tokens) {
    if (groups.empty()) return;
    open_.resize(1 + adapters);
    std::ranges::fill(of_tokens, kNoAdapter);
    std::ranges::fill(groups, AdapterGroup{kNoAdapter, 0, {}});
  }

  void Add(int adapter, int first_token, int count) {
    if (open_.empty()) return;
    AdapterGroup*& group = open_[1 + adapter];
    for (int token = first_token; token < first_token + count; ++token) {
      if (group == nullptr || group->count == AdapterGroup::kMaxTokens) group = &groups_[used_++];
      of_tokens_[token] = group->adapter = adapter;
      group->tokens[group->count++] = token;
    }
  }

 private:
  const std::span<AdapterGroup> groups_;
  const std::span<int32_t> of_tokens_;
  std::vector<AdapterGroup*> open_;  // The last group of no adapter, and then of each.
  size_t used_ = 0;
};

// Writes a group's pages as the device's, and returns how many those are.
int WritePages(std::span<const int32_t> pages, int scale, std::span<int32_t> entries) {
  if (scale == 1) {
    std::ranges::copy(pages, entries.begin());
  } else {
    auto entry = entries.begin();
    for (const int32_t page : pages) {
      for (int part = 0; part < scale; ++part) *entry++ = page * scale + part;
    }
  }
  return static_cast<int>(pages.size()) * scale;
}

// Writes each group's places, page table and AttentionRows, from the one at `index` on. The tables
// go to inputs.pages from `next_page` on; it returns where they end.
int WriteTables(const StepRow& row, int index, int first_token, int next_page,
                const StepShape& shape, const Capacity& capacity, const StepInputs& inputs) {
  const auto tokens = static_cast<int>(row.tokens.size());
  const int rows = index < shape.decode_rows ? tokens : 1;
  for (int g = 0; g < std::ssize(capacity.groups); ++g) {
    const CacheGroup& group = capacity.groups[g];
    const int page_tokens = capacity.PageTokens(group);
    const int first = capacity.FirstPage(group, row.position);
    const auto pages =
        std::span(row.page_tables[g]).first(capacity.EndPage(group, row.latest_end()) - first);
    for (int i = 0; i < tokens; ++i) {
      const int position = row.position + i;
      inputs.places[g * shape.tokens + first_token + i] =
          pages[position / page_tokens - first] * page_tokens + position % page_tokens;
    }
    // Kernels count a table's entries from position 0, but read none before the window.
    for (int i = 0; i < rows; ++i) {
      inputs.rows[g * shape.rows + index + i] = {first_token + i, tokens / rows + row.drafts,
                                                 row.position + i,
                                                 next_page - first * group.page_scale};
    }
    next_page += WritePages(pages, group.page_scale, inputs.pages.subspan(next_page));
  }
  return next_page;
}

// Writes the row's state tables and its RecurrentRow in the same way.
int WriteState(const StepRow& row, int index, int first_token, int next_page,
               const StepInputs& inputs) {
  const auto write = [&](const std::vector<int32_t>& table) {
    if (table.empty()) return kNoState;
    const int start = next_page;
    next_page += WritePages(table, /*scale=*/1, inputs.pages.subspan(start));
    return start;
  };
  const RowState& state = row.state;
  const int to = write(state.pages);
  const bool in_place = state.from.empty() && (row.position > 0 || state.repeats);
  inputs.state_rows[index] = {.first_token = first_token,
                              .tokens = static_cast<int32_t>(row.tokens.size()) + row.drafts,
                              .first_position = row.position,
                              .from = in_place ? to : write(state.from),
                              .to = to,
                              .snapshot = write(state.snapshot),
                              .snapshot_tokens = state.snapshot_tokens,
                              .repeats = state.repeats};
  return next_page;
}

}  // namespace

StepShape StepShape::Of(const StepPlan& plan, const Capacity& capacity) {
  StepShape shape;
  for (const StepRow& row : plan.rows) {
    const auto tokens = static_cast<int>(row.tokens.size());
    const bool decode = TakesDecodeForm(row, capacity);
    shape.tokens += tokens;
    shape.rows += decode ? tokens : 1;
    shape.decode_rows += decode ? tokens : 0;
    shape.sampled += row.sample;
    shape.images |= !row.images.empty();
    shape.width = std::max(shape.width, 1 + row.drafts);
    shape.outputs += row.sample + static_cast<int>(row.targets.size());
  }
  shape.chained = shape.rows > std::ssize(plan.rows);
  const bool only_samples = shape.sampled > 0 && shape.outputs == shape.sampled;
  const bool recordable = shape.decode_rows == shape.rows && only_samples && !shape.chained;
  if (recordable) shape = DecodeOnly(shape.rows, shape.width);
  const auto adapted = [](const StepRow& row) { return row.adapter != kNoAdapter; };
  return shape.WithAdapters(std::ranges::any_of(plan.rows, adapted) ? capacity.adapters : 0);
}

StepShape StepShape::WithAdapters(int adapters) const {
  StepShape shape = *this;
  const auto most_groups = [&](int count) {
    // Groups are most numerous when as many as possible have one token.
    const int single = std::min(count, 1 + adapters);
    return adapters == 0 ? 0 : single + (count - single) / AdapterGroup::kMaxTokens;
  };
  shape.adapter_groups = most_groups(tokens);
  shape.output_groups = decode_only ? 0 : most_groups(outputs);
  return shape;
}

std::span<std::byte> StepInputs::Uploaded(int page_entries) const {
  return {reinterpret_cast<std::byte*>(samples.data()),
          reinterpret_cast<std::byte*>(pages.data() + page_entries)};
}

std::span<std::byte> StepInputs::Results() const {
  return std::as_writable_bytes(std::span(chosen.data(), guesses.data() + guesses.size()));
}

size_t StepInputs::Bytes(const StepShape& shape, const TableShape& tables) {
  StepInputs inputs;
  size_t bytes = 0;
  ForEachInput(inputs, shape, tables, [&]<class T>(std::span<T>&, int count) {
    bytes += RoundUp(count * sizeof(T), kAlignment);
  });
  return bytes;
}

StepInputs StepInputs::In(std::span<std::byte> block, const StepShape& shape,
                          const TableShape& tables) {
  NIBBLE_CHECK(Bytes(shape, tables) <= block.size());
  StepInputs inputs;
  std::byte* next = block.data();
  ForEachInput(inputs, shape, tables, [&]<class T>(std::span<T>& field, int count) {
    field = {reinterpret_cast<T*>(next), static_cast<size_t>(count)};
    next += RoundUp(field.size_bytes(), kAlignment);
  });
  return inputs;
}

absl::StatusOr<int> StepPacking::Pack(const StepPlan& plan, const StepShape& shape,
                                      const Capacity& capacity, int vocabulary, TokenId image_token,
                                      SlotTable& slots, const StepInputs& inputs) {
  if (shape.decode_only) FillWithPadding(inputs, shape);
  std::ranges::fill(inputs.state_rows, kStatePadding);
  rows_.clear();
  masked_.clear();
  scored_ = false;
  int next_decode_row = 0, next_prefill_row = shape.decode_rows;
  int next_prefill_token = shape.decode_rows;
  int next_sample = 0, next_target = shape.sampled, next_page = 0;
  AdapterGrouping grouping(inputs.adapter_groups, inputs.adapters, capacity.adapters);
  AdapterGrouping output_grouping(inputs.output_groups, inputs.output_adapters, capacity.adapters);

  for (const StepRow& row : plan.rows) {
    const auto tokens = static_cast<int>(row.tokens.size());
    const bool decode = TakesDecodeForm(row, capacity);
    const int index = decode ? next_decode_row : next_prefill_row++;
    const int first_token = decode ? index * shape.width : next_prefill_token;
    (decode ? next_decode_row : next_prefill_token) += tokens;

    WriteTokens(row, first_token, inputs);
    if (shape.images) WriteImages(row, first_token, capacity.images, image_token, inputs);
    grouping.Add(row.adapter, first_token, tokens + row.drafts);
    next_page = WriteTables(row, index, first_token, next_page, shape, capacity, inputs);
    if (capacity.state_pages > 0)
      next_page = WriteState(row, index, first_token, next_page, inputs);

    RowOutputs outputs{.drafts = row.drafts,
                       .score_sample = row.sample && row.score_sample,
                       .first_target = next_target,
                       .targets = static_cast<int>(row.targets.size()),
                       .top_count = std::min(row.top_logprobs, vocabulary)};
    if (row.sample) {
      outputs.sample = shape.decode_only ? first_token : next_sample++;
      RETURN_IF_ERROR(PackSamples(row, outputs, first_token + tokens - 1, shape, slots, inputs));
      output_grouping.Add(row.adapter, outputs.sample, 1);
    }
    if (!inputs.next_ids.empty())
      WriteForDrafter(row, index, first_token, outputs.sample, shape, inputs);
    output_grouping.Add(row.adapter, next_target, outputs.targets);
    for (int i = 0; i < outputs.targets; ++i, ++next_target) {
      inputs.sources[next_target] = first_token + row.first_scored + i;
      inputs.top_counts[next_target] = outputs.top_count;
      inputs.chosen[next_target] = row.targets[i];
    }
    scored_ |= outputs.score_sample || outputs.targets > 0;
    if (row.masked) masked_.push_back(rows_.size());
    rows_.push_back(outputs);
  }
  return next_page;
}

absl::Status StepPacking::PackSamples(const StepRow& row, const RowOutputs& outputs, int last_token,
                                      const StepShape& shape, SlotTable& slots,
                                      const StepInputs& inputs) {
  if (!shape.decode_only) inputs.sources[outputs.sample] = last_token;
  const int position = row.position + static_cast<int>(row.tokens.size());
  for (int j = 0; j <= row.drafts; ++j) {
    const int output = outputs.sample + j;
    SampleRow& sample = inputs.samples[output];
    ASSIGN_OR_RETURN(sample, slots.Prepare(row.slot, position + j));
    sample.first_draft = last_token + 1;
    sample.drafts = j;
    inputs.top_counts[output] = row.score_sample ? outputs.top_count : -1;
    inputs.chosen[output] = 0;
  }
  return absl::OkStatus();
}

std::vector<int> StepPacking::MaskedDraftCounts() const {
  std::vector<int> counts;
  counts.reserve(masked_.size());
  for (const size_t row : masked_) counts.push_back(rows_[row].drafts);
  return counts;
}

MaskedDrafts StepPacking::DraftsOf(std::span<const int32_t> ids) const {
  MaskedDrafts drafts(masked_.size());
  for (size_t i = 0; i < masked_.size(); ++i) {
    const RowOutputs& row = rows_[masked_[i]];
    for (int j = 1; j <= row.drafts; ++j) drafts[i].push_back(ids[row.sample + j]);
  }
  return drafts;
}

std::span<uint32_t> StepPacking::PackMasks(std::span<const RowMask> masks, size_t mask_words,
                                           std::span<SampleRow> samples,
                                           std::span<uint32_t> words) const {
  size_t used = 0;
  for (size_t i = 0; i < masks.size(); ++i) {
    const RowOutputs& row = rows_[masked_[i]];
    for (int j = 0; j <= row.drafts; ++j) {
      SampleRow& sample = samples[row.sample + j];
      if (j * mask_words < masks[i].size()) {
        sample.mask = static_cast<int32_t>(used / mask_words) + j;
      } else {
        sample.slot = -1;
      }
    }
    std::ranges::copy(masks[i], words.subspan(used).begin());
    used += masks[i].size();
  }
  return words.first(used);
}

std::vector<RowResult> StepPacking::Unpack(const StepInputs& fetched, int width, bool has_guesses,
                                           std::span<const PositionScores> scores) const {
  const std::span<const int32_t> chosen = fetched.chosen;
  std::vector<RowResult> results(rows_.size());
  for (size_t i = 0; i < rows_.size(); ++i) {
    const RowOutputs& row = rows_[i];
    const auto with_scores = [&](int output) {
      const PositionScores& score = scores[output];
      return ScoredToken{chosen[output], score.logprob, {score.top, score.top + row.top_count}};
    };
    results[i].targets.reserve(row.targets);
    for (int target = 0; target < row.targets; ++target) {
      results[i].targets.push_back(with_scores(row.first_target + target));
    }
    const int kept = row.sample < 0 ? 0 : fetched.kept[row.sample / width];
    for (int output = row.sample; output < row.sample + kept; ++output) {
      results[i].sampled.push_back(row.score_sample ? with_scores(output)
                                                    : ScoredToken{chosen[output]});
    }
    if (has_guesses && kept > 0)
      results[i].guessed = fetched.guesses[row.sample] == chosen[row.sample];
    const auto failed = [](const ScoredToken& scored) {
      return scored.token == kNonFiniteLogits || std::isnan(scored.logprob);
    };
    if (std::ranges::any_of(results[i].targets, failed) ||
        std::ranges::any_of(results[i].sampled, failed)) {
      results[i] = {.non_finite_logits = true};
    }
  }
  return results;
}

}  // namespace nibble
