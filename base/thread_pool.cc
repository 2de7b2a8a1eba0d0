#include "base/thread_pool.h"

#include <chrono>
#include <system_error>

#include "base/math.h"
#include "base/setting_limits.h"

namespace nibble {
namespace {

// Longer than the gaps between the loops of one model step, which are too short to sleep in.
constexpr std::chrono::microseconds kSpin{100};

}  // namespace

void ThreadPool::Signal::Await(absl::FunctionRef<bool()> condition) {
  const auto end = std::chrono::steady_clock::now() + kSpin;
  do {
    if (condition()) return;
  } while (std::chrono::steady_clock::now() < end);
  std::unique_lock lock(mutex_);
  ++sleepers_;
  changed_.wait(lock, condition);
  --sleepers_;
}

void ThreadPool::Signal::Notify() {
  if (sleepers_ == 0) return;
  const std::lock_guard lock(mutex_);
  changed_.notify_all();
}

absl::StatusOr<std::unique_ptr<ThreadPool>> ThreadPool::Create(int threads) {
  if (threads < 1 || threads > kMaxThreads) {
    return Invalid("--threads must be from 1 to ", kMaxThreads, ", but is ", threads);
  }
  std::unique_ptr<ThreadPool> pool(new ThreadPool(threads));
  try {
    for (int thread = 1; thread < threads; ++thread) {
      pool->workers_.emplace_back(&ThreadPool::Serve, pool.get(), thread);
    }
  } catch (const std::system_error& error) {
    return absl::ResourceExhaustedError(
        absl::StrCat("cannot start ", threads, " threads (", error.what(), "); lower --threads"));
  }
  return pool;
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  started_.Notify();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::Run(int64_t count, Task task) {
  if (count <= 1 || threads_ == 1) {
    for (int64_t index = 0; index < count; ++index) task(index, 0);
    return;
  }
  task_ = &task;
  count_ = count;
  unfinished_ = count;
  unclaimed_ = count;
  started_.Notify();
  RunClaims(0);
  finished_.Await([this] { return unfinished_ == 0; });
}

void ThreadPool::Serve(int thread) {
  while (!stopping_) {
    started_.Await([this] { return unclaimed_ > 0 || stopping_; });
    RunClaims(thread);
  }
}

void ThreadPool::RunClaims(int thread) {
  for (int64_t left = unclaimed_; left > 0; left = unclaimed_) {
    // Long runs at first keep memory access sequential; short ones at the end even out the finish.
    const auto claim = CeilDiv<int64_t>(left, 2 * threads_);
    if (!unclaimed_.compare_exchange_weak(left, left - claim)) continue;
    const Task task = *task_;
    const int64_t first = count_ - left;
    for (int64_t index = first; index < first + claim; ++index) task(index, thread);
    if ((unfinished_ -= claim) == 0) finished_.Notify();
  }
}

}  // namespace nibble
