#include "server/generation/generation.h"

#include <chrono>
#include <utility>
#include <variant>

#include "absl/time/time.h"
#include "server/generation/random.h"
#include "server/generation/request_log.h"
#include "server/log/log.h"

namespace nibble {
namespace {

// A throttled request pauses at this backlog, which a reader that keeps up seldom has.
constexpr int64_t kThrottledBacklogBytes = 4 << 10;

}  // namespace

Generation::Generation(const Context& context, const GenerationRequest& request,
                       const ServedModel& model, RequestId first_id, InFlightLimiter::Permit permit,
                       Wake wake)
    : context_(context),
      model_(&model),
      first_id_(first_id),
      request_id_(request.request_id),
      caller_(request.caller),
      scores_each_token_(request.logprobs && !request.logprobs_of_text),
      arrived_at_(std::chrono::steady_clock::now()),
      wake_(std::move(wake)),
      permit_(std::move(permit)),
      choices_(request.n),
      incomplete_choices_(request.n),
      backlog_(request.n),
      backlog_charge_(context.answer_budget),
      others_wait_(request.n > 1),
      scores_prompt_(request.prompt_logprobs),
      throttled_(context.answer_budget.pressure() != AnswerBudget::Pressure::kNone) {
  for (int index = 0; index < request.n; ++index) choices_[index].index = index;
}

std::optional<Delta> Generation::Take() {
  const std::lock_guard lock(mutex_);
  const int64_t bytes_before = backlog_.bytes();
  std::optional<Delta> delta = backlog_.Take();
  sending_bytes_ = bytes_before - backlog_.bytes();
  backlog_charge_.Set(backlog_.bytes());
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

void Generation::NameModel(const std::string& name, bool is_adapter) {
  const std::lock_guard lock(mutex_);
  if (result_ || !model_name_.empty()) return;
  model_name_ = name;
  if (is_adapter) adapter_counts_.emplace(context_.metrics.adapters().Of(name));
}

void Generation::HoldWhileRunning(std::shared_ptr<void> resource) {
  const std::lock_guard lock(mutex_);
  if (!result_) resource_ = std::move(resource);
}

void Generation::Start(ValidRequest request, TaskPool& pool,
                       std::shared_ptr<const ServedModel> owner) {
  const std::lock_guard lock(mutex_);
  if (result_) return;
  model_owner_ = std::move(owner);
  model_ = request.model;
  backlog_.SetModel(*request.model);
  request.tokens.id = first_id_;
  request_ = std::move(request);
  Post(pool, &Generation::PreparePrompt);
}

void Generation::Post(TaskPool& pool, Stage stage) {
  pool.Post([weak = weak_from_this(), stage] {
    const std::shared_ptr<Generation> self = weak.lock();
    if (!self) return;
    std::unique_lock lock(self->mutex_);
    std::optional<ValidRequest> request = std::exchange(self->request_, std::nullopt);
    lock.unlock();
    if (!request) return;  // It has ended.
    const absl::Status status = std::invoke(stage, *self, *request);
    if (!status.ok()) self->End(status).IgnoreError();
  });
}

absl::Status Generation::PreparePrompt(ValidRequest& request) {
  RETURN_IF_ERROR(Prepare(request, context_.prefix_cache));
  if (!request.plan.grammar) return SubmitFirst(request);
  return Defer(request, context_.compiler_pool, &Generation::CompileFormat);
}

absl::Status Generation::Defer(ValidRequest& request, TaskPool& pool, Stage stage) {
  const std::lock_guard lock(mutex_);
  if (result_) return *result_;
  request_ = std::move(request);
  Post(pool, stage);
  return absl::OkStatus();
}

absl::Status Generation::CompileFormat(ValidRequest& request) {
  return Compile(request, /*quick=*/true);
}

absl::Status Generation::CompileLargeFormat(ValidRequest& request) {
  return Compile(request, /*quick=*/false);
}

absl::Status Generation::Compile(ValidRequest& request, bool quick) {
  const CompileOptions options{quick, request.cache_salt, [this] { return result().has_value(); }};
  auto constraint = model().compiler->Compile(*request.plan.grammar, options);
  if (quick && absl::IsResourceExhausted(constraint.status())) {
    return Defer(request, context_.large_compiler_pool, &Generation::CompileLargeFormat);
  }
  request.plan.grammar.reset();
  // An error in a tool's schema names that tool itself.
  const bool has_tools = !request.plan.form.tools.empty();
  RETURN_IF_ERROR(has_tools ? constraint.status()
                            : InContext("the output format", constraint.status()));
  request.tokens.constraint = *std::move(constraint);
  return SubmitFirst(request);
}

absl::Status Generation::SubmitFirst(ValidRequest& request) {
  const std::lock_guard lock(mutex_);
  if (result_) return *result_;
  // Submitting and then pausing would let an idle engine run a step in between.
  if (throttled_ && scores_prompt_) {
    request_ = std::move(request);
    awaits_room_ = true;
    return absl::OkStatus();
  }
  if (request.reasoning_budget) {
    request.tokens.constraint =
        WithReasoningBudget(std::move(request.tokens.constraint), *request.reasoning_budget);
  }
  form_ = std::move(request.plan.form);
  usage_.prompt_tokens = static_cast<int>(request.tokens.prompt.size());
  if (request.echo) backlog_.SetPromptIds(request.tokens.prompt);
  RETURN_IF_ERROR(Submit(choices_[0], request, request.tokens));
  if (others_wait_) request_ = std::move(request);
  return absl::OkStatus();
}

absl::Status Generation::SubmitOthers(ValidRequest& request) {
  request.tokens.prompt_logprobs = false;
  if (!request.tokens.logprobs) request.tokens.top_logprobs = 0;
  for (int index = 1; index < request.n; ++index) {
    TokenRequest tokens = request.tokens;  // Before the lock, which the text stage needs.
    tokens.id = first_id_ + index;
    tokens.sampling.seed = SeedOfChoice(tokens.sampling.seed, index);
    const std::lock_guard lock(mutex_);
    RETURN_IF_ERROR(Submit(choices_[index], request, std::move(tokens)));
  }
  return absl::OkStatus();
}

// Under the lock, so that the engine never hears of a cancellation first.
absl::Status Generation::Submit(Choice& choice, const ValidRequest& request, TokenRequest tokens) {
  if (result_) return *result_;
  choice.seed = tokens.sampling.seed;
  if (model().tokenizer) choice.text.emplace(*model().tokenizer, request, form_);
  RETURN_IF_ERROR(context_.engine.Submit(std::move(tokens)));
  choice.in_engine = true;
  if (paused_) context_.engine.Pause(first_id_ + choice.index);
  return absl::OkStatus();
}

bool Generation::Update(RequestUpdate update, SteadyTime now) {
  const std::lock_guard lock(mutex_);
  Choice& choice = choices_[update.id - first_id_];
  // The engine runs ahead, so tokens still come after a stop string or a cancellation.
  if (result_ || choice.complete) return false;
  const bool ran_prompt = !update.tokens.empty() || update.finish;
  Apply(choice, std::move(update), now);
  backlog_charge_.Set(backlog_.bytes());
  if (ran_prompt) scores_prompt_ = false;
  if (ran_prompt && std::exchange(others_wait_, false)) {
    Post(context_.short_texts, &Generation::SubmitOthers);
  }
  PauseIfLagging();
  return !std::exchange(wake_is_due_, true);
}

void Generation::WakeTransport() {
  wake_is_due_ = false;
  wake_();
}

void Generation::Apply(Choice& choice, RequestUpdate update, SteadyTime now) {
  using Reason = Completion::Reason;
  if (update.finish) choice.in_engine = false;
  if (update.finish == FinishReason::kAborted) {
    EndLocked(update.failure.ok() ? absl::UnavailableError("the engine has stopped")
                                  : update.failure);
    return;
  }
  if (!queue_seconds_) {
    usage_.cached_tokens = update.cached_tokens;
    queue_seconds_ = SecondsAt(update.scheduled_at);
    context_.metrics.ObserveQueue(*queue_seconds_);
    if (adapter_counts_) adapter_counts_->Run(usage_.prompt_tokens);
  }

  for (ScoredToken& score : update.prompt_scores) backlog_.AddPromptScore(std::move(score));
  const bool ends_on_token = update.finish && update.finish != FinishReason::kLength;
  int kept = 0;
  bool over = false;
  for (; kept < std::ssize(update.tokens) && !over; ++kept) {
    const bool has_text = !(ends_on_token && kept + 1 == std::ssize(update.tokens));
    AddToken(choice, std::move(update.tokens[kept]), has_text);
    over = choice.text && choice.text->over();
  }
  if (kept > 0) CountTokens(choice, kept, now);
  if (over) return Complete(choice, Reason::kEos, now);
  if (update.finish == FinishReason::kEos) return Complete(choice, Reason::kEos, now);
  if (update.finish == FinishReason::kStopToken) return Complete(choice, Reason::kStop, now);
  if (update.finish == FinishReason::kLength) return Complete(choice, Reason::kLength, now);
}

void Generation::CheckReader(SteadyTime now) {
  const auto timeout = context_.limits.stall_timeout;
  {
    const std::lock_guard lock(mutex_);
    if (result_ || !(paused_ || incomplete_choices_ == 0)) return;
    if (!sending_since_ || now - *sending_since_ < timeout) return;
  }
  End(LoggableError(absl::StatusCode::kCancelled, "the caller has not read its stream",
                    " for " + absl::FormatDuration(absl::FromChrono(timeout))))
      .IgnoreError();
}

int64_t Generation::unread_bytes() const {
  const std::lock_guard lock(mutex_);
  return backlog_.bytes() + sending_bytes_;
}

void Generation::SetThrottled(bool throttled) {
  const std::lock_guard lock(mutex_);
  if (result_ || std::exchange(throttled_, throttled) == throttled) return;
  PauseIfLagging();
  if (std::exchange(awaits_room_, false)) Post(context_.short_texts, &Generation::SubmitFirst);
}

bool Generation::EndLocked(const absl::Status& status) {
  if (result_) return false;
  result_ = status;
  for (Choice& choice : choices_) Withdraw(choice);
  resource_.reset();
  request_.reset();
  backlog_.Clear();
  backlog_charge_.Set(0);
  sending_bytes_ = 0;
  permit_.reset();
  const Timings timings{queue_seconds_.value_or(0), choices_[0].first_token_seconds,
                        SecondsAt(std::chrono::steady_clock::now())};
  const Outcome outcome =
      RecordEnd(context_.metrics, {request_id_, caller_, status,
                                   /*accepted=*/true, usage_, timings, model_name_});
  if (adapter_counts_) adapter_counts_->CountEnd(outcome);
  adapter_counts_.reset();
  return true;
}

// The tokens of one step arrive together, and share the wait for them equally.
void Generation::CountTokens(Choice& choice, int tokens, SteadyTime now) {
  if (usage_.generated_tokens == 0) context_.metrics.ObserveFirstToken(SecondsAt(now));
  if (choice.generated_tokens == 0) {
    choice.first_token_seconds = SecondsAt(now);
  } else {
    const double gap = std::chrono::duration<double>(now - choice.last_token_at).count();
    for (int i = 0; i < tokens; ++i) context_.metrics.ObserveInterToken(gap / tokens);
  }
  choice.last_token_at = now;
  choice.generated_tokens += tokens;
  usage_.generated_tokens += tokens;
  context_.metrics.CountGeneratedTokens(tokens);
  if (adapter_counts_) adapter_counts_->CountGeneratedTokens(tokens);
}

void Generation::AddToken(Choice& choice, ScoredToken token, bool has_text) {
  ReleasedParts parts = has_text && choice.text ? choice.text->Push(token) : ReleasedParts();
  backlog_.AddToken(choice.index, std::move(token), scores_each_token_, std::move(parts));
}

void Generation::Complete(Choice& choice, Completion::Reason reason, SteadyTime now) {
  using Reason = Completion::Reason;
  Withdraw(choice);
  ReleasedParts held;
  if (choice.text) {
    held = choice.text->Finish(/*cut_off=*/reason == Reason::kLength);
    if (choice.text->stopped()) reason = Reason::kStop;
    if (choice.text->has_calls() && reason != Reason::kLength) reason = Reason::kToolCalls;
  }
  const Usage usage{usage_.prompt_tokens, usage_.cached_tokens, choice.generated_tokens,
                    choice.text ? choice.text->reasoning_tokens() : 0};
  const std::string stop_string(choice.text ? choice.text->stop_string() : "");
  const Timings timings{queue_seconds_.value_or(0), choice.first_token_seconds, SecondsAt(now)};
  backlog_.AddCompletion(choice.index, {reason, usage, timings, choice.seed, stop_string},
                         std::move(held));
  context_.metrics.CountFinish(reason);
  choice.complete = true;
  if (--incomplete_choices_ == 0) resource_.reset();
}

void Generation::Withdraw(Choice& choice) {
  if (std::exchange(choice.in_engine, false)) context_.engine.Cancel(first_id_ + choice.index);
}

void Generation::PauseIfLagging() {
  const bool lagging =
      backlog_.bytes() > context_.limits.max_backlog_bytes ||
      (throttled_ && (scores_prompt_ || backlog_.bytes() > kThrottledBacklogBytes));
  if (std::exchange(paused_, lagging) == lagging) return;
  for (const Choice& choice : choices_) {
    if (!choice.in_engine) continue;
    if (lagging) {
      context_.engine.Pause(first_id_ + choice.index);
    } else {
      context_.engine.Resume(first_id_ + choice.index);
    }
  }
}

double Generation::SecondsAt(SteadyTime time) const {
  return std::chrono::duration<double>(time - arrived_at_).count();
}

}  // namespace nibble
