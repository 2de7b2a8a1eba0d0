#include "backend/runtime/blocks/scratch.h"

#include <algorithm>

#include "base/overloaded.h"

namespace nibble {

absl::StatusOr<Scratch> Scratch::Create(Device& device, const ModelSpec& spec, int max_tokens) {
  Allocator allocate{&device};
  return Create(allocate, spec, max_tokens);
}

absl::StatusOr<Scratch> Scratch::Create(Allocator& allocate, const ModelSpec& spec,
                                        int max_tokens) {
  // The first seven are the most elements that any layer needs for one token. The last two are
  // whole sizes.
  size_t query = 0, kv = 0, width = 0, mixed = 0, experts = 0, top_k = 0, gated = 0;
  size_t offsets = 0, workspace = 0;
  const auto raise = [](size_t& most, size_t size) { most = std::max(most, size); };
  const Overloaded make_room{[&](const AttentionLayerSpec& attention) {
                               const size_t head_dim = attention.head_dim;
                               raise(query, attention.query_heads * head_dim);
                               raise(kv, attention.kv_heads * head_dim);
                               if (attention.gated || attention.gate)
                                 raise(width, attention.query.weight.rows);
                             },
                             [&](const RecurrenceLayerSpec& recurrence) {
                               raise(query, recurrence.heads.channels());
                               raise(kv, recurrence.heads.value_heads);
                               raise(width, recurrence.heads.value_width());
                             }};
  for (const LayerSpec& layer : spec.layers) {
    std::visit(make_room, layer.mixer);
    if (layer.feed_forward) raise(width, layer.feed_forward->width);
    if (!layer.mixture) continue;
    const MixtureLayerSpec& mixture = *layer.mixture;
    raise(mixed, spec.hidden_size);
    // A block may treat a shared expert as one more of them.
    const int shared = layer.feed_forward && layer.feed_forward->output_gate ? 1 : 0;
    const Routes routes{max_tokens, mixture.experts + shared, mixture.top_k + shared};
    raise(experts, routes.experts);
    raise(top_k, routes.top_k);
    raise(gated, static_cast<size_t>(routes.top_k) * mixture.width);
    raise(offsets, routes.experts + 1);
    for (const BankShape& bank : {mixture.gate_up.shape, mixture.down.shape}) {
      raise(workspace, BankProduct{routes, bank}.workspace_bytes());
    }
  }
  const size_t inputs = spec.per_layer_inputs ? spec.per_layer_inputs->embedding.columns : 0;
  raise(width, inputs);  // The projection of the per-layer inputs goes through `gate`.

  Scratch scratch;

  const size_t tokens = max_tokens;
  RETURN_IF_ERROR(allocate(scratch.hidden, tokens * spec.hidden_size));
  RETURN_IF_ERROR(allocate(scratch.query, tokens * query));
  RETURN_IF_ERROR(allocate(scratch.attended, tokens * query));
  RETURN_IF_ERROR(allocate(scratch.key, tokens * kv));
  RETURN_IF_ERROR(allocate(scratch.value, tokens * kv));
  RETURN_IF_ERROR(allocate(scratch.gate, tokens * width));
  RETURN_IF_ERROR(allocate(scratch.up, tokens * width));
  RETURN_IF_ERROR(allocate(scratch.layer_inputs, tokens * inputs));
  RETURN_IF_ERROR(allocate(scratch.mixed, tokens * mixed));
  RETURN_IF_ERROR(allocate(scratch.scores, tokens * experts));
  RETURN_IF_ERROR(allocate(scratch.selected, tokens * top_k));
  RETURN_IF_ERROR(allocate(scratch.routing, tokens * top_k));
  RETURN_IF_ERROR(allocate(scratch.offsets, offsets));
  RETURN_IF_ERROR(allocate(scratch.sources, tokens * top_k));
  RETURN_IF_ERROR(allocate(scratch.places, tokens * top_k));
  RETURN_IF_ERROR(allocate(scratch.gated, tokens * gated));
  RETURN_IF_ERROR(allocate(scratch.parts, tokens * top_k * mixed));
  RETURN_IF_ERROR(allocate(scratch.workspace, workspace));
  return scratch;
}

}  // namespace nibble
