// The CPU forms of the kernels. Each is done when it returns.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/math.h"
#include "base/thread_pool.h"
#include "kernels/cpu/memory.h"
#include "kernels/cpu/open.h"
#include "kernels/cpu/simd.h"
#include "kernels/spec/device.h"

namespace nibble::cpu {

// What the kernels of one device share.
struct Context {
  const Simd& simd;
  std::unique_ptr<ThreadPool> pool;
  Scratch shared, tasks;     // A kernel sizes these before its parallel loop.
  std::vector<Scratch> own;  // One for each thread.

  // Gives each thread's scratch room for `count` values, whichever threads the next loop will use.
  template <class T>
  void ReserveOwn(size_t count) {
    for (Scratch& scratch : own) scratch.Get<T>(count);
  }

  // Runs a loop on the pool, or on this thread if it is too small to repay waking the others.
  void ForEach(int64_t count, int64_t elements_each, ThreadPool::Task task) {
    if (count * elements_each >= 32768) return pool->Run(count, task);
    for (int64_t index = 0; index < count; ++index) task(index, 0);
  }

  // Calls work(first, count) for runs of up to kRunElements that cover a flat array.
  static constexpr int64_t kRunElements = 4096;
  void ForEachRun(int64_t elements, absl::FunctionRef<void(int64_t, int)> work) {
    ForEach(CeilDiv(elements, kRunElements), kRunElements, [&](int64_t run, int) {
      const int64_t first = run * kRunElements;
      work(first, static_cast<int>(std::min(kRunElements, elements - first)));
    });
  }
};

// Each kernel of AnyOperation specializes this in its family's source file. One that does not fails
// to link.
template <class Params>
void Run(Context& context, const Params& params, const typename Params::Buffers& buffers);

}  // namespace nibble::cpu
