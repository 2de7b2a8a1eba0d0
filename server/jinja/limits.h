// What one template and one rendering may use.
#pragma once

#include <cstddef>
#include <cstdint>

#include "server/jinja/error.h"

namespace nibble::jinja {

inline constexpr size_t kMaxSourceBytes = 1 << 20;
inline constexpr int64_t kMaxSteps = 50'000'000;
inline constexpr size_t kBytesInStep = 32;
inline constexpr size_t kMaxStringBytes = 64 << 20;  // The output is one such string.
inline constexpr int64_t kMaxRangeItems = 100'000;   // As in Jinja's sandbox.
inline constexpr int kMaxValueDepth = 128;
inline constexpr int kMaxSyntaxDepth = 256;
inline constexpr int kMaxRunDepth = 1500;  // Statements and expressions, through macros.

// The steps that this thread may take while the object lives. Values charge for their own making,
// so that no operation can forget to: steps then bound memory as well as time.
class Budget {
 public:
  explicit Budget(int64_t steps) : steps_before_(steps_left_), limit_before_(limit_) {
    steps_left_ = limit_ = steps;
  }
  ~Budget() {
    steps_left_ = steps_before_;
    limit_ = limit_before_;
  }
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;

  static void Charge(size_t steps) {
    steps_left_ -= static_cast<int64_t>(steps);
    if (steps_left_ < 0) Throw(Error::kLimit, 0, "the work passes the limit of ", limit_, " steps");
  }
  // For bytes that are copied or searched in bulk, and for those that are decoded one by one.
  static void ChargeBulk(size_t bytes) { Charge(1 + bytes / kBytesInStep); }
  static void ChargeScan(size_t bytes) { Charge(1 + bytes / 2); }

 private:
  static constinit inline thread_local int64_t steps_left_ = INT64_MAX;
  static constinit inline thread_local int64_t limit_ = INT64_MAX;

  int64_t steps_before_;
  int64_t limit_before_;
};

}  // namespace nibble::jinja
