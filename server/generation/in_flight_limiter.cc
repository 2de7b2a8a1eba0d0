#include "server/generation/in_flight_limiter.h"

#include <algorithm>

#include "server/log/log.h"

namespace nibble {
namespace {

absl::Status QueueIsFull(const std::string& detail) {
  return LoggableError(absl::StatusCode::kResourceExhausted, "the queue is full", detail);
}

}  // namespace

absl::StatusOr<InFlightLimiter::Permit> InFlightLimiter::TryAcquire(int64_t bytes, int choices) {
  if (bytes > max_bytes_) {
    return Invalid("a request may take at most ", max_bytes_,
                   " bytes of memory, but this one would take ", bytes);
  }
  const int64_t most = std::min(max_requests_, max_bytes_ / std::max<int64_t>(bytes, 1));
  if (choices > 1 && choices > most) {
    return Invalid("n must be at most ", most,
                   " for this server and a request of this size, but is ", choices);
  }
  bytes *= choices;
  {
    const std::lock_guard lock(mutex_);
    if (requests_ + choices > max_requests_) {
      return QueueIsFull(absl::StrCat(
          ": ", requests_, " requests are in flight; try again later, or raise --max-waiting"));
    }
    if (bytes_ + bytes > max_bytes_) {
      return QueueIsFull(absl::StrCat(": it holds ", bytes_, " of at most ", max_bytes_,
                                      " bytes, and this request has ", bytes, "; try again later"));
    }
    requests_ += choices;
    bytes_ += bytes;
  }
  return Permit(this, [bytes, choices](InFlightLimiter* limiter) {
    const std::lock_guard lock(limiter->mutex_);
    limiter->requests_ -= choices;
    limiter->bytes_ -= bytes;
  });
}

absl::Status InFlightLimiter::CheckListFits(int64_t prompts, int64_t bytes, int choices) const {
  if (prompts * choices > max_requests_) {
    return Invalid("prompt may have at most ", max_requests_ / choices, " prompts when n is ",
                   choices, ", but has ", prompts, ", since this server's queue holds ",
                   max_requests_, " choices; send them in parts, or raise --max-waiting");
  }
  if (bytes * choices > max_bytes_) {
    return Invalid("prompt may take at most ", max_bytes_, " bytes of memory, but its ", prompts,
                   " prompts would take ", bytes * choices,
                   ", with a copy of the other fields for each choice; send them in parts");
  }
  return absl::OkStatus();
}

bool InFlightLimiter::IsIdle() {
  const std::lock_guard lock(mutex_);
  return requests_ == 0;
}

}  // namespace nibble
