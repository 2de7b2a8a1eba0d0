#include "tests/backend/runtime/driver.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <numeric>
#include <random>

#include "base/float16.h"

namespace nibble::test {
namespace {

absl::StatusOr<StepResult> WaitForStep(Backend& backend) {
  ASSIGN_OR_RETURN(std::optional<StepResult> result, backend.Wait(absl::InfiniteFuture()));
  if (!result) return absl::InternalError("Wait gave up before its deadline");
  return *std::move(result);
}

class Driver {
 public:
  Driver(Backend& backend, const std::vector<Sequence>& sequences, const Schedule& schedule)
      : backend_(backend),
        sequences_(sequences),
        schedule_(schedule),
        outputs_(sequences.size()),
        free_pages_(Shuffled(backend.capacity().pages)),
        free_slots_(Shuffled(backend.capacity().slots)) {}

  absl::StatusOr<std::vector<Output>> Run() {
    while (admitted_ < sequences_.size() || !running_.empty()) {
      if (outstanding_.size() == Backend::kMaxOutstanding) RETURN_IF_ERROR(Collect());
      StepPlan plan;
      Admit(plan);
      RETURN_IF_ERROR(AddRows(plan));
      RETURN_IF_ERROR(backend_.Forward(plan));
      Retire();
    }
    while (!outstanding_.empty()) RETURN_IF_ERROR(Collect());
    return outputs_;
  }

 private:
  struct Table {
    int first = 0;
    std::deque<int32_t> pages;
  };
  struct Running {
    size_t index;
    int slot, position, end;
    std::vector<Table> tables;
    std::vector<int32_t> state_pages;
  };

  std::vector<int32_t> Shuffled(int count) {
    std::vector<int32_t> values(count);
    std::iota(values.begin(), values.end(), 0);
    std::shuffle(values.begin(), values.end(), random_);
    return values;
  }

  void Admit(StepPlan& plan) {
    for (; admitted_ < sequences_.size() && running_.size() < schedule_.running &&
           !free_slots_.empty();
         ++admitted_) {
      const Sequence& sequence = sequences_[admitted_];
      const int end = static_cast<int>(sequence.prompt.size()) + std::max(sequence.generate - 1, 0);
      running_.push_back({admitted_, free_slots_.back(), 0, end,
                          std::vector<Table>(backend_.capacity().groups.size())});
      plan.resets.push_back(sequence.reset);
      plan.resets.back().slot = free_slots_.back();
      free_slots_.pop_back();
    }
  }

  absl::StatusOr<int32_t> TakePage() {
    if (free_pages_.empty()) return Invalid("the test's cache is too small");
    const int32_t page = free_pages_.back();
    free_pages_.pop_back();
    return page;
  }

  // Leaves the sequence with exactly the pages that the row needs.
  absl::Status SetTables(Running& state, StepRow& row) {
    const Capacity& capacity = backend_.capacity();
    for (size_t i = 0; i < capacity.groups.size(); ++i) {
      auto& [first, pages] = state.tables[i];
      for (; first < capacity.FirstPage(capacity.groups[i], row.position); ++first) {
        free_pages_.push_back(pages.front());
        pages.pop_front();
      }
      while (first + std::ssize(pages) < capacity.EndPage(capacity.groups[i], state.position)) {
        ASSIGN_OR_RETURN(pages.emplace_back(), TakePage());
      }
      row.page_tables.emplace_back(pages.begin(), pages.end());
    }
    while (std::ssize(state.state_pages) < capacity.state_pages) {
      ASSIGN_OR_RETURN(state.state_pages.emplace_back(), TakePage());
    }
    row.state.pages = state.state_pages;
    return absl::OkStatus();
  }

