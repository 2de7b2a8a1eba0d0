#include "kernels/reference/attention.h"

#include "kernels/spec/small_floats.h"

namespace nibble::reference {
namespace {

// One query over `count` keys and values that lie `stride` apart.
void Attend(std::span<const Bf16> query, const Bf16* keys, const Bf16* values, size_t stride,
            size_t count, double scale, double value_scale, double sink, Values& y) {
  std::vector<double> scores(count);
  double score_error = 0;
  for (size_t key = 0; key < count; ++key) {
    Sum dot;
    for (size_t i = 0; i < query.size(); ++i) {
      dot.Add(double{ToFloat(query[i])} * ToFloat(keys[key * stride + i]), 0);
    }
    const Expected total = dot.Total(query.size());
    scores[key] = scale * total.value;
    score_error = std::max(score_error, scale * total.tolerance);
  }
  const double best = std::max(std::ranges::max(scores), sink);
  double mass = std::exp(sink - best);
  for (const double score : scores) mass += std::exp(score - best);

  // This bounds the relative error of each probability, and so also of their sum.
  const double relative_error = kBf16Rounding + score_error;
  std::vector<Sum> sums(query.size());
  for (size_t key = 0; key < count; ++key) {
    const double probability = std::exp(scores[key] - best) / mass;
    for (size_t i = 0; i < query.size(); ++i) {
      const double term = probability * value_scale * ToFloat(values[key * stride + i]);
      sums[i].Add(term, relative_error * std::fabs(term));
    }
  }
  for (const Sum& sum : sums) {
    const auto [value, tolerance] = sum.Total(count);
    // Probabilities too small to matter may be dropped.
    y.push_back(RoundedToBf16({value, tolerance + relative_error * std::fabs(value) + 1e-12}));
  }
}

// Returns the values of the codes that an FP8 cache holds for x. bf16 has them all.
std::vector<Bf16> RoundedToFp8(std::span<const Bf16> x, size_t head_dim,
                               std::span<const float> scales) {
  std::vector<Bf16> rounded(x.size());
  for (size_t head = 0; head < x.size() / head_dim; ++head) {
    const float inverse = 1 / scales[head % scales.size()];
    for (size_t i = head * head_dim; i < (head + 1) * head_dim; ++i) {
      rounded[i] = ToBf16(FromE4M3(ToE4M3(ToFloat(x[i]) * inverse)));
    }
  }
  return rounded;
}

}  // namespace

Values Attention(const AttentionParams& params, std::span<const Bf16> q, std::span<const Bf16> k,
                 std::span<const Bf16> v, std::span<const float> scales,
                 std::span<const int> queries, std::span<const float> sinks) {
  const size_t head_dim = params.cache.head_dim, kv_heads = params.cache.kv_heads;
  const size_t stride = kv_heads * head_dim, heads = params.query_heads, group = heads / kv_heads;
  const size_t tokens = q.size() / heads / head_dim, positions = k.size() / stride;
  const std::vector<float> ones(2 * kv_heads, 1);
  if (scales.empty()) scales = ones;
  std::vector<Bf16> rounded_k, rounded_v;
  if (params.cache.format == KvFormat::kFp8) {
    k = rounded_k = RoundedToFp8(k, head_dim, scales.first(kv_heads));
    v = rounded_v = RoundedToFp8(v, head_dim, scales.last(kv_heads));
  }

  Values y;
  for (size_t i = 0; i < (queries.empty() ? tokens * heads : queries.size()); ++i) {
    const size_t query = queries.empty() ? i : queries[i], kv_head = query % heads / group;
    const size_t position = positions - tokens + query / heads;
    const size_t reach = params.window > 0 ? params.window - 1 : positions;
    const size_t end = 1 + (params.two_way ? std::min(position + reach, positions - 1) : position);
    const size_t count = end - (position - std::min(position, reach));
    const size_t first = (end - count) * stride + kv_head * head_dim;
    Attend(q.subspan(query * head_dim, head_dim), &k[first], &v[first], stride, count,
           double{params.scale} * scales[kv_head], scales[kv_heads + kv_head],
           sinks.empty() ? -INFINITY : sinks[query % heads], y);
  }
  return y;
}

}  // namespace nibble::reference
