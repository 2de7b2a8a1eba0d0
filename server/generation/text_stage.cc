#include "server/generation/text_stage.h"

#include <algorithm>
#include <map>
#include <string_view>
#include <utility>

#include "server/generation/answer.h"
#include "server/log/log.h"

namespace nibble {

namespace {

using Clock = std::chrono::steady_clock;

// Nothing wakes the stage when a reader catches up, so it polls while requests may be throttled.
constexpr std::chrono::milliseconds kThrottlePeriod(20);

}  // namespace

TextStage::TextStage(Metrics& metrics, const AnswerBudget& answer_budget,
                     std::chrono::milliseconds reader_check_period,
                     std::function<void(const absl::Status&)> on_failure)
    : metrics_(metrics),
      answer_budget_(answer_budget),
      reader_check_period_(reader_check_period),
      on_failure_(std::move(on_failure)),
      thread_([this](const std::stop_token& stop) { Run(stop); }) {}

void TextStage::Add(RequestId id, std::weak_ptr<Generation> generation) {
  const std::lock_guard lock(mutex_);
  if (generations_.empty()) changed_.notify_one();
  generations_.emplace(id, std::move(generation));
}

void TextStage::Post(EngineReport report) {
  int64_t bytes = 0;
  for (const RequestUpdate& update : report.updates) {
    bytes += BytesInMemory(update.prompt_scores) + BytesInMemory(update.tokens);
  }
  {
    std::unique_lock lock(mutex_);
    taken_.wait(lock, [&] { return bytes == 0 || queued_bytes_ <= answer_budget_.unseen_bytes(); });
    queued_bytes_ += bytes;
    reports_.push_back(std::move(report));
  }
  changed_.notify_one();
}

void TextStage::EndAll(const absl::Status& status) {
  for (const auto& generation : Sweep()) generation->End(status).IgnoreError();
}

void TextStage::Stop() {
  thread_.request_stop();
  if (thread_.joinable()) thread_.join();
}

void TextStage::Run(const std::stop_token& stop) {
  SteadyTime next_check = Clock::now();
  std::vector<EngineReport> reports;
  bool under_pressure = false;
  while (true) {
    {
      std::unique_lock lock(mutex_);
      // An idle server has no readers to check, and sleeps without a timer.
      changed_.wait(lock, stop, [this] { return !reports_.empty() || !generations_.empty(); });
      const SteadyTime deadline =
          under_pressure ? std::min(next_check, Clock::now() + kThrottlePeriod) : next_check;
      changed_.wait_until(lock, stop, deadline, [this] { return !reports_.empty(); });
      if (reports_.empty() && stop.stop_requested()) return;
      reports.swap(reports_);
      queued_bytes_ = 0;
    }
    taken_.notify_one();
    Deliver(reports);
    reports.clear();
    const SteadyTime now = Clock::now();
    const AnswerBudget::Pressure pressure = answer_budget_.pressure();
    const bool was_under_pressure =
        std::exchange(under_pressure, pressure != AnswerBudget::Pressure::kNone);
    // The periodic pass frees a request that arrived during pressure which this thread never saw.
    if (under_pressure || was_under_pressure || now >= next_check) Throttle(pressure);
    if (now >= next_check) {
      for (const auto& generation : Sweep()) {
        generation->CheckReader(now);
        generation->WakeTransport();
      }
      next_check = now + reader_check_period_;
    }
  }
}

void TextStage::Deliver(std::vector<EngineReport>& reports) {
  const SteadyTime now = Clock::now();
  std::vector<std::shared_ptr<Generation>> updated;
  for (EngineReport& report : reports) {
    // Record the step before delivering it, so that a caller who has an answer finds it in the
    // metrics.
    metrics_.Record(report);
    if (!report.failure.ok() && !std::exchange(has_failed_, true)) {
      LogFailure(report);
      on_failure_(report.failure);
    }
    for (RequestUpdate& update : report.updates) {
      std::shared_ptr<Generation> generation = Find(update.id);
      if (generation && generation->Update(std::move(update), now)) {
        updated.push_back(std::move(generation));
      }
    }
  }
  for (const auto& generation : updated) generation->WakeTransport();
}

void TextStage::Throttle(AnswerBudget::Pressure pressure) {
  using Pressure = AnswerBudget::Pressure;
  const std::vector<std::shared_ptr<Generation>> generations = Sweep();
  std::map<std::string_view, int64_t> unread_bytes;  // By connection.
  if (pressure == Pressure::kLaggingConnections) {
    for (const auto& generation : generations) {
      unread_bytes[generation->caller().address] += generation->unread_bytes();
    }
  }
  for (const auto& generation : generations) {
    const bool lags = unread_bytes[generation->caller().address] > AnswerBudget::kSmallAnswerBytes;
    generation->SetThrottled(pressure == Pressure::kEveryone || lags);
  }
}

void TextStage::LogFailure(const EngineReport& report) {
  std::vector<std::string> ids;
  for (const RequestId id : report.failed_requests) {
    if (const auto generation = Find(id)) ids.push_back(generation->request_id());
  }
  LogEvent("device fault")
      .Quote("error", std::string(report.failure.message()))
      .QuoteEach("requests", ids)
      .Write(LogEvent::kError);
}

std::shared_ptr<Generation> TextStage::Find(RequestId id) {
  const std::lock_guard lock(mutex_);
  const auto found = generations_.find(id);
  return found == generations_.end() ? nullptr : found->second.lock();
}

std::vector<std::shared_ptr<Generation>> TextStage::Sweep() {
  std::vector<std::shared_ptr<Generation>> alive;
  const std::lock_guard lock(mutex_);
  std::erase_if(generations_, [](const auto& entry) { return entry.second.expired(); });
  for (const auto& [id, weak] : generations_) {
    if (auto generation = weak.lock()) alive.push_back(std::move(generation));
  }
  // A generation's choices have consecutive ids.
  alive.erase(std::unique(alive.begin(), alive.end()), alive.end());
  return alive;
}

}  // namespace nibble
