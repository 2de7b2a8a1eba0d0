#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <stop_token>
#include <thread>
#include <vector>

#include "server/engine/engine.h"
#include "server/generation/generation.h"
#include "server/metrics/metrics.h"

namespace nibble {

// The detokenizing thread, between the engine and the transports. It hands each step's tokens to
// their generations, records the step's metrics, and checks for lagging and stalled readers. When
// it falls behind it takes several steps at once and wakes each transport once for all of them, so
// it catches up by writing less. Thread-safe.
class TextStage {
 public:
  // `on_failure` runs once on the stage's thread if the back end fails.
  TextStage(Metrics& metrics, const AnswerBudget& answer_budget,
            std::chrono::milliseconds reader_check_period,
            std::function<void(const absl::Status&)> on_failure);

  // Call for each choice before the engine gets it. The stage does not keep the generation alive.
  void Add(RequestId id, std::weak_ptr<Generation> generation);
  // The engine's sink, which queues the report. It waits while the queue is full, because the stage
  // can neither charge nor throttle output that it has not seen. Stop the engine before the stage.
  void Post(EngineReport report);
  void EndAll(const absl::Status& status);
  // Whether every generation is gone, so that its transport is done with it too.
  bool IsIdle() { return Sweep().empty(); }

  // Handles what is queued and joins the thread.
  void Stop();

 private:
  void Run(const std::stop_token& stop);
  // Tells each generation whether it is throttled under this pressure.
  void Throttle(AnswerBudget::Pressure pressure);
  void LogFailure(const EngineReport& report);
  void Deliver(std::vector<EngineReport>& reports);
  std::shared_ptr<Generation> Find(RequestId id);
  // Returns the generations that still exist, oldest first, and forgets the others.
  std::vector<std::shared_ptr<Generation>> Sweep();

  Metrics& metrics_;
  const AnswerBudget& answer_budget_;
  const std::chrono::milliseconds reader_check_period_;
  const std::function<void(const absl::Status&)> on_failure_;

  bool has_failed_ = false;  // Only the stage's thread touches it.

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::condition_variable taken_;
  std::vector<EngineReport> reports_;
  int64_t queued_bytes_ = 0;  // Of the tokens and scores in reports_.
  std::map<RequestId, std::weak_ptr<Generation>> generations_;
  std::jthread thread_;
};

}  // namespace nibble
