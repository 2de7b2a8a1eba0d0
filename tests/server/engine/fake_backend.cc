#include "tests/server/engine/fake_backend.h"

#include <algorithm>
#include <chrono>
#include <span>

#include "absl/time/clock.h"
#include "base/math.h"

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

FakeBackend::FakeBackend(const Capacity& capacity, int vocabulary_size)
    : capacity_(capacity),
      info_{.architecture = "fake",
            .device = "fake",
            .weight_formats = {"f32"},
            .vocabulary_size = vocabulary_size},
      model_(vocabulary_size, /*forms_differ=*/capacity.deterministic),
      cells_(capacity.pages, std::vector<Cell>(capacity.ResumeTokens())),
      slots_(capacity.slots) {}

absl::Status FakeBackend::CheckRow(const StepRow& row, bool slot_is_reset) const {
  const int count = row.tokens.size();
  const int end = row.position + count;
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
  if (count == 1 && row.tokens[0] == kLastSampled) {
    if (slot_is_reset || slot.last_sampled_position != row.position) {
      return Invalid("slot ", row.slot, " did not sample position ", row.position, " last");
    }
  } else if (!AllBelow(row.tokens, info_.vocabulary_size)) {
    return Invalid("a token is out of range");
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
  if (tokens == 0 || tokens > capacity_.max_batch_tokens) {
    return Invalid("a step has ", tokens, " tokens");
  }
  return CheckWrittenPagesAreExclusive(plan, capacity_);
}

FakeBackend::Cell& FakeBackend::CellAt(const StepRow& row, size_t group, int position) {
  const int page_tokens = capacity_.PageTokens(capacity_.groups[group]);
  const int first = capacity_.FirstPage(capacity_.groups[group], row.position);
  return cells_[row.page_tables[group].at(position / page_tokens - first)][position % page_tokens];
}

FakeModel::Context FakeBackend::ReadContext(const StepRow& row, size_t group) {
  const int window = capacity_.groups[group].window;
  const int first = window > 0 && row.position >= window ? row.position - window + 1 : 0;
  FakeModel::Context context = first == 0 ? 0 : CellAt(row, group, first).before ^ Mix(group);
  for (int position = first; position < row.position; ++position) {
    context = FakeModel::Extend(context, CellAt(row, group, position).value ^ Mix(group));
  }
  return context;
}

// A page that disagrees with the first spoils the context, and Mix(0) is 0.
FakeModel::Context FakeBackend::ReadState(const StepRow& row) const {
  const RowState& state = row.state;
  if (row.position == 0 && state.from.empty() && !state.repeats) return 0;
  const std::vector<int32_t>& pages = state.from.empty() ? state.pages : state.from;
  const auto read = [&](size_t i) {
    const Cell& cell = cells_[pages[i]].front();
    return (state.repeats ? cell.before : cell.value) ^ Mix(~i);
  };
  FakeModel::Context context = read(0);
  for (size_t i = 1; i < pages.size(); ++i) context += Mix(read(0) ^ read(i));
  return context;
}

void FakeBackend::WriteState(const std::vector<int32_t>& pages, Cell state) {
  for (size_t i = 0; i < pages.size(); ++i) {
    std::ranges::fill(cells_[pages[i]], Cell{state.before ^ Mix(~i), state.value ^ Mix(~i)});
  }
}

RowResult FakeBackend::Run(const StepRow& row, size_t index) {
  const size_t groups = capacity_.groups.size();
  Slot& slot = slots_[row.slot];
  RowResult result;
  // A group that disagrees with the first spoils the context, and Mix(0) is 0.
  const FakeModel::Context first = ReadContext(row, 0);
  FakeModel::Context context = first;
  for (size_t group = 1; group < groups; ++group) context += Mix(first ^ ReadContext(row, group));
  if (capacity_.state_pages > 0) context += Mix(first ^ ReadState(row));

  int position = row.position;
  Cell state;
  for (TokenId token : row.tokens) {
    const uint64_t value = model_.Cell(context, token == kLastSampled ? slot.last_sampled : token,
                                       /*decoded=*/row.position >= row.prompt_length);
    for (size_t group = 0; group < groups; ++group) {
      CellAt(row, group, position) = {context ^ Mix(group), value ^ Mix(group)};
    }
    state = {context, FakeModel::Extend(context, value)};
    context = state.value;
    if (position + 1 == row.position + row.state.snapshot_tokens)
      WriteState(row.state.snapshot, state);
    const int target = position++ - row.position - row.first_scored;
    if (Below(target, row.targets.size())) {
      result.targets.push_back(model_.Score(context, row.targets[target], row.top_logprobs));
    }
  }
  if (!row.state.repeats) WriteState(row.state.pages, state);
  if (row.sample && non_finite_at_ == position) {
    slot.last_sampled_position = position;
    return {.non_finite_logits = true};
  }
  if (row.masked) {
    masked_.push_back({index, row, context});
  } else if (row.sample) {
    result.sampled.push_back(SampleOne(row, context, {}));
  }
  return result;
}

ScoredToken FakeBackend::SampleOne(const StepRow& row, FakeModel::Context context, RowMask mask) {
  Slot& slot = slots_[row.slot];
  slot.last_sampled_position = row.position + row.tokens.size();
  const TokenId token = slot.last_sampled =
      model_.Sample(context, slot.last_sampled_position, row.prompt_length, *slot.state, mask);
  return row.score_sample ? model_.Score(context, token, row.top_logprobs) : ScoredToken{token};
}

absl::Status FakeBackend::Forward(const StepPlan& plan) {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(failure_);
  RETURN_IF_ERROR(CheckPlan(plan));
  for (const SlotReset& reset : plan.resets) slots_[reset.slot] = {.state = reset};
  StepResult result;
  int tokens = 0;
  for (const StepRow& row : plan.rows) {
    result.rows.push_back(Run(row, result.rows.size()));
    tokens += row.tokens.size();
  }
  result.path = tokens == 1 ? LinearPath::kGemv : LinearPath::kQmm;

  absl::Time start = absl::Now();
  if (!outstanding_.empty()) start = std::max(start, outstanding_.back().done_at);
  outstanding_.push_back({std::move(result), start + step_time_});
  ++steps_started_;
  tokens_computed_ += tokens;
  changed_.notify_all();
  return absl::OkStatus();
}

absl::Status FakeBackend::Sample(std::span<const RowMask> masks) {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(failure_);
  if (masks.empty() || masks.size() != masked_.size()) return Invalid(masks.size(), " masks");
  for (size_t i = 0; i < masks.size(); ++i) {
    if (masks[i].empty()) continue;
    if (masks[i].size() != MaskWords(info_.vocabulary_size)) return Invalid("a mask's size is bad");
    const auto& [index, row, context] = masked_[i];
    outstanding_.back().result.rows[index].sampled.push_back(SampleOne(row, context, masks[i]));
  }
  masked_.clear();
  return absl::OkStatus();
}

absl::StatusOr<bool> FakeBackend::IdleUntilSample() {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(failure_);
  if (masked_.empty()) return Invalid("no step awaits masks");
  return gate_ != 0 && outstanding_.back().done_at <= absl::Now();
}

absl::StatusOr<std::optional<StepResult>> FakeBackend::Wait(absl::Time deadline) {
  std::unique_lock lock(mutex_);
  while (true) {
    RETURN_IF_ERROR(failure_);
    if (outstanding_.empty()) return Invalid("no step is outstanding");
    if (outstanding_.size() == 1 && !masked_.empty()) return Invalid("the step awaits its masks");
    const absl::Time now = absl::Now();
    const absl::Time done_at = gate_ == 0 ? absl::InfiniteFuture() : outstanding_.front().done_at;
    if (done_at <= now) break;
    if (deadline <= now) return std::nullopt;
    // The bound keeps an infinite deadline from overflowing the standard clock.
    const absl::Time wake_at = std::min({deadline, done_at, now + absl::Hours(1)});
    changed_.wait_for(lock, absl::ToChronoNanoseconds(wake_at - now));
  }
  if (gate_) --*gate_;
  StepResult result = std::move(outstanding_.front().result);
  outstanding_.pop_front();
  return result;
}

Completion FakeBackend::Expected(const TokenRequest& request) const {
  const std::lock_guard lock(mutex_);
  return model_.Complete(request, capacity_.LongestSequence());
}

void FakeBackend::Script(const std::vector<TokenId>& prompt, const std::vector<TokenId>& output) {
  const std::lock_guard lock(mutex_);
  model_.Script(prompt, output);
}

void FakeBackend::SpoilLogitsAt(int position) {
  const std::lock_guard lock(mutex_);
  non_finite_at_ = position;
}

void FakeBackend::CloseGate() {
  const std::lock_guard lock(mutex_);
  gate_ = 0;
}

void FakeBackend::LetThrough(int steps) {
  const std::lock_guard lock(mutex_);
  if (gate_) *gate_ += steps;
  changed_.notify_all();
}

void FakeBackend::OpenGate() {
  const std::lock_guard lock(mutex_);
  gate_.reset();
  changed_.notify_all();
}

void FakeBackend::SetStepTime(absl::Duration time) {
  const std::lock_guard lock(mutex_);
  step_time_ = time;
}

void FakeBackend::Fail(const absl::Status& error) {
  const std::lock_guard lock(mutex_);
  failure_ = error;
  changed_.notify_all();
}

int FakeBackend::steps_started() const {
  const std::lock_guard lock(mutex_);
  return steps_started_;
}

int64_t FakeBackend::tokens_computed() const {
  const std::lock_guard lock(mutex_);
  return tokens_computed_;
}

bool FakeBackend::AwaitStepsStarted(int steps) const {
  std::unique_lock lock(mutex_);
  return changed_.wait_for(lock, std::chrono::minutes(1), [&] { return steps_started_ >= steps; });
}

}  // namespace nibble::test
