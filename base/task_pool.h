#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <stop_token>
#include <thread>
#include <vector>

namespace nibble {

// Runs independent tasks on a fixed number of threads, oldest first. Idle threads sleep. The
// destructor runs what is still queued.
class TaskPool {
 public:
  explicit TaskPool(int threads);

  // Thread-safe. The caller bounds the queue.
  void Post(std::function<void()> task);

 private:
  void Work(const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any posted_;
  std::deque<std::function<void()>> tasks_;
  std::vector<std::jthread> threads_;
};

}  // namespace nibble
