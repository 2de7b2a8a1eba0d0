#include "server/rpc/read_deadline.h"

#include <mutex>

namespace nibble {

struct ReadDeadline::Target {
  std::recursive_mutex mutex;  // It is recursive in case TryCancel runs OnDone on the same thread.
  grpc::CallbackServerContext* context = nullptr;  // Null once the call is done.
};

ReadDeadline::ReadDeadline(grpc::CallbackServerContext& context, std::chrono::milliseconds timeout)
    : target_(std::make_shared<Target>()) {
  target_->context = &context;
  alarm_.Set(std::chrono::system_clock::now() + timeout, [target = target_](bool expired) {
    const std::lock_guard lock(target->mutex);
    if (expired && target->context != nullptr) target->context->TryCancel();
  });
}

ReadDeadline::~ReadDeadline() {
  const std::lock_guard lock(target_->mutex);
  target_->context = nullptr;
}

}  // namespace nibble
