#include <utility>

#include "backend/cuda/fused_block.h"
#include "backend/runtime/blocks/block_parts.h"
#include "base/check.h"

namespace nibble {
namespace {

using cuda::RowOrder;

RowOrder OrderOf(const AttentionLayerSpec& spec, bool prepares) {
  return {prepares ? RowOrder::Kind::kJoined : RowOrder::Kind::kPairedHalves, spec.head_dim};
}

// This is ProjectedHeads::kv_parts.
int KvParts(const AttentionLayerSpec& spec) {
  return spec.cache_layer ? 0 : spec.value_from_key ? 1 : 2;
}

ProjectionStack HeadProjections(const AttentionLayerSpec& spec) {
  ProjectionStack parts = {&spec.query, &spec.key, &spec.value};
  parts.resize(1 + KvParts(spec));
  if (spec.gate) parts.push_back(&*spec.gate);
  return parts;
}

class FusedAttention : public FusedBlock {
 public:
  FusedAttention(AttentionLayerSpec spec, int layer, bool prepares)
      : spec_(std::move(spec)), layer_(layer), prepares_(prepares) {}

  absl::Status Load(const Ending& ending, const FusedScratch& scratch, Loader& loader) {
    RETURN_IF_ERROR(LoadEnds({&spec_.norm, 1}, ending, scratch, loader, spec_.input_is_given));
    ASSIGN_OR_RETURN(
        qkv_, StackedProjection::Load(HeadProjections(spec_), OrderOf(spec_, prepares_), loader));
    ASSIGN_OR_RETURN(output_, StackedProjection::Load({&spec_.output}, {}, loader));
    ASSIGN_OR_RETURN(turns_, loader.LoadTurns(spec_.rotation));
    if (spec_.query_norm) {
      ASSIGN_OR_RETURN(query_weight_, loader.LoadVector(spec_.query_norm->weight));
    }
    if (spec_.sinks) {
      ASSIGN_OR_RETURN(sinks_, loader.LoadVector(*spec_.sinks));
    }
    if (spec_.key_norm) {
      ASSIGN_OR_RETURN(key_weight_, loader.LoadVector(spec_.key_norm->weight));
    }
    return absl::OkStatus();
  }

 private:
  absl::Status RunFused(const Call& call) override {
    const Pass& pass = call.pass;
    // Every decoder with M-RoPE has norms of its heads.
    NIBBLE_CHECK(prepares_ || pass.images.grid_positions.empty());
    const LayerCache& cache = pass.caches[layer_];
    ASSIGN_OR_RETURN(const LinearSpec projection, qkv_.SpecFor(pass.tokens));
    ASSIGN_OR_RETURN(const auto attention, AttentionSpec::Create(AttentionOf(pass, spec_, cache)));
    const cuda::HeadTargets targets{.positions = pass.positions,
                                    .places = cache.places,
                                    .turns = turns_.span(),
                                    .rotation = spec_.rotation,
                                    .q = pass.scratch.query.first(attention->output_elements()),
                                    .cache = cache.data,
                                    .scales = cache.scales,
                                    .sinks = sinks_.span(),
                                    .last_seen = pass.images.LastSeen(spec_)};
    cuda::ProjectedHeads heads;
    if (prepares_) {
      const std::span<Bf16> qkv = scratch().qkv.first(projection->output_bytes() / sizeof(Bf16));
      RETURN_IF_ERROR(ProjectNormed(call.device, projection, call.Through(qkv_), qkv));
      heads = {.qkv = qkv,
               .kv_parts = KvParts(spec_),
               .query_weight = query_weight_.span(),
               .key_weight = key_weight_.span(),
               .norms_values = spec_.value_norm_eps.has_value(),
               .eps = spec_.query_norm ? spec_.query_norm->eps : spec_.value_norm_eps.value_or(0),
               .gated = spec_.gated,
               .ends_with_gates = spec_.gate.has_value(),
               .query_factor = spec_.query_factor,
               .grid_positions = pass.images.grid_positions,
               .pair_axes = pass.images.pair_axes};
    } else {
      RETURN_IF_ERROR(
          ProjectHeads(call.device, projection, call.Through(qkv_), attention, targets));
    }
    const std::span<Bf16> attended = pass.scratch.attended.first(attention->output_elements());
    RETURN_IF_ERROR(Attend(call.device, attention, targets, prepares_ ? &heads : nullptr,
                           cache.rows, cache.pages, attended));
    return call.AddProjected(attended, output_);
  }

  const AttentionLayerSpec spec_;
  const int layer_;
  const bool prepares_;  // This is NeedsPreparation.
  StackedProjection qkv_, output_;
  Array<uint64_t> turns_;
  Array<float> query_weight_, key_weight_, sinks_;
};

}  // namespace

MaybeFused MakeFusedAttention(const LayerSpec& layer, int index, const FusedScratch& scratch,
                              Loader& loader) {
  const AttentionLayerSpec& spec = layer.attention();
  const bool prepares = NeedsPreparation(spec, scratch.kv_format);
  const FusedBlock::Ending ending{.branch_norms = {spec.post_norm},
                                  .residual_scale = layer.residual_scale};
  const bool rotates = prepares ? cuda::CanPrepareHeads(spec.rotation)
                                : cuda::CanProjectHeads(spec.rotation, scratch.kv_format);
  const bool has_one_eps =
      !spec.query_norm || !spec.value_norm_eps || spec.query_norm->eps == *spec.value_norm_eps;
  if (!rotates || !has_one_eps || !FusedBlock::Fits({&spec.norm, 1}, ending) ||
      spec.query.weight.columns % cuda::kTileColumns != 0 ||
      spec.output.weight.columns % cuda::kTileColumns != 0) {
    return nullptr;
  }
  ASSIGN_OR_RETURN(const bool stacks, StackedProjection::CanLoad(HeadProjections(spec),
                                                                 OrderOf(spec, prepares), loader));
  if (!stacks) return nullptr;
  auto block = std::make_unique<FusedAttention>(spec, index, prepares);
  RETURN_IF_ERROR(block->Load(ending, scratch, loader));
  return block;
}

}  // namespace nibble
