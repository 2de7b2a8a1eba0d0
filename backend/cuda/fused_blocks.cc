#include "backend/cuda/fused_blocks.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "backend/cuda/stacked_projection.h"
#include "backend/runtime/plain_blocks.h"
#include "kernels/cuda/fused.h"

namespace nibble {
namespace {

using cuda::CudaDevice;
using cuda::RowOrder;

// Scratch that only fused blocks need.
struct FusedScratch {
  Array<Bf16> scaled;
  Array<float> squares;
  Array<Bf16> qkv;  // For layers with per-head norms.
};

// A norm, a stacked projection, something in between, and a projection into the residual stream.
// That last one prepares the next block's norm if the next block is fused too.
class FusedBlock : public Block {
 public:
  absl::Status Load(const NormSpec& norm, const ProjectionStack& input, RowOrder order,
                    const ProjectionSpec& output, const FusedScratch& scratch, Loader& loader) {
    scratch_ = scratch;
    eps_ = norm.eps;
    ASSIGN_OR_RETURN(norm_weight_, loader.LoadVector(norm.weight));
    ASSIGN_OR_RETURN(input_, StackedProjection::Load(input, order, loader));
    ASSIGN_OR_RETURN(output_, StackedProjection::Load({&output}, {}, loader));
    return absl::OkStatus();
  }

  void Follow(FusedBlock& before) {
    before.next_norm_weight_ = norm_weight_;
    norm_is_prepared_ = true;
  }

  absl::Status Run(const Pass& pass) final {
    auto& device = static_cast<CudaDevice&>(pass.device);
    const size_t elements = pass.residual.size();
    const cuda::NormState state{scratch_.scaled.first(elements),
                                scratch_.squares.first(elements / cuda::kColumnsPerSquare)};
    if (!norm_is_prepared_) {
      const int width = static_cast<int>(norm_weight_.size());
      ASSIGN_OR_RETURN(const auto norm, RmsNormSpec::Create({pass.tokens, width, eps_}));
      RETURN_IF_ERROR(PrepareNorm(device, norm, pass.residual, norm_weight_.span(), state));
    }
    ASSIGN_OR_RETURN(const LinearSpec input, input_.SpecFor(pass.tokens));
    ASSIGN_OR_RETURN(const std::span<const Bf16> inner,
                     RunInner(device, pass, input, {state, eps_, input_.buffers()}));
    ASSIGN_OR_RETURN(const LinearSpec output, output_.SpecFor(pass.tokens));
    return ProjectResidual(device, output, inner, output_.buffers(), pass.residual,
                           next_norm_weight_.span(), state);
  }

 protected:
  // Runs the first projection and what follows it, and returns the input of the last.
  virtual absl::StatusOr<std::span<const Bf16>> RunInner(CudaDevice& device, const Pass& pass,
                                                         const LinearSpec& spec,
                                                         const cuda::NormedProjection& input) = 0;
  const FusedScratch& scratch() const { return scratch_; }

 private:
  FusedScratch scratch_;
  float eps_ = 0;
  Array<float> norm_weight_, next_norm_weight_;
  bool norm_is_prepared_ = false;
  StackedProjection input_, output_;
};

class FusedAttention : public FusedBlock {
 public:
  // Null if the layer has no fused form.
  static absl::StatusOr<std::unique_ptr<FusedBlock>> Make(const AttentionLayerSpec& spec, int layer,
                                                          const FusedScratch& scratch,
                                                          Loader& loader) {
    const ProjectionStack qkv = {&spec.query, &spec.key, &spec.value};
    const bool norms = spec.query_norm.has_value();
    ASSIGN_OR_RETURN(const bool stacks, StackedProjection::CanLoad(qkv, loader));
    if (!stacks || spec.rotation.rotary_dim != spec.head_dim ||
        spec.head_dim % cuda::kTileRows != 0 ||
        spec.output.weight.columns % cuda::kTileColumns != 0 ||
        norms != spec.key_norm.has_value() ||
        (norms && spec.query_norm->eps != spec.key_norm->eps)) {
      return nullptr;
    }
    std::unique_ptr<FusedAttention> block(new FusedAttention(spec, layer));
    const RowOrder order{norms ? RowOrder::Kind::kJoined : RowOrder::Kind::kPairedHalves,
                         spec.head_dim};
    RETURN_IF_ERROR(block->Load(spec.norm, qkv, order, spec.output, scratch, loader));
    ASSIGN_OR_RETURN(block->turns_, loader.LoadTurns(spec.rotation));
    if (norms) {
      ASSIGN_OR_RETURN(block->query_weight_, loader.LoadVector(spec.query_norm->weight));
      ASSIGN_OR_RETURN(block->key_weight_, loader.LoadVector(spec.key_norm->weight));
    }
    return block;
  }

 private:
  FusedAttention(AttentionLayerSpec spec, int layer) : spec_(std::move(spec)), layer_(layer) {}