  // Every running sequence gets one token, and prompts share the rest of the step.
  absl::Status AddRows(StepPlan& plan) {
    int spare = backend_.capacity().max_batch_tokens - static_cast<int>(running_.size());
    std::vector<size_t>& owners = outstanding_.emplace_back();
    std::shuffle(running_.begin(), running_.end(), random_);
    for (Running& state : running_) {
      const Sequence& sequence = sequences_[state.index];
      const std::vector<TokenId>& prompt = sequence.prompt;
      const auto length = static_cast<int>(prompt.size());
      StepRow row{.slot = state.slot,
                  .position = state.position,
                  .prompt_length = length,
                  .tokens = {kLastSampled},
                  .score_sample = sequence.scored,
                  .top_logprobs = sequence.top_logprobs};
      if (state.position < length) {
        const int count = std::min({length - state.position, schedule_.chunk, spare + 1});
        spare -= count - 1;
        const auto first = prompt.begin() + state.position;
        row.tokens.assign(first, first + count);
        const int targets = std::min(count, length - state.position - 1);
        if (sequence.scored) row.targets.assign(first + 1, first + 1 + targets);
      }
      state.position += static_cast<int>(row.tokens.size());
      row.sample = state.position >= length && sequence.generate > 0;
      RETURN_IF_ERROR(SetTables(state, row));
      plan.rows.push_back(row);
      owners.push_back(state.index);
    }
    return absl::OkStatus();
  }

  // Slots and pages are used again at once, while their last step is still outstanding.
  void Retire() {
    std::erase_if(running_, [&](const Running& state) {
      if (state.position < state.end) return false;
      free_slots_.push_back(state.slot);
      for (const Table& table : state.tables) {
        free_pages_.insert(free_pages_.end(), table.pages.begin(), table.pages.end());
      }
      free_pages_.insert(free_pages_.end(), state.state_pages.begin(), state.state_pages.end());
      return true;
    });
  }

  absl::Status Collect() {
    ASSIGN_OR_RETURN(const StepResult result, WaitForStep(backend_));
    const std::vector<size_t>& owners = outstanding_.front();
    if (result.rows.size() != owners.size()) return Invalid("a result has the wrong row count");
    for (size_t i = 0; i < owners.size(); ++i) {
      if (result.rows[i].non_finite_logits) return Invalid("a row's logits are not finite");
      Output& output = outputs_[owners[i]];
      for (const ScoredToken& token : result.rows[i].targets) output.prompt.push_back(token);
      for (const ScoredToken& token : result.rows[i].sampled) output.generated.push_back(token);
    }
    outstanding_.pop_front();
    return absl::OkStatus();
  }

  Backend& backend_;
  const std::vector<Sequence>& sequences_;
  const Schedule schedule_;
  std::mt19937 random_{7};
  std::vector<Output> outputs_;
  std::vector<int32_t> free_pages_, free_slots_;
  size_t admitted_ = 0;
  std::vector<Running> running_;
  std::deque<std::vector<size_t>> outstanding_;  // For each step, the sequence of each row.
};

std::vector<int32_t> Bits(const std::vector<ScoredToken>& tokens) {
  std::vector<int32_t> bits;
  for (const ScoredToken& token : tokens) {
    bits.insert(bits.end(), {token.token, BitCast<int32_t>(token.logprob)});
    for (const TokenScore& top : token.top) {
      bits.insert(bits.end(), {top.token, BitCast<int32_t>(top.logprob)});
    }
  }
  return bits;
}

}  // namespace

std::vector<TokenId> Output::ids() const {
  std::vector<TokenId> ids;
  for (const ScoredToken& token : generated) ids.push_back(token.token);
  return ids;
}

absl::StatusOr<std::vector<Output>> Drive(Backend& backend, const std::vector<Sequence>& sequences,
                                          const Schedule& schedule) {
  return Driver(backend, sequences, schedule).Run();
}

absl::StatusOr<StepResult> RunStep(Backend& backend, const StepPlan& plan,
                                   const std::vector<RowMask>& masks) {
  RETURN_IF_ERROR(backend.Forward(plan));
  if (!masks.empty()) RETURN_IF_ERROR(backend.Sample(masks));
  return WaitForStep(backend);
}

void ExpectIdentical(const std::vector<Output>& actual, const std::vector<Output>& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i) {
    EXPECT_EQ(Bits(actual[i].prompt), Bits(expected[i].prompt)) << "sequence " << i;
    EXPECT_EQ(Bits(actual[i].generated), Bits(expected[i].generated)) << "sequence " << i;
  }
}

}  // namespace nibble::test
