#pragma once

#include <cstdint>
#include <functional>
#include <utility>

#include "base/status.h"

namespace nibble::grammar {

// Bounds the work of one compilation, and notices its cancellation. A step stands for about 25 ns
// or 8 bytes. Steps are counted in place of time so that a format is refused on every machine or on
// none.
//
// A function that takes a budget returns early, with a meaningless result, once Spend has failed.
// Whoever made the budget must therefore check it before using any result.
class Budget {
 public:
  explicit Budget(int64_t steps, std::function<bool()> cancelled = {})
      : left_(steps), next_check_(steps), cancelled_(std::move(cancelled)) {}

  // Returns whether the work may go on.
  bool Spend(int64_t steps) {
    left_ -= steps;
    if (left_ < next_check_ && ok()) Check();
    return ok();
  }

  // Asks at once, where Spend asks only now and then.
  bool IsCancelled() {
    if (ok()) Check();
    return absl::IsCancelled(status_);
  }

  bool ok() const { return status_.ok(); }
  // RESOURCE_EXHAUSTED or CANCELLED, once Spend has failed.
  const absl::Status& status() const { return status_; }

 private:
  static constexpr int64_t kStepsPerCheck = 20'000;

  void Check() {
    next_check_ = left_ > kStepsPerCheck ? left_ - kStepsPerCheck : 0;
    if (cancelled_ && cancelled_()) {
      status_ = absl::CancelledError("the request has ended");
    } else if (left_ < 0) {
      status_ = absl::ResourceExhaustedError("needs more work to compile than the limit allows");
    }
  }

  int64_t left_;
  int64_t next_check_;
  std::function<bool()> cancelled_;
  absl::Status status_;
};

}  // namespace nibble::grammar
