// The rules of backend/step.h, as the fake back end holds a plan to them.
#include <algorithm>
#include <span>

#include "tests/server/engine/fake_backend.h"

namespace nibble::test {
namespace {

bool Below(int value, int limit) { return value >= 0 && value < limit; }

bool AllBelow(const std::vector<int32_t>& values, int limit) {
  return std::ranges::all_of(values, [&](int value) { return Below(value, limit); });
}

// Rows run at once on a device, so a page that one writes must be in no other place of any table.
absl::Status CheckWrittenPagesAreExclusive(const StepPlan& plan, const Capacity& capacity) {
  std::vector<int> uses(capacity.pages);
  for (const StepRow& row : plan.rows) {
    for (const std::vector<int32_t>& table : row.page_tables) {
      for (int page : table) ++uses[page];
    }
    for (const auto* table : {&row.state.pages, &row.state.from, &row.state.snapshot}) {
      for (int page : *table) ++uses[page];
    }
  }
  const auto check = [&](std::span<const int32_t> written) {
    for (int page : written) {
      if (uses[page] > 1) return Invalid("page ", page, " is written and shared");
    }
    return absl::OkStatus();
  };
  for (const StepRow& row : plan.rows) {
    RETURN_IF_ERROR(check(row.state.pages));
    RETURN_IF_ERROR(check(row.state.snapshot));
    for (size_t i = 0; i < capacity.groups.size(); ++i) {
      const CacheGroup& group = capacity.groups[i];
      const int only_read =
          row.position / capacity.PageTokens(group) - capacity.FirstPage(group, row.position);
      RETURN_IF_ERROR(check(std::span(row.page_tables[i]).subspan(only_read)));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status FakeBackend::CheckRow(const StepRow& row, bool slot_is_reset) const {
  const int count = row.tokens.size();
  const int end = row.latest_end();
  if (count == 0 || row.position < 0 || end > capacity_.max_context) {
    return Invalid("a row runs from position ", row.position, " to ", end);
  }
  if (row.page_tables.size() != capacity_.groups.size()) return Invalid("a page table is missing");
  for (size_t i = 0; i < capacity_.groups.size(); ++i) {
    const CacheGroup& group = capacity_.groups[i];
    const int pages = capacity_.EndPage(group, end) - capacity_.FirstPage(group, row.position);
    if (row.page_tables[i].size() != pages || !AllBelow(row.page_tables[i], capacity_.pages)) {
      return Invalid("a bad page table for ", end, " positions");
    }
  }
  const Slot& slot = slots_[row.slot];
  if (!slot.state && !slot_is_reset) return Invalid("slot ", row.slot, " was never reset");
  const bool is_unseen =
      !slot_is_reset && slot.last_step >= steps_started_ - std::ssize(outstanding_);
  if (row.slack != (is_unseen ? slot.drafts : 0) || (row.slack > 0 && !slot.accepted)) {
    return Invalid("slot ", row.slot, " has a slack of ", row.slack);
  }
  const bool is_named = count > 1 || row.tokens[0] != kLastSampled;
  if (!is_named || row.drafts > 0 || row.slack > 0) {
    if (slot_is_reset || slot.last_sampled_position != TruePosition(row) ||
        (is_named && (count > 1 || row.slack > 0 || row.tokens[0] != slot.last_sampled))) {
      return Invalid("slot ", row.slot, " did not sample position ", row.position, " last");
    }
  }
  if (is_named && !AllBelow(row.tokens, info_.vocabulary_size)) {
    return Invalid("a token is out of range");
  }
  if (!slot_is_reset && slot.next_token && row.tokens[0] != *slot.next_token) {
    return Invalid("a row does not begin with the next_token of the one before");
  }
  if (row.first_scored < 0 || row.first_scored + std::ssize(row.targets) > count ||
      !AllBelow(row.targets, info_.vocabulary_size)) {
    return Invalid("a target is out of range");
  }
  if (row.score_sample && !row.sample) return Invalid("a row scores a sample that it lacks");
  if (row.masked && !row.sample) return Invalid("a row masks a sample that it lacks");
  if (row.sample && end < row.prompt_length) return Invalid("a row samples inside its prompt");
  if (!Below(row.top_logprobs, std::min(kMaxTopLogprobs, info_.vocabulary_size) + 1)) {
    return Invalid("top_logprobs is ", row.top_logprobs);
  }
  return CheckState(row);
}

absl::Status FakeBackend::CheckState(const StepRow& row) const {
  const RowState& state = row.state;
  for (const auto* table : {&state.pages, &state.from, &state.snapshot}) {
    if (table->empty() && table != &state.pages) continue;
    if (table->size() != capacity_.state_pages || !AllBelow(*table, capacity_.pages)) {
      return Invalid("a bad table of a state");
    }
  }
  if (state.repeats && (row.tokens.size() > 1 || !state.from.empty() || !state.snapshot.empty())) {
    return Invalid("a row repeats more than a position");
  }
  if (!state.from.empty() && row.slack > 0) return Invalid("a snapshot has no exact position");
  if (!state.repeats && row.position < row.prompt_length &&
      row.position % capacity_.CutTokens() != 0) {
    return Invalid("a prompt is cut at position ", row.position);
  }
  if (!state.snapshot.empty() &&
      (!Below(state.snapshot_tokens - 1, row.tokens.size()) ||
       (row.position + state.snapshot_tokens) % capacity_.state_chunk != 0)) {
    return Invalid("a snapshot after ", state.snapshot_tokens, " tokens");
  }
  return absl::OkStatus();
}

absl::Status FakeBackend::CheckVerifyingStep(const StepPlan& plan) const {
  for (const StepRow& row : plan.rows) {
    if (row.tokens.size() != 1 || row.position < row.prompt_length || !row.sample ||
        !row.targets.empty() || !row.state.snapshot.empty() || row.state.repeats) {
      return Invalid("a step that verifies has a row that does not just decode");
    }
    if (!Below(row.drafts, capacity_.MostDrafts(plan.rows.size()) + 1)) {
      return Invalid("one of ", plan.rows.size(), " rows has ", row.drafts, " drafts");
    }
  }
  return absl::OkStatus();
}

absl::Status FakeBackend::CheckPlan(const StepPlan& plan) const {
  if (outstanding_.size() >= kMaxOutstanding) return Invalid("too many steps are outstanding");
  if (!masked_.empty()) return Invalid("the step before awaits its masks");
  std::vector<bool> is_reset(capacity_.slots), has_row(capacity_.slots);
  for (const SlotReset& reset : plan.resets) {
    if (!Below(reset.slot, capacity_.slots) || is_reset[reset.slot]) {
      return Invalid("cannot reset slot ", reset.slot);
    }
    is_reset[reset.slot] = true;
    std::vector<TokenId> biased;
    for (const auto& [token, bias] : reset.logit_bias) biased.push_back(token);
    for (const auto& tokens : {biased, reset.stop_tokens, reset.prompt, reset.output,
                               reset.banned_tokens, reset.banned_first_tokens}) {
      if (!AllBelow(tokens, info_.vocabulary_size)) return Invalid("a reset has a bad token");
    }
  }
  int tokens = 0;
  for (const StepRow& row : plan.rows) {
    if (!Below(row.slot, capacity_.slots) || has_row[row.slot]) {
      return Invalid("a row cannot have slot ", row.slot);
    }
    has_row[row.slot] = true;
    RETURN_IF_ERROR(CheckRow(row, is_reset[row.slot]));
    tokens += row.tokens.size();
  }
  if ((tokens == 0 && !plan.tower) || tokens > capacity_.max_batch_tokens) {
    return Invalid("a step has ", tokens, " tokens");
  }
  if (Verifies(plan)) RETURN_IF_ERROR(CheckVerifyingStep(plan));
  RETURN_IF_ERROR(tower_.Check(plan));
  return CheckWrittenPagesAreExclusive(plan, capacity_);
}

}  // namespace nibble::test
