#pragma once

#include <grpcpp/alarm.h>
#include <grpcpp/server_context.h>

#include <chrono>
#include <memory>

namespace nibble {

// Cancels a unary call whose caller does not read the answer in time, so that the answer's memory
// is given back. Create it before the reactor's Finish, and destroy it in its OnDone.
class ReadDeadline {
 public:
  ReadDeadline(grpc::CallbackServerContext& context, std::chrono::milliseconds timeout);
  ~ReadDeadline();

 private:
  struct Target;

  std::shared_ptr<Target> target_;  // Shared with the alarm's callback, which may run later.
  grpc::Alarm alarm_;
};

}  // namespace nibble
