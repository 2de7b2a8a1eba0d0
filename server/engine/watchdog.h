#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <mutex>
#include <vector>

#include "base/periodic.h"
#include "server/scheduler/request.h"

namespace nibble {

// Knows the requests of the steps under way, and notices from a thread of its own when none of
// those ends in time. Thread-safe.
class Watchdog {
 public:
  // `on_hang` runs at most once.
  Watchdog(std::chrono::milliseconds timeout, std::function<void()> on_hang);

  void StartStep(std::vector<RequestId> requests);
  void FinishStep();
  // Sorted, and each once.
  std::vector<RequestId> requests() const;

 private:
  bool HasJustHung();

  mutable std::mutex mutex_;
  std::deque<std::vector<RequestId>> steps_;
  // The watchdog counts its own checks rather than elapsed time, so a suspended process does not
  // seem to hang.
  int looks_ = 0;
  bool hung_ = false;
  Periodic thread_;
};

}  // namespace nibble
