#include "kernels/cuda/attention/attention.h"

#include "base/check.h"
#include "kernels/spec/buffer_check.h"

namespace nibble::cuda {
namespace {

// The decode kernel prepares its own heads only if no other row needs the results, and it has
// shared memory for the queries beside its rings. In a crowd a launch costs less than preparing
// several items in each block. It has no M-RoPE.
bool DecodePrepares(const Attention& a, const GpuLimits& limits) {
  return !a.chained && a.width == 1 && a.preparation.kv_parts > 0 && limits.takes_halves() &&
         !IsCrowded(a, limits) && a.preparation.grid_positions == nullptr;
}

}  // namespace

Attention AttentionOf(const AttentionParams& params, const AttentionBuffers& buffers) {
  return {.q = const_cast<Bf16*>(buffers.q.data()),
          .y = buffers.y.data(),
          .cache = ScaledCache::Of(params.cache, buffers.cache, buffers.scales),
          .rows = buffers.rows.data(),
          .pages = buffers.pages.data(),
          .tokens = params.tokens,
          .row_count = params.rows,
          .decode_rows = params.decode_rows,
          .query_heads = params.query_heads,
          .window = params.window,
          .scale = params.scale,
          .chained = params.chained,
          .width = params.width,
          .two_way = params.two_way,
          .sinks = buffers.sinks.empty() ? nullptr : buffers.sinks.data(),
          .last_seen = buffers.last_seen.empty() ? nullptr : buffers.last_seen.data()};
}

absl::Status CheckAlignment(const AttentionBuffers& buffers) {
  return CheckAligned(
      "attention",
      {{"q", buffers.q.data()}, {"cache", buffers.cache.data()}, {"y", buffers.y.data()}});
}

cudaError_t LaunchAttention(const Queue& queue, const Attention& attention) {
  // A chained row reads keys that this step appends, so reading them early would be a race.
  NIBBLE_CHECK(!(attention.chained && attention.history_readable_early));
  const bool prefills = attention.row_count > attention.decode_rows;
  Attention rest = attention;
  if (attention.preparation.qkv != nullptr &&
      (prefills || !DecodePrepares(attention, queue.limits))) {
    if (const cudaError_t error = LaunchHeadPreparation(queue, attention)) return error;
    rest.preparation = {};
  }
  if (attention.decode_rows > 0) {
    if (const cudaError_t error = LaunchDecodeAttention(queue, rest)) return error;
  }
  if (!prefills) return cudaSuccess;
  return queue.limits.wgmma ? LaunchPrefillAttentionSm90(queue, rest)
                            : LaunchPrefillAttentionSm80(queue, rest);
}

}  // namespace nibble::cuda
