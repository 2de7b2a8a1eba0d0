#pragma once

#include <atomic>
#include <cstdint>

#include "base/status.h"

namespace nibble {

// Bounds the memory of answers: those that are being assembled to be sent whole, and those that
// wait for their reader. Thread-safe.
//
// A whole answer that would grow past the budget is refused, and none that is complete is dropped.
// The last eighth is kept for small answers, so that large unread ones cannot stop ordinary calls.
//
// A stream is never refused, since its reader may only be slow. Streams have a share of half the
// budget, beyond which the text stage throttles their requests. What they hold beyond that share
// takes no room from whole answers.
class AnswerBudget {
 public:
  static constexpr int64_t kSmallAnswerBytes = 64 << 10;

  // One whole answer's part of the budget, which its destructor gives back. Not thread-safe.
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

  // The same for output that waits in a backlog, or is being written to a stream.
  class StreamCharge {
   public:
    explicit StreamCharge(AnswerBudget& budget) : budget_(budget) {}
    ~StreamCharge() { Set(0); }
    StreamCharge(const StreamCharge&) = delete;
    StreamCharge& operator=(const StreamCharge&) = delete;

    void Set(int64_t bytes);

   private:
    AnswerBudget& budget_;
    int64_t bytes_ = 0;
  };

  // Whose requests are throttled, by how much all streams hold.
  enum class Pressure {
    kNone,
    kLaggingConnections,  // Streams hold more than their share.
    kEveryone,            // Streams hold more than three quarters of the budget.
  };

  explicit AnswerBudget(int64_t max_bytes) : max_bytes_(max_bytes) {}

  Pressure pressure() const;
  // How much output may wait for the text stage. It is small beside the quarter between the two
  // pressures, so that lagging connections are throttled before everyone has to be.
  int64_t unseen_bytes() const { return max_bytes_ / 64; }

 private:
  const int64_t max_bytes_;
  std::atomic<int64_t> whole_bytes_ = 0;
  std::atomic<int64_t> stream_bytes_ = 0;
};

// Whether TrySet made `status`. Unlike an answer that is too large in itself, such a request may
// succeed when it is sent again.
bool IsAnswerBudgetFull(const absl::Status& status);

}  // namespace nibble
