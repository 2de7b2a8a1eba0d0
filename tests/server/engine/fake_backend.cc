#include "tests/server/engine/fake_backend.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <climits>
#include <span>

#include "absl/time/clock.h"
#include "base/math.h"

namespace nibble::test {

FakeBackend::FakeBackend(const Capacity& capacity, int vocabulary_size)
    : capacity_(capacity),
      info_{.architecture = "fake",
            .device = "fake",
            .weight_formats = {"f32"},
            .vocabulary_size = vocabulary_size},
      model_(vocabulary_size, /*forms_differ=*/capacity.deterministic),
      tower_(capacity.images),
      cells_(capacity.pages, std::vector<Cell>(capacity.ResumeTokens())),
      slots_(capacity.slots) {}

FakeBackend::Cell& FakeBackend::CellAt(const StepRow& row, size_t group, int position) {
  const int page_tokens = capacity_.PageTokens(capacity_.groups[group]);
  const int first = capacity_.FirstPage(capacity_.groups[group], row.position);
  return cells_[row.page_tables[group].at(position / page_tokens - first)][position % page_tokens];
}

FakeModel::Context FakeBackend::ReadContext(const StepRow& row, size_t group) {
  const int window = capacity_.groups[group].window, end = TruePosition(row);
  const int first = window > 0 && end >= window ? end - window + 1 : 0;
  FakeModel::Context context = first == 0 ? 0 : CellAt(row, group, first).before ^ Mix(group);
  for (int position = first; position < end; ++position) {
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

int FakeBackend::TruePosition(const StepRow& row) const {
  return row.position + (row.slack > 0 ? *slots_[row.slot].accepted : 0);
}

bool FakeBackend::Verifies(const StepPlan& plan) {
  return std::ranges::any_of(plan.rows, [](const StepRow& row) { return row.drafts != 0; });
}

// The drafter knows the model's unmasked sample, and spoils it at random, sometimes beyond range.
TokenId FakeBackend::Draft(FakeModel::Context context, int position, int prompt_length,
                           SlotReset& slot) const {
  const TokenId token = model_.Sample(context, position, prompt_length, slot);
  const uint64_t luck = RandomWord(context, steps_started_);
  if (luck % 100 < drafter_.percent_right) return token;
  const int size = info_.vocabulary_size;
  return std::array{-2, size, INT_MAX, (token + 1) % size, (token + 2) % size}[luck / 100 % 5];
}

// Computes a row's tokens and drafts, and all of the result but its samples.
FakeBackend::ComputedRow FakeBackend::Compute(const StepRow& row, bool verifies,
                                              RowResult& result) {
  const size_t groups = capacity_.groups.size();
  const Slot& slot = slots_[row.slot];
  // A group that disagrees with the first spoils the context, and Mix(0) is 0.
  const FakeModel::Context first = ReadContext(row, 0);
  FakeModel::Context context = first;
  for (size_t group = 1; group < groups; ++group) context += Mix(first ^ ReadContext(row, group));
  if (capacity_.state_pages > 0) context += Mix(first ^ ReadState(row));

  int position = TruePosition(row);
  Cell state{.value = context};
  const auto absorb = [&](TokenId token) {
    const uint64_t value = model_.Cell(state.value, tower_.Input(row, position, token),
                                       /*decoded=*/row.position >= row.prompt_length);
    for (size_t group = 0; group < groups; ++group) {
      CellAt(row, group, position) = {state.value ^ Mix(group), value ^ Mix(group)};
    }
    state = {state.value, FakeModel::Extend(state.value, value)};
    ++position;
  };
  if (verifies) WriteState(row.state.pages, state);
  for (int i = 0; i < std::ssize(row.tokens); ++i) {
    absorb(row.tokens[i] == kLastSampled ? slot.last_sampled : row.tokens[i]);
    if (i + 1 == row.state.snapshot_tokens) WriteState(row.state.snapshot, state);
    if (const int target = i - row.first_scored; target >= 0 && target < std::ssize(row.targets)) {
      result.targets.push_back(model_.Score(state.value, row.targets[target], row.top_logprobs));
    }
  }
  if (!verifies && !row.state.repeats) WriteState(row.state.pages, state);

  ComputedRow computed{.row = row, .verifies = verifies, .position = position, .states = {state}};
  if (row.drafts == 0) return computed;
  SlotReset imagined = *slot.state;
  for (int i = 0; i < row.drafts; ++i) {
    computed.drafts.push_back(Draft(state.value, position, row.prompt_length, imagined));
    absorb(computed.drafts.back());
    computed.states.push_back(state);
  }
  return computed;
}

// Samples each position that has a mask or needs none, up to the first draft that is wrong.
void FakeBackend::Accept(const ComputedRow& computed, RowMask masks, RowResult& result) {
  const StepRow& row = computed.row;
  Slot& slot = slots_[row.slot];
  const size_t words = row.masked ? MaskWords(info_.vocabulary_size) : 0;
  const int positions = row.masked ? masks.size() / words : 1 + row.drafts;
  for (int i = 0; i < positions; ++i) {
    if (i > 0 && computed.drafts[i - 1] != slot.last_sampled) break;
    const int position = computed.position + i;
    if (i > 0 && non_finite_at_ == position) break;
    slot.last_sampled_position = position;
    slot.accepted = i;
    if (non_finite_at_ == position) {
      result = {.non_finite_logits = true};
      break;
    }
    const FakeModel::Context context = computed.states[i].value;
    const TokenId token = slot.last_sampled = model_.Sample(
        context, position, row.prompt_length, *slot.state, masks.subspan(i * words, words));
    result.sampled.push_back(row.score_sample ? model_.Score(context, token, row.top_logprobs)
                                              : ScoredToken{token});
    if (computed.verifies) WriteState(row.state.pages, computed.states[i]);
  }
}

RowResult FakeBackend::Run(const StepRow& row, size_t index, bool verifies) {
  RowResult result;
  ComputedRow computed = Compute(row, verifies, result);
  Slot& slot = slots_[row.slot];
  slot.last_step = steps_started_;
  slot.drafts = row.drafts;
  slot.accepted.reset();
  slot.next_token.reset();
  if (!row.sample && !capacity_.draft_counts.empty()) slot.next_token = row.next_token;
  if (row.masked) {
    masked_.emplace_back(index, std::move(computed));
  } else if (row.sample) {
    Accept(computed, {}, result);
  }
  return result;
}

absl::Status FakeBackend::Forward(const StepPlan& plan) {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(failure_);
  RETURN_IF_ERROR(CheckPlan(plan));
  for (const SlotReset& reset : plan.resets) slots_[reset.slot] = {.state = reset};
  StepResult result;
  int tokens = 0;
  const bool verifies = Verifies(plan);
  const bool guesses =
      drafter_.guesses && !verifies && std::ranges::all_of(plan.rows, [](const StepRow& row) {
        return row.tokens.size() == 1 && row.position >= row.prompt_length;
      });
  for (const StepRow& row : plan.rows) {
    RowResult& done = result.rows.emplace_back(Run(row, result.rows.size(), verifies));
    if (guesses) done.guessed = RandomWord(steps_started_, row.slot) % 100 < drafter_.percent_right;
    tokens += row.tokens.size() + row.drafts;
  }
  if (plan.tower) tower_.Run(*plan.tower);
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
    const auto& [index, computed] = masked_[i];
    const size_t words = MaskWords(info_.vocabulary_size);
    if (masks[i].size() % words != 0 || masks[i].size() / words > 1 + computed.row.drafts) {
      return Invalid("a mask's size is bad");
    }
    Accept(computed, masks[i], outstanding_.back().result.rows[index]);
  }
  masked_.clear();
  return absl::OkStatus();
}

// A step's drafts are made once the step before has ended.
absl::StatusOr<std::optional<MaskedDrafts>> FakeBackend::Drafts() {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(failure_);
  if (masked_.empty()) return Invalid("no step awaits masks");
  if (outstanding_.size() > 1) return std::nullopt;
  MaskedDrafts drafts;
  for (const auto& [index, computed] : masked_) drafts.push_back(computed.drafts);
  return drafts;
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

void FakeBackend::SetDrafter(const Drafter& drafter) {
  const std::lock_guard lock(mutex_);
  drafter_ = drafter;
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
