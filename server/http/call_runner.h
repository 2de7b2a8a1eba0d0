#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>

#include "base/task_pool.h"
#include "server/http/site.h"

namespace nibble {

struct HttpWorkers {
  TaskPool calls{2};
  TaskPool long_bodies{1};  // Starts their calls, so that parsing megabytes delays no stream.
};

// Runs one HttpCall on the workers for its connection. Thread-safe.
class CallRunner : public std::enable_shared_from_this<CallRunner> {
 public:
  // Gets each part of the response, on a worker.
  using Sink = std::function<void(HttpResponse)>;

  // `workers` must last until Close.
  CallRunner(HttpWorkers& workers, Sink sink) : workers_(workers), sink_(std::move(sink)) {}

  // `body` is let go as soon as `handler` has seen it.
  void Start(const HttpPostHandler& handler, const Caller& caller,
             std::shared_ptr<const std::string> body);
  void OnWritten();
  // Has the call destroyed. The connection must do this once, whether or not the call finished.
  void Close();

 private:
  void Wake();
  void Run();
  void ScheduleLocked();

  HttpWorkers& workers_;
  const Sink sink_;
  std::unique_ptr<HttpCall> call_;  // Only the task that `scheduled_` stands for touches it.

  std::mutex mutex_;
  bool scheduled_ = true;  // A task is queued or running. The first is Start's.
  bool woken_ = false;     // Since that task last looked.
  bool writing_ = false;
  bool closed_ = false;
};

}  // namespace nibble
