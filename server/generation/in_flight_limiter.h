#pragma once

#include <cstdint>
#include <memory>
#include <mutex>

#include "base/status.h"

namespace nibble {

// Sheds load by bounding the number and the memory of the requests in flight. The docs call this
// bound "the queue". It comes before tokenizing, and so long before the scheduler admits a request
// to a batch. Thread-safe.
class InFlightLimiter {
 public:
  // A request's share of the limits, which is given back when the last copy is destroyed or reset.
  // It must not outlive the InFlightLimiter.
  using Permit = std::shared_ptr<void>;

  InFlightLimiter(int64_t max_requests, int64_t max_bytes)
      : max_requests_(max_requests), max_bytes_(max_bytes) {}

  // Returns RESOURCE_EXHAUSTED if there is no room now, and INVALID_ARGUMENT if there would be none
  // even on an idle server. It never waits. A request of several choices counts as that many.
  absl::StatusOr<Permit> TryAcquire(int64_t bytes, int choices = 1);

  // Returns INVALID_ARGUMENT if a list of prompts, of `bytes` together and with `choices` for each,
  // would not fit even on an idle server.
  absl::Status CheckListFits(int64_t prompts, int64_t bytes, int choices) const;

  bool IsIdle();

 private:
  const int64_t max_requests_;
  const int64_t max_bytes_;
  std::mutex mutex_;
  int64_t requests_ = 0;
  int64_t bytes_ = 0;
};

}  // namespace nibble
