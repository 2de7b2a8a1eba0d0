#include "server/engine/watchdog.h"

#include <set>
#include <utility>

namespace nibble {
namespace {

constexpr int kLooksInTimeout = 10;

}  // namespace

Watchdog::Watchdog(std::chrono::milliseconds timeout, std::function<void()> on_hang)
    : thread_(timeout / kLooksInTimeout, [this, on_hang = std::move(on_hang)] {
        if (HasJustHung()) on_hang();
      }) {}

void Watchdog::StartStep(std::vector<RequestId> requests) {
  const std::lock_guard lock(mutex_);
  steps_.push_back(std::move(requests));
}

void Watchdog::FinishStep() {
  const std::lock_guard lock(mutex_);
  steps_.pop_front();
  looks_ = 0;
}

std::vector<RequestId> Watchdog::requests() const {
  const std::lock_guard lock(mutex_);
  std::set<RequestId> ids;
  for (const std::vector<RequestId>& step : steps_) ids.insert(step.begin(), step.end());
  return {ids.begin(), ids.end()};
}

bool Watchdog::HasJustHung() {
  const std::lock_guard lock(mutex_);
  return !steps_.empty() && ++looks_ > kLooksInTimeout && !std::exchange(hung_, true);
}

}  // namespace nibble
