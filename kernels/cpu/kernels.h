// The CPU forms of the kernels. Each is done when it returns.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/thread_pool.h"
#include "kernels/cpu/memory.h"
#include "kernels/cpu/simd.h"
#include "kernels/spec/device.h"

namespace nibble::cpu {

inline constexpr int kPageTokens = 16;

// What the kernels of one device share.
struct Context {
  const Simd& simd;
  std::unique_ptr<ThreadPool> pool;
  Scratch shared, tasks;     // Sized before a parallel loop.
  std::vector<Scratch> own;  // One for each thread.

  // Gives each thread's scratch room for `count` values, whichever threads the next loop will use.
  template <class T>
  void ReserveOwn(size_t count) {
    for (Scratch& scratch : own) scratch.Get<T>(count);
  }

  // ThreadPool::Run, unless the loop touches too few elements to repay the hand-over.
  void ForEach(int64_t count, int64_t elements_each, ThreadPool::Task task) {
    if (count * elements_each >= 32768) return pool->Run(count, task);
    for (int64_t index = 0; index < count; ++index) task(index, 0);
  }
};

void Run(Context& context, const ConvertParams& params, const ConvertBuffers& buffers);
void Run(Context& context, const RmsNormParams& params, const RmsNormBuffers& buffers);
void Run(Context& context, const GatedActivationParams& params,
         const GatedActivationBuffers& buffers);
void Run(Context& context, const AddParams& params, const AddBuffers& buffers);
void Run(Context& context, const GatherParams& params, const GatherBuffers& buffers);
void Run(Context& context, const RopeParams& params, const RopeBuffers& buffers);
void Run(Context& context, const LinearPlan& plan, const LinearBuffers& buffers);
void Run(Context& context, const EmbeddingParams& params, const EmbeddingBuffers& buffers);
void Run(Context& context, const LowRankParams& params, const LowRankBuffers& buffers);
void Run(Context& context, const TakeRowsParams& params, const TakeRowsBuffers& buffers);
void Run(Context& context, const CacheAppendParams& params, const CacheAppendBuffers& buffers);
void Run(Context& context, const AttentionParams& params, const AttentionBuffers& buffers);
void Run(Context& context, const SigmoidGateParams& params, const SigmoidGateBuffers& buffers);
void Run(Context& context, const RecurrenceParams& params, const RecurrenceBuffers& buffers);
void Run(Context& context, const SampleParams& params, const SampleBuffers& buffers);
void Run(Context& context, const ScoreParams& params, const ScoreBuffers& buffers);
void Run(Context& context, const SoftCapParams& params, const SoftCapBuffers& buffers);
void Run(Context& context, const RouterParams& params, const RouterBuffers& buffers);
void Run(Context& context, const RoutePatternParams& params, const RoutePatternBuffers& buffers);
void Run(Context& context, const ExpertSortParams& params, const ExpertSortBuffers& buffers);
void Run(Context& context, const SelectedGateUpParams& params,
         const SelectedGateUpBuffers& buffers);
void Run(Context& context, const SelectedReduceParams& params,
         const SelectedReduceBuffers& buffers);
void Run(Context& context, const GroupedLinearParams& params, const GroupedLinearBuffers& buffers);
void Run(Context& context, const ExpertCombineParams& params, const ExpertCombineBuffers& buffers);

}  // namespace nibble::cpu
