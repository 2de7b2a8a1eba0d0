// The fused kernels around attention.
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/fused/fused.h"
#include "kernels/cuda/fused/parts.h"
#include "kernels/spec/buffer_check.h"

namespace nibble::cuda {
namespace {

absl::Status CheckTargets(const char* kernel, const AttentionSpec& spec, const HeadTargets& to,
                          bool head_norms) {
  if (to.rotation.head_dim != spec->cache.head_dim || !CanFuse(to.rotation, head_norms)) {
    return Invalid(kernel, ": it has no form for this rotation of heads of ", spec->cache.head_dim);
  }
  const size_t tokens = spec->tokens, pairs = to.rotation.rotary_dim / 2;
  return CheckBuffers(kernel, {{"positions", to.positions.size(), tokens},
                               {"places", to.places.size(), tokens},
                               {"turns", to.turns.size(), pairs},
                               {"q", to.q.size(), spec->output_elements()},
                               {"cache", to.cache.size(), spec->cache.bytes()}});
}

}  // namespace

bool CanFuse(const Rotation& rotation, bool head_norms) {
  const int dim = rotation.head_dim;
  if (dim % kTileRows != 0) return false;
  if (!head_norms) return rotation.rotary_dim == dim;
  return dim <= kMaxPreparedDim && rotation.rotary_dim % 4 == 0 && rotation.pairing_dim % 4 == 0 &&
         dim % rotation.pairing_dim == 0;
}

absl::Status ProjectHeads(CudaDevice& device, const LinearSpec& spec, const NormedProjection& input,
                          const AttentionSpec& attention, const HeadTargets& targets) {
  constexpr char kKernel[] = "head projection";
  const CacheShape& cache = attention->cache;
  if (spec->tokens != attention->tokens ||
      spec->matrix.rows != (attention->query_heads + 2 * cache.kv_heads) * cache.head_dim) {
    return Invalid(kKernel, ": its output is not the attention's heads");
  }
  RETURN_IF_ERROR(CheckTargets(kKernel, attention, targets, /*head_norms=*/false));
  return ProjectWithNorm(kKernel, device, spec, input,
                         Epilogue::Qkv({.q = targets.q.data(),
                                        .query_heads = attention->query_heads,
                                        .cache = CacheView::Of(cache, targets.cache),
                                        .positions = targets.positions.data(),
                                        .places = targets.places.data(),
                                        .turns = targets.turns.data(),
                                        .rope_magnitude = targets.rotation.magnitude}));
}

absl::Status Attend(CudaDevice& device, const AttentionSpec& spec, const HeadTargets& targets,
                    const HeadNorms* norms, std::span<const AttentionRow> rows,
                    std::span<const int32_t> pages, std::span<Bf16> y) {
  constexpr char kKernel[] = "fused attention";
  const size_t row_count = spec->rows, page_entries = spec->page_entries;
  RETURN_IF_ERROR(CheckTargets(kKernel, spec, targets, norms != nullptr));
  RETURN_IF_ERROR(CheckBuffers(kKernel, {{"rows", rows.size(), row_count},
                                         {"pages", pages.size(), page_entries},
                                         {"y", y.size(), spec->output_elements()}}));
  const AttentionBuffers buffers{targets.q, targets.cache, rows, pages, y};
  RETURN_IF_ERROR(CheckAlignment(buffers));
  Attention attention = AttentionOf(*spec, buffers);
  attention.history_readable_early = !spec->chained;
  if (norms != nullptr) {
    const size_t head_dim = spec->cache.head_dim;
    const size_t heads = (norms->gated ? 2 : 1) * spec->query_heads + 2 * spec->cache.kv_heads;
    RETURN_IF_ERROR(
        CheckBuffers(kKernel, {{"qkv", norms->qkv.size(), spec->tokens * heads * head_dim},
                               {"query_weight", norms->query_weight.size(), head_dim},
                               {"key_weight", norms->key_weight.size(), head_dim}}));
    attention.preparation = {.qkv = norms->qkv.data(),
                             .query_weight = norms->query_weight.data(),
                             .key_weight = norms->key_weight.data(),
                             .eps = norms->eps,
                             .positions = targets.positions.data(),
                             .places = targets.places.data(),
                             .turns = targets.turns.data(),
                             .rope_magnitude = targets.rotation.magnitude,
                             .turning_pairs = targets.rotation.rotary_dim / 2,
                             .pair_distance = targets.rotation.pairing_dim / 2,
                             .gated = norms->gated};
  }
  return ToStatus(LaunchAttention(device.queue(), attention), "launch attention");
}

}  // namespace nibble::cuda