  absl::StatusOr<std::span<const Bf16>> RunInner(CudaDevice& device, const Pass& pass,
                                                 const LinearSpec& spec,
                                                 const cuda::NormedProjection& input) override {
    const LayerCache& cache = pass.caches[layer_];
    ASSIGN_OR_RETURN(const auto attention,
                     AttentionSpec::Create({.tokens = pass.tokens,
                                            .rows = pass.rows,
                                            .decode_rows = pass.decode_rows,
                                            .page_entries = static_cast<int>(pass.pages.size()),
                                            .query_heads = spec_.query_heads,
                                            .cache = cache.shape,
                                            .scale = spec_.scale,
                                            .window = spec_.window}));
    const cuda::HeadTargets targets{.positions = pass.positions,
                                    .places = pass.places,
                                    .turns = turns_.span(),
                                    .rope_magnitude = spec_.rotation.magnitude,
                                    .q = pass.scratch.query.first(attention->output_elements()),
                                    .cache = cache.data.span()};
    cuda::HeadNorms norms;
    if (spec_.query_norm) {
      const std::span<Bf16> qkv = scratch().qkv.first(spec->output_bytes() / sizeof(Bf16));
      RETURN_IF_ERROR(ProjectNormed(device, spec, input, qkv));
      norms = {qkv, query_weight_.span(), key_weight_.span(), spec_.query_norm->eps};
    } else {
      RETURN_IF_ERROR(ProjectHeads(device, spec, input, attention, targets));
    }
    const std::span<Bf16> attended = pass.scratch.attended.first(attention->output_elements());
    RETURN_IF_ERROR(Attend(device, attention, targets, spec_.query_norm ? &norms : nullptr,
                           pass.attention_rows, pass.pages, attended));
    return attended;
  }

  const AttentionLayerSpec spec_;
  const int layer_;
  Array<uint64_t> turns_;
  Array<float> query_weight_, key_weight_;
};

class FusedFeedForward : public FusedBlock {
 public:
  // Null if the layer has no fused form.
  static absl::StatusOr<std::unique_ptr<FusedBlock>> Make(const FeedForwardLayerSpec& spec,
                                                          const FusedScratch& scratch,
                                                          Loader& loader) {
    const ProjectionStack gate_up = {&spec.gate, &spec.up};
    ASSIGN_OR_RETURN(const bool stacks, StackedProjection::CanLoad(gate_up, loader));
    if (!stacks || spec.activation != Activation::kSilu || spec.width % cuda::kTileColumns != 0) {
      return nullptr;
    }
    auto block = std::make_unique<FusedFeedForward>();
    RETURN_IF_ERROR(block->Load(spec.norm, gate_up, {RowOrder::Kind::kPairedParts}, spec.down,
                                scratch, loader));
    return block;
  }

 private:
  absl::StatusOr<std::span<const Bf16>> RunInner(CudaDevice& device, const Pass& pass,
                                                 const LinearSpec& spec,
                                                 const cuda::NormedProjection& input) override {
    const std::span<Bf16> gated = pass.scratch.gate.first(spec->output_bytes() / sizeof(Bf16) / 2);
    RETURN_IF_ERROR(ProjectGated(device, spec, input, gated));
    return gated;
  }
};

absl::StatusOr<FusedScratch> AllocateScratch(const ModelSpec& spec, Device& device, size_t tokens) {
  size_t qkv_width = 0;
  for (const LayerSpec& layer : spec.layers) {
    const AttentionLayerSpec& a = layer.attention;
    if (!a.query_norm) continue;
    qkv_width =
        std::max<size_t>(qkv_width, size_t{1} * (a.query_heads + 2 * a.kv_heads) * a.head_dim);
  }
  FusedScratch scratch;
  ASSIGN_OR_RETURN(scratch.scaled, device.Allocate<Bf16>(tokens * spec.hidden_size));
  ASSIGN_OR_RETURN(scratch.squares,
                   device.Allocate<float>(scratch.scaled.size() / cuda::kColumnsPerSquare));
  ASSIGN_OR_RETURN(scratch.qkv, device.Allocate<Bf16>(tokens * qkv_width));
  return scratch;
}

}  // namespace

absl::StatusOr<Blocks> BuildFusedLayers(const ModelSpec& spec, Loader& loader,
                                        const Limits& limits) {
  if (spec.hidden_size % cuda::kTileColumns != 0) return BuildPlainLayers(spec, loader, limits);
  ASSIGN_OR_RETURN(const FusedScratch scratch,
                   AllocateScratch(spec, loader.device(), limits.max_batch_tokens));
  Blocks blocks;
  FusedBlock* before = nullptr;
  const auto add = [&](std::unique_ptr<FusedBlock> fused, const auto& make_plain) -> absl::Status {
    if (fused != nullptr && before != nullptr) fused->Follow(*before);
    before = fused.get();
    blocks.push_back(std::move(fused));
    if (blocks.back() == nullptr) {
      ASSIGN_OR_RETURN(blocks.back(), make_plain());
    }
    return absl::OkStatus();
  };
  for (int index = 0; index < spec.layers.size(); ++index) {
    const LayerSpec& layer = spec.layers[index];
    ASSIGN_OR_RETURN(auto attention, FusedAttention::Make(layer.attention, index, scratch, loader));
    RETURN_IF_ERROR(add(std::move(attention),
                        [&] { return MakeAttentionBlock(layer.attention, index, loader); }));
    ASSIGN_OR_RETURN(auto feed_forward,
                     FusedFeedForward::Make(layer.feed_forward, scratch, loader));
    RETURN_IF_ERROR(add(std::move(feed_forward),
                        [&] { return MakeFeedForwardBlock(layer.feed_forward, loader); }));
  }
  return blocks;
}

}  // namespace nibble
