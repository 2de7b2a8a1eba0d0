// Attention among an image's patches on the CPU. A task takes some queries of one head, and runs an
// online softmax over blocks of keys, each of which it converts to fp32 once for all of them.
#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "base/math.h"
#include "kernels/cpu/kernels.h"

namespace nibble::cpu {
namespace {

constexpr int kTaskQueries = 32 * kTileTokens;

class PatchTask {
 public:
  // `width` is head_dim in whole panels.
  static size_t Floats(int width) {
    return size_t{2} * kKeyBlock * width + kTaskQueries * (size_t{2} * width + kKeyBlock);
  }

  PatchTask(const Simd& simd, const PatchAttentionParams& params,
            const PatchAttentionBuffers& buffers, int width, float* memory)
      : simd_(simd), p_(params), b_(buffers), width_(width) {
    const auto take = [&memory](size_t rows, size_t stride) {
      return Strided<float>{std::exchange(memory, memory + rows * stride), stride};
    };
    keys_ = take(width, kKeyBlock);
    values_ = take(kKeyBlock, width);
    queries_ = take(kTaskQueries, width);
    scores_ = take(kTaskQueries, kKeyBlock);
    sums_ = take(kTaskQueries, width);
  }

  void Run(int head, int64_t first_query, int queries) {
    const auto offset = [&](int query) {
      return ((first_query + query) * p_.query_heads + head) * p_.head_dim;
    };
    for (int query = 0; query < queries; ++query) {
      simd_.bf16.widen(&b_.q[offset(query)], 1, p_.head_dim, {queries_.row(query), 0}, nullptr);
      states_[query] = {-INFINITY, 0};
    }
    std::fill_n(sums_.data, queries * width_, 0.0f);
    for (int first = 0; first < p_.keys; first += kKeyBlock) {
      const int keys = std::min(kKeyBlock, p_.keys - first);
      WidenBlock(head / (p_.query_heads / p_.kv_heads), first, keys);
      AttendBlock(queries, keys);
    }
    for (int query = 0; query < queries; ++query) {
      Scale(query, 1 / states_[query].sum);
      simd_.narrow(sums_.row(query), p_.head_dim, &b_.y[offset(query)]);
    }
  }

 private:
  void WidenBlock(int kv_head, int64_t first, int keys) const {
    for (int key = 0; key < keys; ++key) {
      const int64_t offset = ((first + key) * p_.kv_heads + kv_head) * p_.head_dim;
      for (int i = 0; i < p_.head_dim; ++i) keys_.row(i)[key] = ToFloat(b_.k[offset + i]);
      simd_.bf16.widen(&b_.v[offset], 1, p_.head_dim, {values_.row(key), 0}, nullptr);
    }
  }

  void AttendBlock(int queries, int keys) {
    for (int key = 0; key < keys; key += simd_.panel_rows) {
      simd_.multiply({queries_.data, queries_.stride}, queries, {keys_.data + key, kKeyBlock},
                     p_.head_dim, {scores_.data + key, kKeyBlock}, /*accumulate=*/false);
    }
    for (int query = 0; query < queries; ++query) {
      const float shrink =
          simd_.softmax_block(scores_.row(query), 0, keys, p_.scale, states_[query]);
      if (shrink != 1) Scale(query, shrink);
    }
    for (int first = 0; first < width_; first += simd_.panel_rows) {
      simd_.multiply({scores_.data, kKeyBlock}, queries, {values_.data + first, values_.stride},
                     keys, {sums_.data + first, sums_.stride}, /*accumulate=*/true);
    }
  }

  void Scale(int query, float factor) const {
    for (float& sum : std::span(sums_.row(query), p_.head_dim)) sum *= factor;
  }

  const Simd& simd_;
  const PatchAttentionParams& p_;
  const PatchAttentionBuffers& b_;
  const int width_;
  Strided<float> keys_, values_;            // [head_dim][kKeyBlock] and [kKeyBlock][width]
  Strided<float> queries_, scores_, sums_;  // Each has a row for each query.
  std::array<SoftmaxState, kTaskQueries> states_;
};

}  // namespace

template <>
void Run(Context& context, const PatchAttentionParams& p, const PatchAttentionBuffers& b) {
  const int width = RoundUp(p.head_dim, context.simd.panel_rows);
  const int64_t tasks_of_head = CeilDiv(p.queries, kTaskQueries);
  context.ReserveOwn<float>(PatchTask::Floats(width));
  context.pool->Run(tasks_of_head * p.query_heads, [&](int64_t task, int thread) {
    const int64_t first = task % tasks_of_head * kTaskQueries;
    PatchTask(context.simd, p, b, width, context.own[thread].Get<float>(PatchTask::Floats(width)))
        .Run(static_cast<int>(task / tasks_of_head), first,
             static_cast<int>(std::min<int64_t>(kTaskQueries, p.queries - first)));
  });
}

}  // namespace nibble::cpu
