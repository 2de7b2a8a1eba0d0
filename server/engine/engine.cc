#include "server/engine/engine.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

#include "absl/time/clock.h"
#include "base/task_pool.h"
#include "server/engine/watchdog.h"
#include "server/scheduler/scheduler.h"

namespace nibble {
namespace {

// Backend::Wait cannot be interrupted, so this is how long a command may wait during a long step.
constexpr absl::Duration kWaitSlice = absl::Milliseconds(1);
// While a step awaits masks, how often to ask whether the device has run out of work.
constexpr std::chrono::microseconds kMaskSlice(20);
// The masks after drafts cannot be begun until the drafts arrive, which on a CPU is when the step's
// layers end. So the device may idle for them: this long from then, or this share of the step.
constexpr std::chrono::milliseconds kDraftMaskGrace(1);
constexpr int kDraftMaskGraceDivisor = 8;

SteadyTime Now() { return std::chrono::steady_clock::now(); }

// Carries commands from any thread to the engine's.
class Inbox {
 public:
  using Command = std::function<void(Scheduler&)>;

  // Fails with the reason for which the inbox was closed.
  absl::Status Post(Command command) {
    {
      const std::lock_guard lock(mutex_);
      RETURN_IF_ERROR(closed_);
      commands_.push_back(std::move(command));
    }
    changed_.notify_one();
    return absl::OkStatus();
  }

  // Commands that were posted before are still delivered.
  void Close(const absl::Status& reason) {
    const std::lock_guard lock(mutex_);
    closed_.Update(reason);
    changed_.notify_one();
  }

  void AwaitCommandOrClose() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !commands_.empty() || !closed_.ok(); });
  }

  void AwaitCommandFor(std::chrono::microseconds patience) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, patience, [&] { return !commands_.empty(); });
  }

  // Runs the commands so far. False if there will be no more.
  bool Deliver(Scheduler& scheduler) {
    std::unique_lock lock(mutex_);
    const std::vector<Command> commands = std::exchange(commands_, {});
    const bool open = closed_.ok();
    lock.unlock();
    for (const Command& command : commands) command(scheduler);
    return open;
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Command> commands_;
  absl::Status closed_;
};

}  // namespace

class Engine::Loop {
 public:
  Loop(Backend& backend, EngineOptions options, Sink sink)
      : capacity_(backend.capacity()),
        vocabulary_size_(backend.info().vocabulary_size),
        sink_(std::move(sink)),
        backend_(backend),
        scheduler_(capacity_, options.prefix_cache, options.paced_step_tokens),
        watchdog_(options.step_timeout,
                  std::bind_front(&Loop::ReportHang, this, options.step_timeout)),
        mask_pool_(options.mask_threads),
        image_pool_(options.image_threads),
        thread_(&Loop::Run, this) {}

  absl::Status Submit(TokenRequest request) {
    RETURN_IF_ERROR(CheckRequest(request, capacity_, vocabulary_size_));
    return inbox_.Post([request = std::move(request)](Scheduler& scheduler) mutable {
      scheduler.Add(std::move(request));
    });
  }

  // A closed inbox means that the request is about to end anyway.
  void Post(void (Scheduler::*method)(RequestId), RequestId id) {
    inbox_.Post([=](Scheduler& scheduler) { (scheduler.*method)(id); }).IgnoreError();
  }

  void AfterSteps(std::function<void()> done) {
    const auto attach = [this, done = std::move(done)](Scheduler&) {
      if (outstanding_.empty()) return done();
      outstanding_.back().afterwards.push_back(done);
    };
    inbox_.Post(attach).IgnoreError();
  }

  void Stop() {
    inbox_.Close(absl::UnavailableError("the server is shutting down"));
    std::call_once(joined_, [&] { thread_.join(); });
  }

 private:
  struct StartedStep {
    SteadyTime started_at;
    int tokens = 0;
    SteadyTime masks_due_at;  // Until then no mask is late.
    std::vector<std::function<void()>> afterwards;
  };

