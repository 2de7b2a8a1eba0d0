#include "backend/runtime/step/step_inputs.h"

#include <algorithm>
#include <cmath>
#include <iterator>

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
  place(inputs.chosen, shape.outputs);
  place(inputs.pages, tables.page_entries);
}

// Makes all rows of a decode-only step padding, which real rows then replace.
void FillWithPadding(const StepInputs& inputs, int rows) {
  for (int i = 0; i < rows; ++i) {
    for (size_t entry = i; entry < inputs.rows.size(); entry += rows) {
      inputs.rows[entry] = {.first_token = i, .tokens = 0, .first_position = 0, .first_page = 0};
      inputs.places[entry] = -1;
    }
    inputs.ids[i] = inputs.positions[i] = inputs.chosen[i] = 0;
    inputs.top_counts[i] = -1;
    inputs.samples[i] = {.slot = -1};
  }
}

void WriteTokens(const StepRow& row, int first_token, const StepInputs& inputs) {
  for (int i = 0; i < std::ssize(row.tokens); ++i) {
    inputs.ids[first_token + i] = row.tokens[i] == kLastSampled ? -1 - row.slot : row.tokens[i];
    inputs.positions[first_token + i] = row.position + i;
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
        std::span(row.page_tables[g]).first(capacity.EndPage(group, row.position + tokens) - first);
    for (int i = 0; i < tokens; ++i) {
      const int position = row.position + i;
      inputs.places[g * shape.tokens + first_token + i] =
          pages[position / page_tokens - first] * page_tokens + position % page_tokens;
    }
    // Kernels count a table's entries from position 0, but read none before the window.
    for (int i = 0; i < rows; ++i) {
      inputs.rows[g * shape.rows + index + i] = {first_token + i, tokens / rows, row.position + i,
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
                              .tokens = static_cast<int32_t>(row.tokens.size()),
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
    shape.outputs += row.sample + static_cast<int>(row.targets.size());
  }
  shape.chained = shape.rows > std::ssize(plan.rows);
  const bool only_samples = shape.sampled > 0 && shape.outputs == shape.sampled;
  const bool recordable = shape.decode_rows == shape.rows && only_samples && !shape.chained;
  if (recordable) shape = DecodeOnly(shape.rows);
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
                                      const Capacity& capacity, int vocabulary, SlotTable& slots,
                                      const StepInputs& inputs) {
  if (shape.decode_only) FillWithPadding(inputs, shape.rows);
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
    const int first_token = decode ? index : next_prefill_token;
    (decode ? next_decode_row : next_prefill_token) += tokens;

    WriteTokens(row, first_token, inputs);
    grouping.Add(row.adapter, first_token, tokens);
    next_page = WriteTables(row, index, first_token, next_page, shape, capacity, inputs);
    if (capacity.state_pages > 0)
      next_page = WriteState(row, index, first_token, next_page, inputs);

    RowOutputs outputs{.score_sample = row.sample && row.score_sample,
                       .first_target = next_target,
                       .targets = static_cast<int>(row.targets.size()),
                       .top_count = std::min(row.top_logprobs, vocabulary)};
    if (row.sample) {
      const int output = outputs.sample = shape.decode_only ? index : next_sample++;
      ASSIGN_OR_RETURN(inputs.samples[output], slots.Prepare(row.slot, row.position + tokens));
      if (!shape.decode_only) inputs.sources[output] = first_token + tokens - 1;
      inputs.top_counts[output] = row.score_sample ? outputs.top_count : -1;
      inputs.chosen[output] = 0;
      output_grouping.Add(row.adapter, output, 1);
    }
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

std::span<uint32_t> StepPacking::PackMasks(std::span<const RowMask> masks,
                                           std::span<SampleRow> samples,
                                           std::span<uint32_t> words) {
  size_t used = 0;
  for (size_t i = 0; i < masks.size(); ++i) {
    int& output = rows_[masked_[i]].sample;
    if (masks[i].empty()) {
      samples[output].slot = -1;
      output = -1;
    } else {
      samples[output].mask = static_cast<int32_t>(used / masks[i].size());
      std::ranges::copy(masks[i], &words[used]);
      used += masks[i].size();
    }
  }
  return words.first(used);
}

std::vector<RowResult> StepPacking::Unpack(std::span<const int32_t> chosen,
                                           std::span<const PositionScores> scores) const {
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
    if (row.sample >= 0) {
      results[i].sampled.push_back(row.score_sample ? with_scores(row.sample)
                                                    : ScoredToken{chosen[row.sample]});
    }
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
