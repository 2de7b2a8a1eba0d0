#include <optional>

#include "backend/runtime/blocks/block_parts.h"
#include "backend/runtime/blocks/plain_blocks.h"

namespace nibble {
namespace {

struct AttentionBlock final : Block {
  absl::Status Run(const Pass& pass) override {
    Device& device = pass.device;
    const LayerCache& cache = pass.caches[index];
    const std::span<Bf16> hidden = pass.scratch.hidden.first(pass.residual.size());
    const std::span<Bf16> q =
        Take(pass.scratch.query, pass.tokens, spec.query_heads * spec.head_dim);
    const std::span<Bf16> attended = pass.scratch.attended.first(q.size());

    ASSIGN_OR_RETURN(const auto input, BlockInput(pass, norm, spec.input_is_given));
    const std::span<Bf16> with_gates =
        Take(pass.scratch.gate, pass.tokens, spec.gated || spec.gate ? query.rows() : 0);
    RETURN_IF_ERROR(query.Run(pass, input, spec.gated ? with_gates : q));
    if (spec.gated) {
      const int heads = pass.tokens * spec.query_heads;
      RETURN_IF_ERROR(Execute(device, GatherParams{2 * heads, heads, spec.head_dim},
                              GatherBuffers{with_gates, even_rows.first(heads), q}));
    }
    RETURN_IF_ERROR(NormAndRotate(pass, query_norm, spec.query_heads, q, spec.query_factor));
    if (!spec.cache_layer) RETURN_IF_ERROR(Append(pass, input, cache));
    const AttentionBuffers buffers{
        q,        cache.data,   cache.rows,   cache.pages,
        attended, cache.scales, sinks.span(), pass.images.LastSeen(spec)};
    RETURN_IF_ERROR(Execute(device, AttentionOf(pass, spec, cache), buffers));
    if (spec.gated) RETURN_IF_ERROR(GateHeads(pass, spec, with_gates, query.rows(), attended));
    if (spec.gate) {
      RETURN_IF_ERROR(gate.Run(pass, input, with_gates));
      RETURN_IF_ERROR(Execute(device,
                              SigmoidGateParams{pass.tokens, 1, gate.rows(), gate.rows(), 0, 1},
                              SigmoidGateBuffers{with_gates, attended}));
    }
    RETURN_IF_ERROR(output.Run(pass, attended, hidden));
    RETURN_IF_ERROR(Normalize(device, post_norm, hidden));
    return Add(pass, hidden, pass.residual, residual_scale);
  }

  absl::Status Append(const Pass& pass, std::span<const Bf16> normed,
                      const LayerCache& cache) const {
    Device& device = pass.device;
    const std::span<Bf16> k = Take(pass.scratch.key, pass.tokens, key.rows());
    const std::span<Bf16> v = pass.scratch.value.first(k.size());

    RETURN_IF_ERROR(key.Run(pass, normed, k));
    if (spec.value_from_key && value_norm) {
      // The norm's output is V, so K is projected only once.
      RETURN_IF_ERROR(value_norm->Run(device, k, v));
    } else {
      RETURN_IF_ERROR((spec.value_from_key ? key : value).Run(pass, normed, v));
      RETURN_IF_ERROR(Normalize(device, value_norm, v));
    }
    RETURN_IF_ERROR(NormAndRotate(pass, key_norm, spec.kv_heads, k));
    return Execute(device, CacheAppendParams{pass.tokens, cache.shape},
                   CacheAppendBuffers{k, v, cache.places, cache.data, cache.scales});
  }

  absl::Status NormAndRotate(const Pass& pass, const std::optional<Norm>& head_norm, int heads,
                             std::span<Bf16> x, PositionFactor factor = {}) const {
    RETURN_IF_ERROR(Normalize(pass.device, head_norm, x));
    if (const PassImages& images = pass.images; !images.grid_positions.empty()) {
      const Rotation& rotation = spec.rotation;
      return Execute(
          pass.device,
          AxialRopeParams{pass.tokens, heads, rotation.head_dim, PassImages::kAxes, /*parts=*/1,
                          rotation.rotary_dim / 2, rotation.pairing_dim / 2, rotation.magnitude},
          AxialRopeBuffers{x, images.grid_positions, turns.span(), images.pair_axes});
    }
    return Execute(pass.device, RopeParams{pass.tokens, heads, spec.rotation, factor},
                   RopeBuffers{x, pass.positions, turns.span(), x});
  }

  AttentionLayerSpec spec;
  int index = 0;
  float residual_scale = 1;
  Norm norm;
  Projection query, key, value, gate, output;
  std::optional<Norm> query_norm, key_norm, value_norm, post_norm;
  Array<float> sinks;
  Array<uint64_t> turns;
  Array<int32_t> even_rows;  // The indices of the query heads, which alternate with their gates.
};

}  // namespace

absl::StatusOr<std::unique_ptr<Block>> MakeAttentionBlock(const ModelSpec& spec, int index,
                                                          Loader& loader) {
  const AttentionLayerSpec& attention = spec.layers[index].attention();
  auto block = std::make_unique<AttentionBlock>();
  block->spec = attention;
  block->index = index;
  block->residual_scale = spec.layers[index].residual_scale;
  ASSIGN_OR_RETURN(block->norm, Norm::Load(attention.norm, loader));
  ASSIGN_OR_RETURN(block->query, Projection::Load(attention.query, loader));
  if (!attention.cache_layer) {
    ASSIGN_OR_RETURN(block->key, Projection::Load(attention.key, loader));
  }
  if (!attention.cache_layer && !attention.value_from_key) {
    ASSIGN_OR_RETURN(block->value, Projection::Load(attention.value, loader));
  }
  if (attention.gate) {
    ASSIGN_OR_RETURN(block->gate, Projection::Load(*attention.gate, loader));
  }
  if (attention.sinks) {
    ASSIGN_OR_RETURN(block->sinks, loader.LoadVector(*attention.sinks));
  }
  ASSIGN_OR_RETURN(block->output, Projection::Load(attention.output, loader));
  ASSIGN_OR_RETURN(block->query_norm, LoadNorm(attention.query_norm, loader));
  ASSIGN_OR_RETURN(block->key_norm, LoadNorm(attention.key_norm, loader));
  if (attention.value_norm_eps) {
    block->value_norm = Norm::Unit(attention.head_dim, *attention.value_norm_eps);
  }
  ASSIGN_OR_RETURN(block->post_norm, LoadNorm(attention.post_norm, loader));
  ASSIGN_OR_RETURN(block->turns, loader.LoadTurns(attention.rotation));
  if (attention.gated) {
    ASSIGN_OR_RETURN(block->even_rows, loader.LoadEveryNth(0, 2, attention.query_heads));
  }
  return block;
}

}  // namespace nibble