  void Run() {
    const absl::Status failure = Serve();
    if (!failure.ok()) {
      inbox_.Close(absl::UnavailableError(absl::StrCat("the device failed: ", failure.message())));
      inbox_.Deliver(scheduler_);
    }
    Report({.updates = scheduler_.AbortAll(),
            .failure = failure,
            .failed_requests = watchdog_.requests()});
  }

  // On the watchdog's thread.
  void ReportHang(std::chrono::milliseconds timeout) {
    const absl::Status failure = absl::DeadlineExceededError(
        absl::StrCat("a step has not ended in ", absl::FormatDuration(absl::FromChrono(timeout)),
                     " (--step-timeout-seconds)"));
    inbox_.Close(absl::UnavailableError(absl::StrCat("the device failed: ", failure.message())));
    sink_({.failure = failure, .failed_requests = watchdog_.requests()});
  }

  // Returns when the inbox is closed or the back end fails.
  absl::Status Serve() {
    while (inbox_.Deliver(scheduler_)) {
      if (scheduler_.owes_masks()) {
        ReportLoad();
        RETURN_IF_ERROR(PursueMasks());
        continue;
      }
      const bool has_room = outstanding_.size() < Backend::kMaxOutstanding;
      const StepPlan* plan = has_room ? scheduler_.Plan(Now()) : nullptr;
      StartPixelTasks();
      ReportLoad();  // Before the step, since on a CPU Forward may take seconds.

      if (plan) {
        RETURN_IF_ERROR(StartStep(*plan));
      } else if (!outstanding_.empty()) {
        RETURN_IF_ERROR(FinishStepWithin(kWaitSlice));
      } else {
        inbox_.AwaitCommandOrClose();
      }
    }
    if (scheduler_.owes_masks()) RETURN_IF_ERROR(backend_.Sample(scheduler_.TakeMasks()));
    while (!outstanding_.empty()) RETURN_IF_ERROR(FinishStepWithin(kWaitSlice));
    return absl::OkStatus();
  }

  absl::Status StartStep(const StepPlan& plan) {
    StartedStep step{.started_at = Now()};
    for (const StepRow& row : plan.rows) step.tokens += row.tokens.size() + row.drafts;
    outstanding_.push_back(step);
    watchdog_.StartStep(scheduler_.PlannedRequests());
    StartMaskTasks();
    RETURN_IF_ERROR(backend_.Forward(plan));
    return scheduler_.owes_masks() ? absl::OkStatus() : FinishStepIfDone();
  }

  // Makes one move towards sampling the newest step, whose layers run meanwhile. A mask counts as
  // late if waiting for it would leave the device idle.
  absl::Status PursueMasks() {
    if (!scheduler_.HasAllMasks()) {
      // Masks follow from the tokens of the step before.
      if (outstanding_.size() > 1) return FinishStepWithin(kWaitSlice);
      ASSIGN_OR_RETURN(const bool idle, backend_.IdleUntilSample());
      RETURN_IF_ERROR(StartDraftMaskTasks());
      if (!scheduler_.HasAllMasks() && (!idle || Now() < outstanding_.back().masks_due_at)) {
        inbox_.AwaitCommandFor(kMaskSlice);
        return absl::OkStatus();
      }
    }
    RETURN_IF_ERROR(backend_.Sample(scheduler_.TakeMasks()));
    return FinishStepIfDone();
  }

  void StartMaskTasks() {
    for (std::shared_ptr<MaskTask>& due : scheduler_.TakeMaskTasks()) {
      mask_pool_.Post([this, task = std::move(due)] {
        task->Run();
        const auto made = [this, id = task->id()](Scheduler& scheduler) {
          if (auto last = scheduler.MaskMade(id)) Report({.updates = {*std::move(last)}});
        };
        inbox_.Post(made).IgnoreError();
      });
    }
  }

  void StartPixelTasks() {
    for (std::weak_ptr<PixelTask>& due : scheduler_.TakePixelTasks()) {
      image_pool_.Post([this, wanted = std::move(due)] {
        const std::shared_ptr<PixelTask> task = wanted.lock();
        if (!task) return;
        task->Run();
        const auto made = [this, id = task->id()](Scheduler& scheduler) {
          if (auto last = scheduler.PixelsMade(id)) Report({.updates = {*std::move(last)}});
        };
        inbox_.Post(made).IgnoreError();
      });
    }
  }

