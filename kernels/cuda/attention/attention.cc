#include "kernels/cuda/attention/attention.h"

#include "base/check.h"
#include "kernels/spec/buffer_check.h"

namespace nibble::cuda {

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
          .two_way = params.two_way};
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
  // The decode kernel prepares its own heads only if no other row needs the results, and it has
  // shared memory for the queries beside its rings.
  if (attention.preparation.qkv != nullptr &&
      (prefills || attention.chained || attention.width > 1 ||
       attention.preparation.kv_parts == 0 || !queue.limits.takes_halves())) {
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
