#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/status.h"
#include "base/task_pool.h"
#include "server/engine/engine.h"
#include "server/generation/answer.h"
#include "server/generation/answer_budget.h"
#include "server/generation/answer_text.h"
#include "server/generation/in_flight_limiter.h"
#include "server/generation/limits.h"
#include "server/generation/request.h"
#include "server/grammar/compile/compiler.h"
#include "server/metrics/metrics.h"

namespace nibble {

// One accepted request, shared by its transport and the text stage. It alone ends the request, and
// does so once: the first End wins, and gives back all that the request holds. Thread-safe.
//
// The transport takes deltas whenever it can send one. It calls End with OK once it has sent each
// choice's completion, or with an error when it gives up, and must do one of the two.
//
// Each choice is a request of its own to the engine, and their ids are consecutive. The later ones
// start when the first has run the prompt, so that they find it in the prefix cache.
class Generation : public std::enable_shared_from_this<Generation> {
 public:
  // Tells the transport that there may be a delta to take, or that the request has ended. It is
  // called on any thread with no lock held, and must not block. It comes at most once a step, and
  // also every few seconds without news, so that a transport needs no timer for its keep-alives.
  using Wake = std::function<void()>;

  // All of these outlive the generation.
  struct Context {
    Engine& engine;
    Metrics& metrics;
    AnswerBudget& answer_budget;

    TaskPool& compiler_pool;
    TaskPool& large_compiler_pool;
    TaskPool& short_texts;
    OverloadLimits limits;
    bool prefix_cache;
  };

  // `request` has passed CheckOutline, and its choices take the ids from `first_id` on.
  Generation(const Context& context, const GenerationRequest& request, const ServedModel& model,
             RequestId first_id, InFlightLimiter::Permit permit, Wake wake);

  const std::string& request_id() const { return request_id_; }
  const Caller& caller() const { return caller_; }
  // An adapter of --lora-dir is known by the first delta. Until then the server's own model stands
  // in for it.
  const ServedModel& model() const { return *model_; }

  // For the transport.

  // The oldest unread output, if there is any. Call it again as soon as the delta is sent: until
  // then the reader counts as lagging.
  std::optional<Delta> Take();
  // Returns the status that the request ended with, which is an earlier one if there was one.
  absl::Status End(const absl::Status& status);
  // Nothing until the request has ended.
  std::optional<absl::Status> result() const;
  // So far, over all choices, and with tokens that have not been taken. The prompt counts once.
  Usage usage() const;

  // For the generator.

  // Sets the name that the log and the metrics give the model. Only the first call counts.
  void NameModel(const std::string& name, bool is_adapter);
  // Keeps `resource` until the engine has been told that the request is over.
  void HoldWhileRunning(std::shared_ptr<void> resource);
  // Has `pool` prepare the prompt and hand it to the engine. Call it once. `owner` keeps the
  // request's model alive, if the generator does not.
  void Start(ValidRequest request, TaskPool& pool, std::shared_ptr<const ServedModel> owner = {});

  // For the text stage's thread.

  // Turns a step's tokens into output. Returns true if it is the first update since WakeTransport,
  // which the stage calls when it has no more of them.
  bool Update(RequestUpdate update, SteadyTime now);
  void WakeTransport();
  // Ends the request with CANCELLED if its reader has stalled.
  void CheckReader(SteadyTime now);
  // The size of the backlog, and of the delta that is being sent.
  int64_t unread_bytes() const;
  // A throttled request pauses as soon as its reader lags at all. It does not go on scoring its
  // prompt even for a reader that keeps up, since one step of that can make megabytes.
  void SetThrottled(bool throttled);

 private:
  struct Choice {
    int index = 0;
    uint64_t seed = 0;
    std::optional<AnswerText> text;  // Once submitted, if the model has a tokenizer.
    int generated_tokens = 0;
    double first_token_seconds = 0;
    SteadyTime last_token_at;
    bool in_engine = false;
    bool complete = false;  // All of it has entered the backlog.
  };

  // The stages before the engine. Each runs on a pool without the lock, and holds the request until
  // it passes it on. An error ends the generation.
  using Stage = absl::Status (Generation::*)(ValidRequest&);
  void Post(TaskPool& pool, Stage stage);
  absl::Status PreparePrompt(ValidRequest& request);
  absl::Status CompileFormat(ValidRequest& request);
  absl::Status CompileLargeFormat(ValidRequest& request);
  absl::Status Compile(ValidRequest& request, bool quick);
  // Hands the request on to a stage that runs on another pool.
  absl::Status Defer(ValidRequest& request, TaskPool& pool, Stage stage);
  absl::Status SubmitFirst(ValidRequest& request);
  absl::Status SubmitOthers(ValidRequest& request);

  // These need the lock.
  absl::Status Submit(Choice& choice, const ValidRequest& request, TokenRequest tokens);
  void Apply(Choice& choice, RequestUpdate update, SteadyTime now);
  void AddToken(Choice& choice, ScoredToken token, bool has_text);
  void CountTokens(Choice& choice, int tokens, SteadyTime now);
  void Complete(Choice& choice, Completion::Reason reason, SteadyTime now);
  void Withdraw(Choice& choice);
  void PauseIfLagging();
  bool EndLocked(const absl::Status& status);
  double SecondsAt(SteadyTime time) const;

  const Context& context_;
  std::atomic<const ServedModel*> model_;
  const RequestId first_id_;
  const std::string request_id_;
  const Caller caller_;
  const bool scores_each_token_;
  const SteadyTime arrived_at_;
  const Wake wake_;
  bool wake_is_due_ = false;  // The text stage's own.

  mutable std::mutex mutex_;
  std::shared_ptr<const ServedModel> model_owner_;
  std::string model_name_;
  std::optional<AdapterMetrics::Request> adapter_counts_;
  std::shared_ptr<void> resource_;
  std::optional<ValidRequest> request_;  // While it waits for a stage.
  InFlightLimiter::Permit permit_;
  AnswerForm form_;
  std::vector<Choice> choices_;
  int incomplete_choices_;
  Backlog backlog_;
  AnswerBudget::StreamCharge backlog_charge_;
  int64_t sending_bytes_ = 0;  // Of the delta that the transport is busy with, and charges itself.
  Usage usage_;
  std::optional<double> queue_seconds_;      // From the first update on.
  std::optional<SteadyTime> sending_since_;  // While the transport is busy with a delta.
  bool others_wait_;                         // For the first choice to run the prompt.
  bool scores_prompt_;                       // Until the first choice has run the prompt.
  bool throttled_;
  bool awaits_room_ = false;  // The request is kept from the engine until it is not throttled.
  bool paused_ = false;
  std::optional<absl::Status> result_;
};

}  // namespace nibble
