#include "kernels/reference/attention.h"

namespace nibble::reference {
namespace {

// One query over `count` keys and values that lie `stride` apart.
void Attend(std::span<const Bf16> query, const Bf16* keys, const Bf16* values, size_t stride,
            size_t count, double scale, Values& y) {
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
  const double best = std::ranges::max(scores);
  double mass = 0;
  for (const double score : scores) mass += std::exp(score - best);

  // This bounds the relative error of each probability, and so also of their sum.
  const double relative_error = kBf16Rounding + score_error;
  std::vector<Sum> sums(query.size());
  for (size_t key = 0; key < count; ++key) {
    const double probability = std::exp(scores[key] - best) / mass;
    for (size_t i = 0; i < query.size(); ++i) {
      const double term = probability * ToFloat(values[key * stride + i]);
      sums[i].Add(term, relative_error * std::fabs(term));
    }
  }
  for (const Sum& sum : sums) {
    const auto [value, tolerance] = sum.Total(count);
    // Probabilities too small to matter may be dropped.
    y.push_back(RoundedToBf16({value, tolerance + relative_error * std::fabs(value) + 1e-12}));
  }
}

}  // namespace

Values Attention(const AttentionParams& params, std::span<const Bf16> q, std::span<const Bf16> k,
                 std::span<const Bf16> v) {
  const size_t head_dim = params.cache.head_dim, stride = params.cache.kv_heads * head_dim;
  const size_t heads = params.query_heads, group = heads / params.cache.kv_heads;
  const size_t tokens = q.size() / heads / head_dim, positions = k.size() / stride;
  Values y;
  for (size_t token = 0; token < tokens; ++token) {
    const size_t position = positions - tokens + token;
    const size_t reach = params.window > 0 ? params.window - 1 : positions;
    const size_t end = 1 + (params.two_way ? std::min(position + reach, positions - 1) : position);
    const size_t count = end - (position - std::min(position, reach));
    for (size_t head = 0; head < heads; ++head) {
      const size_t first = (end - count) * stride + head / group * head_dim;
      Attend(q.subspan((token * heads + head) * head_dim, head_dim), &k[first], &v[first], stride,
             count, params.scale, y);
    }
  }
  return y;
}

}  // namespace nibble::reference
