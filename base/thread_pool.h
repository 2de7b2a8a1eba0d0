#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/status.h"

namespace nibble {

// Runs short parallel loops, one at a time. Threads stay awake between loops that follow each
// other closely, and sleep otherwise. A loop never waits for a thread to wake up.
class ThreadPool {
 public:
  // `thread` is below threads(), and no two calls that overlap have the same one.
  using Task = absl::FunctionRef<void(int64_t index, int thread)>;

  // The caller of Run counts as one of the threads.
  static absl::StatusOr<std::unique_ptr<ThreadPool>> Create(int threads);
  ~ThreadPool();

  int threads() const { return threads_; }

  // Calls `task` once for each index below `count`, and returns when all are done. Allocates
  // nothing. One thread at a time may call it, and a task may not.
  void Run(int64_t count, Task task);

 private:
  // Lets threads wait for a condition on atomics: by spinning at first, then asleep.
  class Signal {
   public:
    void Await(absl::FunctionRef<bool()> condition);
    void Notify();

   private:
    std::mutex mutex_;
    std::condition_variable changed_;
    std::atomic<int> sleepers_ = 0;
  };

  explicit ThreadPool(int threads) : threads_(threads) {}
  void Serve(int thread);
  void RunClaims(int thread);

  const int threads_;
  std::vector<std::thread> workers_;
  Signal started_, finished_;
  std::atomic<bool> stopping_ = false;

  // Only a thread that holds a claim reads these two, and the loop cannot end while it does.
  const Task* task_ = nullptr;
  int64_t count_ = 0;
  std::atomic<int64_t> unclaimed_ = 0, unfinished_ = 0;
};

}  // namespace nibble
