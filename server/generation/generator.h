#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string_view>

#include "base/status.h"
#include "server/generation/answer_budget.h"
#include "server/generation/generation.h"
#include "server/generation/limits.h"
#include "server/generation/request.h"
#include "server/generation/served_model.h"
#include "server/metrics/metrics.h"

namespace nibble {

struct GeneratorOptions {
  OverloadLimits limits;
  bool prefix_cache = true;
  // Whether callers with different keys or certificates may hit each other's cache entries.
  bool shared_prefix_cache = false;
  int paced_step_tokens = 0;  // As Scheduler takes it.
  std::chrono::milliseconds step_timeout = EngineOptions().step_timeout;
  int tokenizer_threads = 4;  // For short texts. Long texts share one further thread.
};

// The entry point of every protocol: it validates requests, limits how many are in flight, and runs
// them. It is loading until Serve, ready from then on, and permanently unavailable after Drain,
// Stop or a failure of the back end. Thread-safe.
class Generator {
 public:
  // `on_failure` runs at most once, on another thread, after status() has changed. The generator
  // must outlive every Generation that it made.
  Generator(const GeneratorOptions& options, Metrics& metrics,
            std::function<void(const absl::Status&)> on_failure);
  ~Generator();

  // Call at most once, and not after Stop.
  void Serve(ServedModel model);
  // Refuses new requests, and waits until those in flight are over. Returns false if they outlast
  // `timeout`.
  bool Drain(std::chrono::milliseconds timeout);
  // Ends every request with UNAVAILABLE, and waits for the steps under way.
  void Stop();

  // OK when ready, else UNAVAILABLE with the reason.
  absl::Status status() const;
  // Fails as status() does. The model lives as long as the generator.
  absl::StatusOr<const ServedModel*> model() const;

  // Validates and starts a request that took `wire_bytes`, and never waits. `wake` may run before
  // this returns. A refusal has been counted and logged.
  absl::StatusOr<std::shared_ptr<Generation>> Start(GenerationRequest request, int64_t wire_bytes,
                                                    Generation::Wake wake);
  // Takes `bytes` of the queue's memory for a request that is about to be parsed. Give them back
  // before Start.
  absl::StatusOr<InFlightLimiter::Permit> ReserveForParsing(int64_t bytes);
  // Refuses a list of prompts that could never be in flight together, before any is started. Each
  // prompt has its `wire_bytes`, and a copy of `settings`. A refusal has been counted and logged.
  absl::Status CheckListFits(const GenerationRequest& settings,
                             std::span<const int64_t> wire_bytes);
  // Counts and logs a request that a transport refused by itself. Returns `status`.
  absl::Status Refuse(const Caller& caller, std::string_view request_id,
                      const absl::Status& status);

  // Transports charge the answers that they hold to this budget.
  AnswerBudget& answer_budget() { return answer_budget_; }
  const OverloadLimits& limits() const { return options_.limits; }

  // Queues work with the tokenizer that is not a generation. If this succeeds, `task` runs once on
  // a tokenizing thread, and gets the model unless the generator has stopped by then.
  using TextTask = std::function<void(const absl::StatusOr<const ServedModel*>&)>;
  absl::Status PostTextTask(int64_t wire_bytes, TextTask task);

 private:
  struct Pipeline;

  absl::StatusOr<std::shared_ptr<Generation>> Accept(GenerationRequest request,
                                                     int64_t parsed_bytes, Generation::Wake wake);
  // Counts the request as in flight, and makes its generation, which is still to be started.
  absl::StatusOr<std::shared_ptr<Generation>> Register(const GenerationRequest& outline,
                                                       const ServedModel& model,
                                                       int64_t parsed_bytes, Generation::Wake wake);
  // Refuses new requests and ends those in flight. The first reason stays.
  void Close(const absl::Status& reason);

  const GeneratorOptions options_;
  Metrics& metrics_;
  const std::function<void(const absl::Status&)> on_failure_;
  AnswerBudget answer_budget_;

  mutable std::mutex mutex_;
  absl::Status status_;
  bool closed_ = false;
  RequestId next_id_ = 1;
  std::unique_ptr<Pipeline> pipeline_;  // Set once, before status_ is first OK.
};

}  // namespace nibble
