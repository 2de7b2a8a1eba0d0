#pragma once

#include <atomic>
#include <cstdint>

#include "base/status.h"

namespace nibble {

// Bounds the memory of the answers that transports hold: those that are being assembled to be sent
// whole, and those that wait for their reader. Thread-safe.
//
// An answer that would grow past the budget is refused, and none that is complete is dropped. The
// last eighth is kept for small answers, so that large unread ones cannot stop ordinary calls.
class AnswerBudget {
 public:
  static constexpr int64_t kSmallAnswerBytes = 64 << 10;

  // One answer's part of the budget, which its destructor gives back. Not thread-safe.
  class Charge {
   public:
    explicit Charge(AnswerBudget& budget) : budget_(budget) {}
    ~Charge() { Set(0); }
    Charge(const Charge&) = delete;
    Charge& operator=(const Charge&) = delete;

    // Returns RESOURCE_EXHAUSTED, and changes nothing, if the budget has no room for the growth.
    absl::Status TrySet(int64_t bytes);
    // Sets the size of an answer that can no longer be refused.
    void Set(int64_t bytes);

   private:
    AnswerBudget& budget_;
    int64_t bytes_ = 0;
  };

  explicit AnswerBudget(int64_t max_bytes) : max_bytes_(max_bytes) {}

 private:
  const int64_t max_bytes_;
  std::atomic<int64_t> used_bytes_ = 0;
};

// Whether TrySet made `status`. Unlike an answer that is too large in itself, such a request may
// succeed when it is sent again.
bool IsAnswerBudgetFull(const absl::Status& status);

}  // namespace nibble
