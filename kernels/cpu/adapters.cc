#include <algorithm>

#include "base/math.h"
#include "kernels/cpu/kernels.h"

namespace nibble::cpu {
namespace {

constexpr int kTaskRows = 256;

// Calls task(factors, group, index) for `count` indices of each group that has factors.
template <class Task>
void ForEachGroup(Context& context, const LowRankBuffers& buffers, int count, int64_t elements_each,
                  const Task& task) {
  context.ForEach(std::ssize(buffers.groups) * count, elements_each, [&](int64_t item, int) {
    const AdapterGroup& group = buffers.groups[item / count];
    if (group.adapter == kNoAdapter || buffers.factors[group.adapter].rank == 0) return;
    task(buffers.factors[group.adapter], std::span(group.tokens, group.count), item % count);
  });
}

}  // namespace

template <>
void Run(Context& context, const LowRankParams& params, const LowRankBuffers& buffers) {
  using Tokens = std::span<const int32_t>;
  constexpr int kTaskRanks = 4;
  const Simd& simd = context.simd;
  const int64_t columns = params.columns, rows = params.rows, pitch = params.max_rank;
  ForEachGroup(context, buffers, params.max_rank / kTaskRanks, kTaskRanks * columns,
               [&](const LowRank& factors, Tokens tokens, int64_t index) {
                 const int64_t first = index * kTaskRanks;
                 if (first >= factors.rank) return;
                 for (const int32_t token : tokens) {
                   simd.dots(&buffers.x[token * columns], factors.a + first * columns, kTaskRanks,
                             params.columns, &buffers.workspace[token * pitch + first]);
                 }
               });
  ForEachGroup(context, buffers, CeilDiv(params.rows, kTaskRows), kTaskRows * pitch,
               [&](const LowRank& factors, Tokens tokens, int64_t index) {
                 const int64_t first = index * kTaskRows;
                 const int count = std::min<int64_t>(kTaskRows, rows - first);
                 for (const int32_t token : tokens) {
                   Bf16 shrunk[kMaxRank];
                   float sums[kTaskRows];
                   simd.narrow(&buffers.workspace[token * pitch], factors.rank, shrunk);
                   simd.dots(shrunk, factors.b + first * factors.rank, count, factors.rank, sums);
                   Bf16* y = &buffers.y[token * rows + first];
                   for (int row = 0; row < count; ++row)
                     sums[row] = ToFloat(y[row]) + factors.scale * sums[row];
                   simd.narrow(sums, count, y);
                 }
               });
}

template <>
void Run(Context& context, const TakeRowsParams& params, const TakeRowsBuffers& buffers) {
  const size_t bytes = size_t{2} * params.units;
  context.ForEach(params.rows, params.units, [&](int64_t row, int) {
    if (buffers.adapters[params.has_sources ? buffers.sources[row] : row] != params.adapter) return;
    std::copy_n(&buffers.x[row * bytes], bytes, &buffers.y[row * bytes]);
  });
}

}  // namespace nibble::cpu
