#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "backend/backend.h"
#include "base/status.h"
#include "server/scheduler/request.h"

namespace nibble {

struct StepStats {
  double seconds = 0;  // The step's own time, without its wait behind the step before.
  int tokens = 0;      // With its drafts.
  LinearPath path = LinearPath::kGemv;
};

// What the engine hands over: once for each step, and whenever the load changes without a step.
struct EngineReport {
  std::vector<RequestUpdate> updates;  // At most one for a request.
  std::optional<StepStats> step;
  SchedulerLoad load;      // With the updates applied, so all zero once the last request has ended.
  SchedulerCounts counts;  // Totals, not increments.
  // Why the back end failed. Such a report is the last, and ends every request with kAborted; but
  // that of a step that hangs comes from another thread, and has nothing else.
  absl::Status failure;
  std::vector<RequestId> failed_requests;  // Those of the steps that were under way.
};

struct EngineOptions {
  bool prefix_cache = true;
  int paced_step_tokens = 0;  // As Scheduler takes it.
  std::chrono::milliseconds step_timeout = std::chrono::minutes(2);
  int mask_threads = 4;   // They sleep unless a request is constrained.
  int image_threads = 2;  // They decode and resize, and each may hold a whole photograph meanwhile.
};

// The one thread that joins scheduler and back end. Every method is thread-safe, and none but Stop
// waits for a step. Calls take effect in the order in which they were made, between steps.
class Engine {
 public:
  // Runs on the engine's thread, so no step starts while it blocks. It may call any method but
  // Stop.
  using Sink = std::function<void(EngineReport)>;

  // Starts the thread. The back end must outlive the engine, and no one else may drive it.
  Engine(Backend& backend, EngineOptions options, Sink sink);
  ~Engine();  // Stops.

  // Once this succeeds, the sink gets an update with `finish` unless the request is cancelled; that
  // may happen before Submit returns. Fails as CheckRequest does, or with UNAVAILABLE after Stop or
  // a failure of the back end.
  absl::Status Submit(TokenRequest request);

  // These three ignore an id that is unknown or has ended.
  // Frees all that the request holds. Updates on their way may still arrive, but no last one is
  // made.
  void Cancel(RequestId id);
  // Plans nothing for the request until Resume; steps under way still bring their updates. It keeps
  // its pages unless it is preempted.
  void Pause(RequestId id);
  void Resume(RequestId id);

  // Runs `done` on the engine's thread once the steps under way have ended. Later steps have no row
  // of a request that was cancelled before this call. It is dropped if the engine stops first.
  void AfterSteps(std::function<void()> done);

  // Waits for the steps under way, ends the remaining requests with kAborted and joins the thread.
  // The sink is not called after it returns. It may be called more than once.
  void Stop();

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

}  // namespace nibble
