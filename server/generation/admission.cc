#include "server/generation/admission.h"

#include <algorithm>

namespace nibble {

absl::StatusOr<Admission::Ticket> Admission::Admit(int64_t bytes, int choices) {
  const int64_t most = std::min(max_requests_, max_bytes_ / std::max<int64_t>(bytes, 1));
  if (choices > 1 && choices > most) {
    return Invalid("n must be at most ", most,
                   " for this server and a request of this size, but is ", choices);
  }
  bytes *= choices;
  {
    const std::lock_guard lock(mutex_);
    if (requests_ + choices > max_requests_) {
      return absl::ResourceExhaustedError(
          absl::StrCat("the queue is full: ", requests_,
                       " requests are in flight; try again later, or raise --max-waiting"));
    }
    if (bytes_ + bytes > max_bytes_) {
      return absl::ResourceExhaustedError(
          absl::StrCat("the queue is full: it holds ", bytes_, " of at most ", max_bytes_,
                       " bytes, and this request has ", bytes, "; try again later"));
    }
    requests_ += choices;
    bytes_ += bytes;
  }
  return Ticket(this, [bytes, choices](Admission* admission) {
    const std::lock_guard lock(admission->mutex_);
    admission->requests_ -= choices;
    admission->bytes_ -= bytes;
  });
}

bool Admission::IsIdle() {
  const std::lock_guard lock(mutex_);
  return requests_ == 0;
}

}  // namespace nibble
