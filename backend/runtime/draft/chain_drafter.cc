// MTP, EAGLE-3 and Gemma 4's assistant, as ChainSpec describes them.
//
// Absorb writes the cache, and keeps the feature of each slot's last position. A step's first pass
// starts from that feature, so it computes that position again, this time through the whole layer.
#include "backend/runtime/draft/drafter_parts.h"

namespace nibble {
namespace {

struct ChainBuffers {
  absl::Status Allocate(Allocator& allocate, const DrafterSpec& spec, const Limits& limits) {
    const auto& chain = std::get<ChainSpec>(spec.method);
    const size_t width = spec.decoder.embedding.columns, positions = limits.draft_positions;
    const size_t tokens = spec.has_cache() ? limits.max_batch_tokens : positions;
    RETURN_IF_ERROR(allocate(saved, limits.slots * width));
    RETURN_IF_ERROR(allocate(joined, tokens * 2 * width));
    RETURN_IF_ERROR(allocate(output, chain.output ? positions * width : 0));
    return allocate(cluster_scores,
                    chain.clusters ? positions * chain.clusters->centroids.weight.rows : 0);
  }

  Array<Bf16>
      saved;  // For each slot: its feature, before the target's final norm if it takes that.
  Array<Bf16> joined, output;
  Array<float> cluster_scores;
};

class ChainDrafter final : public Drafter {
 public:
  explicit ChainDrafter(const DrafterSource& source)
      : needs_(source.needs),
        spec_(std::get<ChainSpec>(source.spec.method)),
        has_cache_(source.spec.has_cache()),
        width_(source.spec.decoder.embedding.columns),
        embedding_scale_(source.spec.decoder.embedding_scale),
        target_norm_(source.target_norm) {}

  absl::Status Load(const DrafterSource& source) {
    Loader& loader = source.loader;
    Allocator allocate{&loader.device()};
    RETURN_IF_ERROR(core_.Load(source));
    RETURN_IF_ERROR(buffers_.Allocate(allocate, source.spec, source.limits));
    // A padding row reads slot 0, whether or not that has been used.
    const std::vector<Bf16> zeros(buffers_.saved.size());
    RETURN_IF_ERROR(loader.device().Upload(std::as_bytes(std::span(zeros)),
                                           std::as_writable_bytes(buffers_.saved.span())));
    if (spec_.embedding_norm) {
      ASSIGN_OR_RETURN(embedding_norm_, Norm::Load(*spec_.embedding_norm, loader));
    }
    if (spec_.feature_norm) {
      ASSIGN_OR_RETURN(feature_norm_, Norm::Load(*spec_.feature_norm, loader));
    }
    if (spec_.input) {
      ASSIGN_OR_RETURN(input_, Projection::Load(*spec_.input, loader));
      ASSIGN_OR_RETURN(layer_norm_,
                       Norm::Load(source.spec.decoder.layers[0].attention().norm, loader));
    }
    if (spec_.output) {
      ASSIGN_OR_RETURN(output_, Projection::Load(*spec_.output, loader));
    }
    if (!spec_.clusters) return absl::OkStatus();
    ASSIGN_OR_RETURN(centroids_, Projection::Load(spec_.clusters->centroids, loader));
    ASSIGN_OR_RETURN(const auto tokens, source.stored.Tokens(spec_.clusters->tokens));
    ASSIGN_OR_RETURN(cluster_tokens_, loader.device().CopyOf<int32_t>(tokens));
    return absl::OkStatus();
  }

  const DrafterNeeds& needs() const override { return needs_; }

  absl::Status Draft(const DraftRound& round) override {
    JoinBuffers inputs{
        .x = buffers_.saved.span(), .sources = round.slots, .first_norm = target_norm_.inner()};
    for (int draft = 0; draft < std::ssize(round.passes); ++draft) {
      Pass pass = core_.OwnPass(round.passes[draft]);
      inputs.ids = pass.ids;
      inputs.recent = round.ids;
      if (!spec_.input) inputs.copy = pass.residual;
      ASSIGN_OR_RETURN(pass.given_input, Join(pass, inputs));
      if (spec_.input) RETURN_IF_ERROR(input_.Run(pass, pass.given_input, pass.residual));
      for (const auto& block : core_.blocks()) RETURN_IF_ERROR(block->Run(pass));

      const std::span<Bf16> normed = core_.buffers().normed.first(pass.residual.size());
      RETURN_IF_ERROR(core_.final_norm().Run(pass.device, pass.residual, normed));
      RETURN_IF_ERROR(core_.RunHead(pass.device, normed, core_.Logits(round, draft)));
      if (spec_.clusters) RETURN_IF_ERROR(KeepClusters(pass, normed, core_.Logits(round, draft)));
      RETURN_IF_ERROR(core_.Sample(round, draft));

      inputs = {.x = spec_.normed_output ? normed : pass.residual};
      if (spec_.output && draft + 1 < std::ssize(round.passes)) {
        const std::span<Bf16> output = Take(buffers_.output, pass.tokens, width_);
        RETURN_IF_ERROR(output_.Run(pass, normed, output));
        inputs.x = output;
      }
    }
    return absl::OkStatus();
  }

