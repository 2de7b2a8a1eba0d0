// Chunked prefill: which prompts get the tokens that a step has left after its decode rows. See "A
// step" in docs/scheduling.md.
#include <algorithm>
#include <utility>

#include "server/scheduler/scheduler.h"

namespace nibble {
namespace {

// A step passes over at most this many waiting prompts, which are long or await an image.
constexpr int kMaxPassedOver = 32;

}  // namespace

// The sequences that have known tokens to compute, running and waiting together, in order of rank.
class Scheduler::PromptOrder {
 public:
  PromptOrder(const Scheduler& scheduler, bool admit)
      : waiting_end_(scheduler.queue_.end()),
        next_waiting_(admit ? scheduler.queue_.begin() : waiting_end_) {
    for (Sequence* sequence : scheduler.running_) {
      if (sequence->wants_rows() && !sequence->decoding()) running_.push_back(sequence);
    }
  }

  // Returns null at the end. The caller may take the result out of the queue.
  Sequence* Next() {
    const bool has_running = next_running_ < running_.size();
    if (next_waiting_ != waiting_end_ &&
        !(has_running && ByRank()(running_[next_running_], *next_waiting_))) {
      return *next_waiting_++;
    }
    return has_running ? running_[next_running_++] : nullptr;
  }

  void SkipAllWaiting() { next_waiting_ = waiting_end_; }

