#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>

#include "base/task_pool.h"
#include "server/http/service.h"

namespace nibble {

struct HttpWorkers {
  TaskPool calls{2};
  TaskPool long_bodies{1};  // Parses large bodies, so that they delay no stream.
};

// Runs one HttpCall on the workers for its connection. Thread-safe.
class CallRunner : public std::enable_shared_from_this<CallRunner> {
 public:
  // Receives each part of the response, on a worker's thread.
  using Sink = std::function<void(HttpResponse)>;

  // `workers` must last until Close.
  CallRunner(HttpWorkers& workers, Sink sink) : workers_(workers), sink_(std::move(sink)) {}

  // Releases `body` as soon as `handler` has returned.
  void Start(const HttpPostHandler& handler, const Caller& caller,
             std::shared_ptr<const std::string> body);
  void OnWritten();
  // Destroys the call on a worker. The connection must call this once, whether or not the call
  // finished.
  void Close();

 private:
  void Wake();
  void Run();
  void ScheduleLocked();

  HttpWorkers& workers_;
  const Sink sink_;
  std::unique_ptr<HttpCall> call_;  // Only the one scheduled task touches it.

  std::mutex mutex_;
  bool scheduled_ = true;  // Whether a task is queued or running. Start posts the first.
  bool woken_ = false;     // Whether a wake has come since that task last called Next.
  bool writing_ = false;
  bool closed_ = false;
};

}  // namespace nibble
