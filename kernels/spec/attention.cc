#include "kernels/spec/attention.h"

#include <climits>
#include <cmath>

#include "kernels/spec/buffer_check.h"
#include "kernels/spec/sizes.h"

namespace nibble {
namespace {

size_t ScaleCount(const CacheShape& cache, std::span<const float> scales) {
  return cache.format == KvFormat::kFp8 && !scales.empty() ? size_t{2} * cache.kv_heads : 0;
}

}  // namespace

absl::Status CacheShape::Validate() const {
  // Kernels hold a place in the cache, and an offset within a token's heads, in an int.
  RETURN_IF_ERROR(CheckExtents("cache", {{"pages", pages}, {"page_tokens", page_tokens}}, INT_MAX));
  RETURN_IF_ERROR(CheckExtents("cache", {{"kv_heads", kv_heads}, {"head_dim", head_dim}}, INT_MAX));
  const size_t step = 16 / BytesOf(format);  // Kernels copy 16 bytes at a time.
  if (head_dim % step != 0 || head_dim > 512) {
    return Invalid("cache: head_dim must be a multiple of ", step, " and at most 512, but is ",
                   head_dim);
  }
  return CheckExtents("cache", {{"pages", pages},
                                {"page_tokens", page_tokens},
                                {"kv_heads", kv_heads},
                                {"head_dim", head_dim}});
}

size_t CacheShape::elements() const {
  return static_cast<size_t>(pages) * page_tokens * kv_heads * head_dim * 2;
}

absl::Status CacheAppendParams::Validate() const {
  RETURN_IF_ERROR(cache.Validate());
  return CheckExtents(
      "cache append",
      {{"tokens", tokens}, {"kv_heads", cache.kv_heads}, {"head_dim", cache.head_dim}});
}

absl::Status CacheAppendBuffers::Check(const CacheAppendParams& params) const {
  const size_t tokens = params.tokens;
  const size_t count = Elements(params.tokens, params.cache.kv_heads, params.cache.head_dim);
  return CheckBuffers(params.kName, {{"k", k.size(), count},
                                     {"v", v.size(), count},
                                     {"places", places.size(), tokens},
                                     {"cache", cache.size(), params.output_bytes()},
                                     {"scales", scales.size(), ScaleCount(params.cache, scales)}});
}

absl::Status AttentionParams::Validate() const {
  RETURN_IF_ERROR(cache.Validate());
  RETURN_IF_ERROR(CheckExtents("attention", {{"rows", rows}}));
  RETURN_IF_ERROR(CheckExtents("attention", {{"page_entries", page_entries}}));
  RETURN_IF_ERROR(
      CheckExtents("attention", {{"tokens", tokens}, {"query_heads", query_heads}}, INT_MAX));
  RETURN_IF_ERROR(CheckExtents(
      "attention", {{"query_heads", query_heads}, {"head_dim", cache.head_dim}}, INT_MAX));
  if (decode_rows < 0 || decode_rows > rows || decode_rows > tokens) {
    return Invalid("attention: decode_rows must be from 0 to the lesser of rows (", rows,
                   ") and tokens (", tokens, "), but is ", decode_rows);
  }
  if (width < 1 || (width > 1 && (decode_rows != rows || int64_t{rows} * width != tokens))) {
    return Invalid("attention: width cannot be ", width, " with ", tokens, " tokens in ", rows,
                   " rows, of which ", decode_rows, " decode");
  }
  if (query_heads % cache.kv_heads != 0) {
    return Invalid("attention: query_heads (", query_heads, ") must be a multiple of kv_heads (",
                   cache.kv_heads, ")");
  }
  if (!std::isfinite(scale) || scale <= 0) {
    return Invalid("attention: scale must be finite and positive, but is ", scale);
  }
  if (window < 0) return Invalid("attention: window must not be negative, but is ", window);
  return absl::OkStatus();
}

size_t AttentionParams::output_elements() const {
  return static_cast<size_t>(tokens) * query_heads * cache.head_dim;
}

absl::Status AttentionBuffers::Check(const AttentionParams& params) const {
  const size_t count = params.output_elements();
  const size_t row_count = params.rows, page_entries = params.page_entries;
  const size_t sink_count = sinks.empty() ? 0 : params.query_heads;
  return CheckBuffers(params.kName, {{"q", q.size(), count},
                                     {"cache", cache.size(), params.cache.bytes()},
                                     {"rows", rows.size(), row_count},
                                     {"pages", pages.size(), page_entries},
                                     {"y", y.size(), count},
                                     {"last_seen", last_seen.size(),
                                      last_seen.empty() ? 0 : Elements(params.tokens, 1)},
                                     {"scales", scales.size(), ScaleCount(params.cache, scales)},
                                     {"sinks", sinks.size(), sink_count}});
}

}  // namespace nibble
