// The fused kernels around attention.
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/fused/fused.h"
#include "kernels/cuda/fused/parts.h"
#include "kernels/spec/buffer_check.h"

namespace nibble::cuda {
namespace {

absl::Status CheckTargets(const char* kernel, const AttentionSpec& spec, const HeadTargets& to,
                          bool prepares) {
  const bool fits =
      prepares ? CanPrepareHeads(to.rotation) : CanProjectHeads(to.rotation, spec->cache.format);
  if (to.rotation.head_dim != spec->cache.head_dim || !fits) {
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

bool CanProjectHeads(const Rotation& rotation, KvFormat format) {
  return format == KvFormat::kBf16 && rotation.head_dim % kTileRows == 0 &&
         rotation.rotary_dim == rotation.head_dim;
}

bool CanPrepareHeads(const Rotation& rotation) {
  return rotation.head_dim % kTileRows == 0 && rotation.rotary_dim % 4 == 0 &&
         rotation.pairing_dim % 4 == 0 && rotation.head_dim % rotation.pairing_dim == 0;
}

absl::Status ProjectHeads(CudaDevice& device, const LinearSpec& spec, const NormedProjection& input,
                          const AttentionSpec& attention, const HeadTargets& targets) {
  constexpr char kKernel[] = "head projection";
  const CacheShape& cache = attention->cache;
  if (spec->tokens != attention->tokens ||
      spec->matrix.rows != (attention->query_heads + 2 * cache.kv_heads) * cache.head_dim) {
    return Invalid(kKernel, ": its output is not the attention's heads");
  }
  RETURN_IF_ERROR(CheckTargets(kKernel, attention, targets, /*prepares=*/false));
  return ProjectWithNorm(kKernel, device, spec, input,
                         Epilogue::Qkv({.q = targets.q.data(),
                                        .query_heads = attention->query_heads,
                                        .cache = ScaledCache::Of(cache, targets.cache),
                                        .positions = targets.positions.data(),
                                        .places = targets.places.data(),
                                        .turns = targets.turns.data(),
                                        .rope_magnitude = targets.rotation.magnitude}));
}

absl::Status Attend(CudaDevice& device, const AttentionSpec& spec, const HeadTargets& targets,
                    const ProjectedHeads* heads, std::span<const AttentionRow> rows,
                    std::span<const int32_t> pages, std::span<Bf16> y) {
  constexpr char kKernel[] = "fused attention";
  RETURN_IF_ERROR(CheckTargets(kKernel, spec, targets, heads != nullptr));
  const AttentionBuffers buffers{targets.q, targets.cache,  rows,          pages,
                                 y,         targets.scales, targets.sinks, targets.last_seen};
  RETURN_IF_ERROR(buffers.Check(*spec));
  RETURN_IF_ERROR(CheckAlignment(buffers));
  Attention attention = AttentionOf(*spec, buffers);
  attention.history_readable_early = !spec->chained;
  if (heads != nullptr) {
    const int head_dim = spec->cache.head_dim;
    const int pitch = ((heads->gated || heads->ends_with_gates ? 2 : 1) * spec->query_heads +
                       heads->kv_parts * spec->cache.kv_heads) *
                      head_dim;
    const size_t weights = heads->query_weight.empty() ? 0 : head_dim;
    const auto axes = static_cast<int>(heads->grid_positions.size() / spec->tokens);
    RETURN_IF_ERROR(CheckBuffers(
        kKernel, {{"grid_positions", heads->grid_positions.size(), Elements(spec->tokens, axes)},
                  {"pair_axes", heads->pair_axes.size(), axes > 0 ? targets.turns.size() : 0},
                  {"qkv", heads->qkv.size(), Elements(spec->tokens, pitch)},
                  {"query_weight", heads->query_weight.size(), weights},
                  {"key_weight", heads->key_weight.size(), heads->kv_parts > 0 ? weights : 0}}));
    // A drafter may read another model's cache, which a kernel of this step has written anywhere.
    attention.history_readable_early &= heads->kv_parts > 0;
    if (heads->gated) attention.gates = &heads->qkv[head_dim];
    if (heads->ends_with_gates) attention.gates = &heads->qkv[pitch - spec->query_heads * head_dim];
    attention.gate_pitch = pitch;
    attention.gate_head_pitch = heads->gated ? 2 * head_dim : head_dim;
    attention.preparation = {
        .qkv = heads->qkv.data(),
        .pitch = pitch,
        .kv_parts = heads->kv_parts,
        .query_weight = weights > 0 ? heads->query_weight.data() : nullptr,
        .key_weight = heads->key_weight.empty() ? nullptr : heads->key_weight.data(),
        .norms_values = heads->norms_values,
        .eps = heads->eps,
        .positions = targets.positions.data(),
        .places = targets.places.data(),
        .turns = targets.turns.data(),
        .grid_positions = axes > 0 ? heads->grid_positions.data() : nullptr,
        .pair_axes = heads->pair_axes.data(),
        .axes = axes,
        .rope_magnitude = targets.rotation.magnitude,
        .query_factor = heads->query_factor,
        .turning_pairs = targets.rotation.rotary_dim / 2,
        .pair_distance = targets.rotation.pairing_dim / 2,
        .gated = heads->gated};
  }
  return ToStatus(LaunchAttention(device.queue(), attention), "launch attention");
}

}  // namespace nibble::cuda
