#include "server/http/call_runner.h"

#include <optional>
#include <utility>

namespace nibble {
namespace {

constexpr size_t kMaxShortBodyBytes = 256 << 10;

}  // namespace

void CallRunner::Start(const HttpPostHandler& handler, const Caller& caller,
                       std::shared_ptr<const std::string> body) {
  TaskPool& pool = body->size() <= kMaxShortBodyBytes ? workers_.calls : workers_.long_bodies;
  pool.Post([self = shared_from_this(), &handler, caller, body = std::move(body)]() mutable {
    if (const std::lock_guard lock(self->mutex_); self->closed_) return;
    self->call_ = handler(*body, caller, [weak = std::weak_ptr(self)] {
      if (const auto runner = weak.lock()) runner->Wake();
    });
    body.reset();
    self->Run();
  });
}

void CallRunner::OnWritten() {
  const std::lock_guard lock(mutex_);
  writing_ = false;
  ScheduleLocked();
}

void CallRunner::Close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  ScheduleLocked();
}

void CallRunner::Wake() {
  const std::lock_guard lock(mutex_);
  if (!closed_ && !writing_) ScheduleLocked();
}

void CallRunner::ScheduleLocked() {
  woken_ = true;
  if (std::exchange(scheduled_, true)) return;
  workers_.calls.Post([self = shared_from_this()] { self->Run(); });
}

void CallRunner::Run() {
  std::unique_lock lock(mutex_);
  std::optional<HttpResponse> part;
  if (!closed_) {
    woken_ = false;
    lock.unlock();
    part = call_->Next();
    lock.lock();
  }
  if (closed_) {
    lock.unlock();
    return call_.reset();
  }
  scheduled_ = false;
  writing_ = part.has_value();
  if (part) {
    lock.unlock();
    sink_(*std::move(part));
  } else if (woken_) {
    ScheduleLocked();  // Requeue instead of looping, so that no call keeps a worker to itself.
  }
}

}  // namespace nibble