 private:
  std::vector<Sequence*> running_;
  size_t next_running_ = 0;
  const Queue::const_iterator waiting_end_;
  Queue::const_iterator next_waiting_;
};

// Prompts take the budget whole, in order of rank, until one does not fit. That one is cut to what
// is left, and ends the step. One that comes to an image which is not yet encoded stops there, and
// the tower works on that image with what is left.
void Scheduler::PlanPrompts(bool admit, SteadyTime now) {
  // The pages that a preemption has freed are meant for others, and not for a large step.
  const StepBudget whole_step =
      admit && MayTakeLargeStep() ? StepBudget::Large(capacity_, backend_capacity_.max_batch_tokens)
                                  : StepBudget(capacity_, planned_.rows.size());
  StepBudget budget = whole_step;
  PromptOrder order(*this, admit);
  Reserved reserved;
  while (!budget.spent() && reserved.slots < kMaxPassedOver) {
    std::optional<Prompt> prompt = NextPrompt(order, reserved);
    if (!prompt) return;
    const Chunk& chunk = prompt->chunk;
    images_.Decode(*prompt->sequence, chunk.position);
    if (!budget.HasTokensToBegin(chunk)) return;
    if (chunk.tokens == 0) {
      reserved.Add(*prompt);
    } else {
      AdmitIfWaiting(*prompt, now);
      if (!budget.Covers(chunk)) {
        if (!whole_step.Covers(chunk))
          LetShortPromptsOvertake(*prompt, order, reserved, budget, now);
        return PlanPromptRow(*prompt->sequence, budget.Cut(chunk));
      }
      PlanPromptRow(*prompt->sequence, chunk);
      budget.Spend(chunk);
    }
    Sequence& sequence = *prompt->sequence;
    const int position = sequence.running() ? sequence.planned : chunk.position;
    if (chunk.awaits_image && PlanImageWork(sequence, position, order, reserved, budget, now))
      return;
  }
}

// Returns whether the tower has taken the rest of the step. Short prompts then overtake it, as they
// do a long prompt.
bool Scheduler::PlanImageWork(Sequence& sequence, int position, PromptOrder& order,
                              Reserved reserved, StepBudget& budget, SteadyTime now) {
  if (plan_.tower || budget.spent()) return false;
  const bool is_cut = !budget.CoversTower(images_.CostLeft(sequence, position));
  if (is_cut) LetShortPromptsOvertake({.sequence = &sequence}, order, reserved, budget, now);
  plan_.tower = images_.PlanPiece(sequence, position, budget);
  return is_cut;
}

// A step is large only if no stream waits for it. A sequence that sits this step out, for its mask
// or its drafts, waits too. One whose last token is in an earlier step does not.
bool Scheduler::MayTakeLargeStep() const {
  const auto generates = [](const Sequence* s) {
    return s->decoding() && !s->paused && !s->last_row_planned;
  };
  return backend_capacity_.max_batch_tokens > capacity_.max_batch_tokens && planned_.rows.empty() &&
         std::ranges::none_of(running_, generates);
}

// A sliding window has the pages for two paced steps. A row that goes further, in or after a large
// step, takes more if they are available, and otherwise ends where the pages do.
void Scheduler::PlanPromptRow(Sequence& sequence, const Chunk& chunk) {
  int tokens = chunk.tokens;
  if (!sequence.pages.TryToGrowPastLimit(chunk.position + tokens, pool_)) {
    tokens = static_cast<int>(sequence.pages.Reach() - chunk.position);
    tokens -= tokens % chunk.grain;
  }
  if (capacity_.images.two_way) {
    const auto cut = sequence.ImagesFrom(chunk.position + tokens);
    if (!cut.empty()) tokens = std::min(tokens, cut.front().position - chunk.position);
  }
  if (tokens > 0) PlanRow(sequence, tokens);
}

// A prompt that is longer than a step would hold up all behind it for several steps. So those of
// its priority that can finish now get up to half of the budget.
void Scheduler::LetShortPromptsOvertake(const Prompt& long_prompt, PromptOrder& order,
                                        Reserved reserved, StepBudget& budget, SteadyTime now) {
  StepBudget half = budget.Half(long_prompt.chunk);
  while (!half.spent() && reserved.slots < kMaxPassedOver) {
    std::optional<Prompt> prompt = NextPrompt(order, reserved);
    if (!prompt || prompt->sequence->request.priority > long_prompt.sequence->request.priority)
      return;
    if (half.Covers(prompt->chunk) && !prompt->chunk.awaits_image) {
      AdmitIfWaiting(*prompt, now);
      PlanPromptRow(*prompt->sequence, prompt->chunk);
      budget.Spend(prompt->chunk);
      half.Spend(prompt->chunk);
    } else {
      reserved.Add(*prompt);
    }
  }
}

// The next sequence that is running or can be admitted. A waiting one that cannot holds back all
// that wait behind it.
std::optional<Scheduler::Prompt> Scheduler::NextPrompt(PromptOrder& order,
                                                       Reserved reserved) const {
  while (Sequence* sequence = order.Next()) {
    if (sequence->running()) {
      return Prompt{sequence, NextChunk(*sequence, sequence->planned, sequence->state.places())};
    }
    // A preempted sequence cannot resume before the host has seen its last token.
    if (sequence->rows_in_flight == 0 && std::ssize(free_slots_) > reserved.slots) {
      AdmissionPlan admission = PlanAdmission(*sequence);
      const int protection = PagesForProtection(*sequence, admission.snapshots);
      if (reserved.pages + admission.pages + protection <= pool_.available()) {
        const Chunk chunk = NextChunk(*sequence, admission.hit.committed(), admission.snapshots);
        return Prompt{sequence, chunk, std::move(admission)};
      }
    }
    order.SkipAllWaiting();
  }
  return std::nullopt;
}

// The most that one row may take of a sequence's known tokens. In deterministic mode a row stops at
// the prompt's end.
Chunk Scheduler::NextChunk(const Sequence& sequence, int position,
                           const SnapshotPlaces& snapshots) const {
  Chunk chunk = sequence.Rest(position);
  chunk.of_long_prompt = position + chunk.tokens > capacity_.max_batch_tokens;
  chunk.tokens = std::min(chunk.tokens, snapshots.MostTokens(position));
  if (capacity_.deterministic && position < sequence.prompt_length) {
    chunk.tokens = std::min(chunk.tokens, sequence.prompt_length - position);
    chunk.grain = capacity_.CutTokens();
  }
  if (const int encoded = images_.EncodedEnd(sequence, position) - position;
      encoded < chunk.tokens) {
    chunk.tokens = encoded - encoded % chunk.grain;
    chunk.awaits_image = true;
  }
  const auto images = sequence.ImagesFrom(position);
  if (capacity_.images.two_way && !images.empty() && images.front().position <= position) {
    chunk.unbroken = images.front().end() - position;
  }
  return chunk;
}

void Scheduler::AdmitIfWaiting(Prompt& prompt, SteadyTime now) {
  if (prompt.admission) Admit(*prompt.sequence, *std::move(prompt.admission), now);
}

}  // namespace nibble
