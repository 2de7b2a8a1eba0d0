#include "server/generation/generation.h"

#include <chrono>
#include <utility>

#include "absl/time/time.h"
#include "server/generation/request_log.h"

namespace nibble {
namespace {

Outcome OutcomeOf(const absl::Status& status) {
  switch (status.code()) {
    case absl::StatusCode::kOk:
      return Outcome::kOk;
    case absl::StatusCode::kCancelled:
      return Outcome::kCancelled;
    case absl::StatusCode::kInvalidArgument:    // Found by tokenizing.
    case absl::StatusCode::kResourceExhausted:  // An answer too large to send whole.
      return Outcome::kRefused;
    default:
      return Outcome::kError;
  }
}

}  // namespace

Generation::Generation(const Context& context, ValidRequest request, Admission::Ticket ticket,
                       Wake wake)
    : context_(context),
      id_(request.tokens.id),
      request_id_(request.request_id),
      seed_(request.tokens.sampling.seed),
      logprobs_(request.tokens.logprobs),
      arrived_at_(std::chrono::steady_clock::now()),
      wake_(std::move(wake)),
      request_(std::move(request)),
      ticket_(std::move(ticket)),
      stop_strings_(std::move(request_->stop)),
      backlog_(context.model) {}

std::optional<Delta> Generation::Take() {
  const std::lock_guard lock(mutex_);
  std::optional<Delta> delta = backlog_.Take();
  sending_since_ = delta ? std::optional(std::chrono::steady_clock::now()) : std::nullopt;
  PauseIfLagging();
  return delta;
}

absl::Status Generation::End(const absl::Status& status) {
  std::unique_lock lock(mutex_);
  if (!EndLocked(status)) return *result_;
  lock.unlock();
  wake_();
  return status;
}

std::optional<absl::Status> Generation::result() const {
  const std::lock_guard lock(mutex_);
  return result_;
}

Usage Generation::usage() const {
  const std::lock_guard lock(mutex_);
  return usage_;
}

void Generation::Start() {
  std::unique_lock lock(mutex_);
  if (result_) return;
  ValidRequest request = *std::exchange(request_, std::nullopt);
  lock.unlock();

  absl::Status status = PreparePrompt(request, model(), context_.prefix_cache);

  // Submitted under the lock, so that the engine never hears of a cancellation first.
  lock.lock();
  if (result_) return;
  if (status.ok()) {
    if (model().tokenizer) detokenizer_.emplace(*model().tokenizer, request.tokens.prompt);
    usage_.prompt_tokens = static_cast<int>(request.tokens.prompt.size());
    status = context_.engine.Submit(std::move(request.tokens));
    in_engine_ = status.ok();
  }
  lock.unlock();
  if (!status.ok()) End(status).IgnoreError();
}

void Generation::Update(RequestUpdate update, SteadyTime now) {
  const std::lock_guard lock(mutex_);
  // The engine runs ahead, so tokens still come after a stop string or a cancellation.
  if (result_ || complete_) return;
  if (update.finish) in_engine_ = false;
  if (update.finish == FinishReason::kAborted) {
    EndLocked(absl::UnavailableError("the engine has stopped"));
    return;
  }
  if (!std::exchange(scheduled_, true)) {
    usage_.cached_tokens = update.cached_tokens;
    timings_.queue_seconds = SecondsAt(update.scheduled_at);
    context_.metrics.ObserveQueue(timings_.queue_seconds);
  }

  for (ScoredToken& score : update.prompt_scores) backlog_.AddPromptScore(std::move(score));
  const bool ends_on_token = update.finish && update.finish != FinishReason::kLength;
  for (ScoredToken& token : update.tokens) {
    const bool has_text = !(ends_on_token && &token == &update.tokens.back());
    if (AddToken(std::move(token), has_text, now)) return Complete(Completion::Reason::kStop, now);
  }
  if (update.finish == FinishReason::kEos) return Complete(Completion::Reason::kEos, now);
  if (update.finish == FinishReason::kStopToken) return Complete(Completion::Reason::kStop, now);
  if (update.finish == FinishReason::kLength) return Complete(Completion::Reason::kLength, now);
  PauseIfLagging();
}

void Generation::CheckReader(SteadyTime now) {
  const auto timeout = context_.limits.stall_timeout;
  {
    const std::lock_guard lock(mutex_);
    if (result_ || !(paused_ || complete_)) return;
    if (!sending_since_ || now - *sending_since_ < timeout) return;
  }
  End(absl::CancelledError(absl::StrCat("the caller has not read its stream for ",
                                        absl::FormatDuration(absl::FromChrono(timeout)))))
      .IgnoreError();
}

bool Generation::EndLocked(const absl::Status& status) {
  if (result_) return false;
  result_ = status;
  if (std::exchange(in_engine_, false)) context_.engine.Cancel(id_);
  request_.reset();
  backlog_.Clear();
  ticket_.reset();
  RecordEnd(context_.metrics, request_id_, OutcomeOf(status), status, usage_,
            SecondsAt(std::chrono::steady_clock::now()));
  return true;
}

bool Generation::AddToken(ScoredToken token, bool has_text, SteadyTime now) {
  if (usage_.generated_tokens++ == 0) {
    timings_.first_token_seconds = SecondsAt(now);
    context_.metrics.ObserveFirstToken(timings_.first_token_seconds);
  } else {
    context_.metrics.ObserveInterToken(std::chrono::duration<double>(now - last_token_at_).count());
  }
  last_token_at_ = now;
  context_.metrics.CountGeneratedTokens(1);

  std::string text;
  if (has_text && detokenizer_) text = stop_strings_.Push(detokenizer_->Push(token.token));
  backlog_.AddToken(std::move(token), logprobs_, text);
  return stop_strings_.stopped();
}

void Generation::Complete(Completion::Reason reason, SteadyTime now) {
  if (std::exchange(in_engine_, false)) context_.engine.Cancel(id_);
  std::string held_text;
  if (detokenizer_ && !stop_strings_.stopped()) {
    held_text = stop_strings_.Push(detokenizer_->Flush());
    held_text += stop_strings_.Flush();
  }
  if (stop_strings_.stopped()) reason = Completion::Reason::kStop;
  timings_.total_seconds = SecondsAt(now);
  backlog_.AddCompletion({reason, usage_, timings_, seed_}, held_text);
  complete_ = true;
}

void Generation::PauseIfLagging() {
  const bool lagging = backlog_.bytes() > context_.limits.max_backlog_bytes;
  if (!in_engine_ || lagging == paused_) return;
  paused_ = lagging;
  if (paused_) {
    context_.engine.Pause(id_);
  } else {
    context_.engine.Resume(id_);
  }
}

double Generation::SecondsAt(SteadyTime time) const {
  return std::chrono::duration<double>(time - arrived_at_).count();
}

}  // namespace nibble