  absl::Status Absorb(const StepOutcome& outcome) override {
    const Pass pass = core_.OwnPass(outcome.step);
    std::span<const Bf16> features = outcome.step.residual;
    if (!needs_.last_residual) {
      ASSIGN_OR_RETURN(features, core_.ProjectTaps(pass, outcome.taps));
    }
    if (has_cache_) RETURN_IF_ERROR(WriteCache(pass, outcome, features));
    if (outcome.slots.empty()) return absl::OkStatus();
    const auto rows = static_cast<int>(outcome.slots.size());
    return Execute(
        pass.device, CopyRowsParams{rows, width_, width_, width_},
        CopyRowsBuffers{features, buffers_.saved.span(), outcome.last_tokens, outcome.slots});
  }

 private:
  // Completes `inputs` with the weights, and returns ChainSpec's u.
  absl::StatusOr<std::span<const Bf16>> Join(const Pass& pass, JoinBuffers inputs) const {
    inputs.table = &core_.embedding();
    inputs.embedding_norm = embedding_norm_.inner();
    inputs.second_norm = feature_norm_.inner();
    inputs.y = Take(buffers_.joined, pass.tokens, 2 * width_);
    RETURN_IF_ERROR(
        Execute(pass.device,
                JoinParams{pass.tokens, width_, width_, 2 * width_, inputs.table->shape(),
                           embedding_scale_, spec_.normed_residual},
                inputs));
    return inputs.y;
  }

  absl::Status WriteCache(const Pass& pass, const StepOutcome& outcome,
                          std::span<const Bf16> features) const {
    ASSIGN_OR_RETURN(const std::span<const Bf16> joined,
                     Join(pass, {.ids = outcome.next_ids,
                                 .recent = outcome.next_recent,
                                 .x = features,
                                 .first_norm = target_norm_.inner()}));
    if (!spec_.input) return core_.AppendKeys(pass, joined);
    const std::span<Bf16> x = Take(core_.buffers().features, pass.tokens, input_.rows());
    RETURN_IF_ERROR(input_.Run(pass, joined, x));
    RETURN_IF_ERROR(layer_norm_.Run(pass.device, x, x));
    return core_.AppendKeys(pass, x);
  }

  absl::Status KeepClusters(const Pass& pass, std::span<const Bf16> normed,
                            std::span<float> logits) const {
    const std::span<float> scores = Take(buffers_.cluster_scores, pass.tokens, centroids_.rows());
    RETURN_IF_ERROR(centroids_.Run(pass.device, normed, scores));
    return Execute(
        pass.device,
        KeepClustersParams{pass.tokens, core_.head_rows(), centroids_.rows(), spec_.clusters->kept},
        KeepClustersBuffers{scores, cluster_tokens_.span(), logits});
  }

  const DrafterNeeds needs_;
  const ChainSpec spec_;
  const bool has_cache_;
  const int width_;  // Of an embedding, and of a feature.
  const float embedding_scale_;

  DrafterCore core_;
  ChainBuffers buffers_;
  // Those that the drafter lacks have no weight, so Join leaves them out.
  Norm target_norm_, embedding_norm_, feature_norm_;
  Norm layer_norm_;
  Projection input_, output_, centroids_;
  Array<int32_t> cluster_tokens_;
};

}  // namespace

void CountChainBuffers(Allocator& count, const DrafterSpec& spec, const Limits& limits) {
  ChainBuffers().Allocate(count, spec, limits).IgnoreError();
}

absl::StatusOr<std::unique_ptr<Drafter>> LoadChainDrafter(const DrafterSource& source) {
  auto drafter = std::make_unique<ChainDrafter>(source);
  RETURN_IF_ERROR(drafter->Load(source));
  return drafter;
}

}  // namespace nibble
