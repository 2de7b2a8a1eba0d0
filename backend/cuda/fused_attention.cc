#include <utility>

#include "backend/cuda/fused_block.h"
#include "backend/runtime/blocks/block_parts.h"

namespace nibble {
namespace {

using cuda::RowOrder;

RowOrder OrderOf(const AttentionLayerSpec& spec) {
  return {spec.query_norm ? RowOrder::Kind::kJoined : RowOrder::Kind::kPairedHalves, spec.head_dim};
}

class FusedAttention : public FusedBlock {
 public:
  FusedAttention(AttentionLayerSpec spec, int layer) : spec_(std::move(spec)), layer_(layer) {}

  absl::Status Load(const FusedScratch& scratch, Loader& loader) {
    RETURN_IF_ERROR(LoadNorm(spec_.norm, scratch, loader, spec_.input_is_given));
    ASSIGN_OR_RETURN(qkv_, StackedProjection::Load({&spec_.query, &spec_.key, &spec_.value},
                                                   OrderOf(spec_), loader));
    ASSIGN_OR_RETURN(output_, StackedProjection::Load({&spec_.output}, {}, loader));
    ASSIGN_OR_RETURN(turns_, loader.LoadTurns(spec_.rotation));
    if (spec_.query_norm && spec_.key_norm) {
      ASSIGN_OR_RETURN(query_weight_, loader.LoadVector(spec_.query_norm->weight));
      ASSIGN_OR_RETURN(key_weight_, loader.LoadVector(spec_.key_norm->weight));
    }
    return absl::OkStatus();
  }

 private:
  absl::Status RunFused(const Call& call) override {
    const Pass& pass = call.pass;
    const LayerCache& cache = pass.caches[layer_];
    ASSIGN_OR_RETURN(const LinearSpec projection, qkv_.SpecFor(pass.tokens));
    ASSIGN_OR_RETURN(const auto attention, AttentionSpec::Create(AttentionOf(pass, spec_, cache)));
    const cuda::HeadTargets targets{.positions = pass.positions,
                                    .places = cache.places,
                                    .turns = turns_.span(),
                                    .rotation = spec_.rotation,
                                    .q = pass.scratch.query.first(attention->output_elements()),
                                    .cache = cache.data};
    cuda::HeadNorms norms;
    if (spec_.query_norm) {
      const std::span<Bf16> qkv = scratch().qkv.first(projection->output_bytes() / sizeof(Bf16));
      RETURN_IF_ERROR(ProjectNormed(call.device, projection, call.Through(qkv_), qkv));
      norms = {qkv, query_weight_.span(), key_weight_.span(), spec_.query_norm->eps, spec_.gated};
    } else {
      RETURN_IF_ERROR(
          ProjectHeads(call.device, projection, call.Through(qkv_), attention, targets));
    }
    const std::span<Bf16> attended = pass.scratch.attended.first(attention->output_elements());
    RETURN_IF_ERROR(Attend(call.device, attention, targets, spec_.query_norm ? &norms : nullptr,
                           cache.rows, cache.pages, attended));
    if (spec_.gated) {
      RETURN_IF_ERROR(GateHeads(pass, spec_, norms.qkv, projection->matrix.rows, attended));
    }
    return call.AddProjected(attended, output_);
  }

  const AttentionLayerSpec spec_;
  const int layer_;
  StackedProjection qkv_, output_;
  Array<uint64_t> turns_;
  Array<float> query_weight_, key_weight_;
};

}  // namespace

MaybeFused MakeFusedAttention(const LayerSpec& layer, int index, const FusedScratch& scratch,
                              Loader& loader) {
  const AttentionLayerSpec& spec = layer.attention();
  const bool norms = spec.query_norm.has_value();
  // The gates are read from the projection's output, which only the form with head norms keeps.
  if (!cuda::CanFuse(spec.rotation, norms) || spec.query.weight.columns % cuda::kTileColumns != 0 ||
      spec.output.weight.columns % cuda::kTileColumns != 0 || (spec.gated && !norms)) {
    return nullptr;
  }
  ASSIGN_OR_RETURN(
      const bool stacks,
      StackedProjection::CanLoad({&spec.query, &spec.key, &spec.value}, OrderOf(spec), loader));
  if (!stacks) return nullptr;
  auto block = std::make_unique<FusedAttention>(spec, index);
  RETURN_IF_ERROR(block->Load(scratch, loader));
  return block;
}

}  // namespace nibble