  absl::Status StartDraftMaskTasks() {
    if (scheduler_.wants_drafts()) {
      ASSIGN_OR_RETURN(std::optional<MaskedDrafts> drafts, backend_.Drafts());
      if (!drafts) return absl::OkStatus();
      scheduler_.SetDrafts(*std::move(drafts));
      StartedStep& step = outstanding_.back();
      const SteadyTime now = Now();
      step.masks_due_at =
          now + std::max<SteadyTime::duration>(kDraftMaskGrace,
                                               (now - BeganAt(step)) / kDraftMaskGraceDivisor);
    }
    for (std::shared_ptr<DraftMaskTask>& due : scheduler_.TakeDraftMaskTasks()) {
      mask_pool_.Post([this, task = std::move(due)] {
        task->Run();
        inbox_.Post([](Scheduler&) {}).IgnoreError();  // This wakes the engine.
      });
    }
    return absl::OkStatus();
  }

  // When the device began the oldest outstanding step.
  SteadyTime BeganAt(const StartedStep& step) const {
    return std::max(step.started_at, last_step_ended_at_);
  }

  // A CPU's step is done as soon as it is started, and planning ahead of it would only waste rows.
  absl::Status FinishStepIfDone() { return FinishStepWithin(absl::ZeroDuration()); }

  // Commits and reports the oldest step, if it is done in time.
  absl::Status FinishStepWithin(absl::Duration patience) {
    ASSIGN_OR_RETURN(std::optional<StepResult> result, backend_.Wait(absl::Now() + patience));
    if (!result) return absl::OkStatus();
    const StartedStep step = std::move(outstanding_.front());
    outstanding_.pop_front();
    watchdog_.FinishStep();

    const SteadyTime began_at = BeganAt(step);
    last_step_ended_at_ = Now();
    const std::chrono::duration<double> time = last_step_ended_at_ - began_at;
    const StepStats stats{.seconds = time.count(), .tokens = step.tokens, .path = result->path};
    std::vector<RequestUpdate> updates = scheduler_.Commit(*std::move(result), stats.seconds);
    StartMaskTasks();
    Report({.updates = std::move(updates), .step = stats});
    for (const auto& done : step.afterwards) done();
    return absl::OkStatus();
  }

  void ReportLoad() {
    const SchedulerLoad load = scheduler_.load();
    if (load.running != reported_.running || load.waiting != reported_.waiting) Report({});
  }

  void Report(EngineReport report) {
    report.load = reported_ = scheduler_.load();
    report.counts = scheduler_.counts();
    sink_(std::move(report));
  }

  const Capacity capacity_;
  const int vocabulary_size_;
  Inbox inbox_;
  const Sink sink_;

  // Only the engine's thread uses these.
  Backend& backend_;
  Scheduler scheduler_;
  std::deque<StartedStep> outstanding_;
  SteadyTime last_step_ended_at_;
  SchedulerLoad reported_;

  Watchdog watchdog_;
  TaskPool mask_pool_, image_pool_;  // After the inbox, which their tasks use.
  std::once_flag joined_;
  std::thread thread_;  // Last, so that it starts when all else is ready.
};

Engine::Engine(Backend& backend, EngineOptions options, Sink sink)
    : loop_(std::make_unique<Loop>(backend, options, std::move(sink))) {}

Engine::~Engine() { Stop(); }

absl::Status Engine::Submit(TokenRequest request) { return loop_->Submit(std::move(request)); }
void Engine::Cancel(RequestId id) { loop_->Post(&Scheduler::Cancel, id); }
void Engine::Pause(RequestId id) { loop_->Post(&Scheduler::Pause, id); }
void Engine::Resume(RequestId id) { loop_->Post(&Scheduler::Resume, id); }
void Engine::AfterSteps(std::function<void()> done) { loop_->AfterSteps(std::move(done)); }
void Engine::Stop() { loop_->Stop(); }

}  // namespace nibble
