#include "server/generation/admission.h"

namespace nibble {

absl::StatusOr<Admission::Ticket> Admission::Admit(int64_t bytes) {
  {
    const std::lock_guard lock(mutex_);
    if (requests_ >= max_requests_) {
      return absl::ResourceExhaustedError(
          absl::StrCat("the queue is full: ", max_requests_,
                       " requests are in flight; try again later, or raise --max-waiting"));
    }
    if (bytes_ + bytes > max_bytes_) {
      return absl::ResourceExhaustedError(
          absl::StrCat("the queue is full: it holds ", bytes_, " of at most ", max_bytes_,
                       " bytes, and this request has ", bytes, "; try again later"));
    }
    ++requests_;
    bytes_ += bytes;
  }
  return Ticket(this, [bytes](Admission* admission) {
    const std::lock_guard lock(admission->mutex_);
    --admission->requests_;
    admission->bytes_ -= bytes;
  });
}

}  // namespace nibble
