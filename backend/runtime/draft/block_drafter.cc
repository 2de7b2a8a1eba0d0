// DFlash and DFlash 2, as BlockSpec describes them.
//
// A block has the positions of the step that verifies it, so it runs as that step's pass. Its keys
// go into the cache at those positions, where Absorb then replaces them.
#include "backend/runtime/draft/drafter_parts.h"

namespace nibble {
namespace {

struct BlockBuffers {
  absl::Status Allocate(Allocator& allocate, const DrafterSpec& spec, const Limits& limits) {
    const auto& block = std::get<BlockSpec>(spec.method);
    const size_t positions = limits.draft_positions, hidden = spec.decoder.hidden_size;
    RETURN_IF_ERROR(allocate(head_input, positions * hidden));
    if (!block.convolutions.empty()) {
      RETURN_IF_ERROR(allocate(filtered, positions * hidden));
      RETURN_IF_ERROR(allocate(branch, positions * hidden));
      RETURN_IF_ERROR(allocate(dynamic, positions * block.convolutions[0].dynamic.weight.rows));
    }
    if (!block.selector) return absl::OkStatus();
    RETURN_IF_ERROR(allocate(selector_hidden, positions * block.selector->hidden.weight.rows));
    return allocate(scores, positions);
  }

  Array<Bf16> head_input;  // [width - 1][rows][hidden]
  Array<Bf16> filtered, branch, dynamic;
  Array<Bf16> selector_hidden;
  Array<PositionScores> scores;
};

// Runs a block between DFlash 2's two convolutions.
struct Convolution {
  absl::Status Run(const Pass& pass, Block& block, std::span<Bf16> normed,
                   const BlockBuffers& buffers) const {
    const std::span<Bf16> weights = Take(buffers.dynamic, pass.tokens, dynamic.rows());
    const std::span<Bf16> filtered = buffers.filtered.first(normed.size());
    const size_t half = base.size() / 2;
    BlockConvolutionParams params{pass.rows, pass.width, norm.columns(),
                                  kernel,    group,      dynamic.rows()};
    // The block adds to a residual stream of zeros, which leaves its output by itself.
    Pass inner = pass;
    inner.given_input = filtered;
    inner.residual = buffers.branch.first(normed.size());

    RETURN_IF_ERROR(norm.Run(pass.device, pass.residual, normed));
    RETURN_IF_ERROR(dynamic.Run(pass, normed, weights));
    RETURN_IF_ERROR(Execute(
        pass.device, params,
        BlockConvolutionBuffers{normed, base.first(half), weights, filtered, inner.residual}));
    RETURN_IF_ERROR(block.Run(inner));
    params.adds = true;
    return Execute(pass.device, params,
                   BlockConvolutionBuffers{inner.residual, base.span().last(half),
                                           weights.subspan(dynamic.rows() / 2), pass.residual});
  }

  int kernel = 0, group = 0;
  Norm norm;
  Projection dynamic;
  Array<float> base;
};

struct Selector {
  absl::Status Load(const SelectorSpec& spec, Loader& loader, int positions) {
    ASSIGN_OR_RETURN(predecessors, loader.LoadMatrix(spec.predecessors));
    ASSIGN_OR_RETURN(successors, loader.LoadMatrix(spec.successors));
    ASSIGN_OR_RETURN(hidden, Projection::Load(spec.hidden, loader));
    ASSIGN_OR_RETURN(
        counts, loader.device().CopyOf<int32_t>(std::vector<int32_t>(positions, spec.candidates)));
    ASSIGN_OR_RETURN(zeros, loader.device().CopyOf<int32_t>(std::vector<int32_t>(positions)));
    return absl::OkStatus();
  }

  std::unique_ptr<Matrix> predecessors, successors;
  Projection hidden;
  Array<int32_t> counts, zeros;  // For ScoreBuffers, which finds the candidates.
};

class BlockDrafter final : public Drafter {
 public:
  explicit BlockDrafter(const DrafterSource& source)
      : needs_(source.needs),
        spec_(std::get<BlockSpec>(source.spec.method)),
        hidden_(source.spec.decoder.hidden_size),
        embedding_scale_(source.spec.decoder.embedding_scale) {}

  absl::Status Load(const DrafterSource& source) {
    Loader& loader = source.loader;
    const int positions = source.limits.draft_positions;
    Allocator allocate{&loader.device()};
    RETURN_IF_ERROR(core_.Load(source));
    RETURN_IF_ERROR(buffers_.Allocate(allocate, source.spec, source.limits));
    ASSIGN_OR_RETURN(context_norm_, Norm::Load(spec_.context_norm, loader));
    for (int width = 2; width <= 1 + source.limits.max_drafts; ++width) {
      std::vector<int32_t> ids(positions, spec_.mask_token);
      for (int token = 0; token < positions; token += width) ids[token] = -1 - token;
      ASSIGN_OR_RETURN(block_ids_[width], loader.device().CopyOf<int32_t>(ids));
    }
    for (size_t index = 0; index < spec_.convolutions.size(); ++index) {
      const ConvolutionSpec& spec = spec_.convolutions[index];
      const LayerSpec& layer = source.spec.decoder.layers[index / 2];
      const NormSpec& norm = index % 2 == 0 ? layer.attention().norm : layer.feed_forward->norm;
      Convolution& convolution = convolutions_.emplace_back(Convolution{spec.kernel, spec.group});
      ASSIGN_OR_RETURN(convolution.norm, Norm::Load(norm, loader));
      ASSIGN_OR_RETURN(convolution.dynamic, Projection::Load(spec.dynamic, loader));
      ASSIGN_OR_RETURN(const std::vector<float> base, source.stored.Base(spec));
      ASSIGN_OR_RETURN(convolution.base, loader.device().CopyOf<float>(base));
    }
    return spec_.selector ? selector_.Load(*spec_.selector, loader, positions) : absl::OkStatus();
  }

  const DrafterNeeds& needs() const override { return needs_; }

  absl::Status Draft(const DraftRound& round) override {
    const Pass pass = core_.OwnPass(round.step);
    const int drafts = pass.width - 1;
    const std::span<Bf16> normed = core_.buffers().normed.first(pass.residual.size());
    RETURN_IF_ERROR(Execute(
        pass.device,
        EmbeddingParams{pass.tokens, core_.embedding().shape(), pass.tokens, embedding_scale_},
        EmbeddingBuffers{block_ids_[pass.width].first(pass.tokens), round.ids, &core_.embedding(),
                         pass.residual}));
    for (size_t index = 0; index < core_.blocks().size(); ++index) {
      Block& block = *core_.blocks()[index];
      RETURN_IF_ERROR(convolutions_.empty()
                          ? block.Run(pass)
                          : convolutions_[index].Run(pass, block, normed, buffers_));
    }
    RETURN_IF_ERROR(core_.final_norm().Run(pass.device, pass.residual, normed));
    ASSIGN_OR_RETURN(const std::span<const Bf16> states, ByDraft(pass, normed));
    RETURN_IF_ERROR(core_.RunHead(pass.device, states, core_.Logits(round, 0, drafts)));
    if (spec_.selector) return Select(round, pass, states);
    for (int draft = 0; draft < drafts; ++draft) RETURN_IF_ERROR(core_.Sample(round, draft));
    return absl::OkStatus();
  }

  absl::Status Absorb(const StepOutcome& outcome) override {
    const Pass pass = core_.OwnPass(outcome.step);
    ASSIGN_OR_RETURN(const std::span<Bf16> context, core_.ProjectTaps(pass, outcome.taps));
    RETURN_IF_ERROR(context_norm_.Run(pass.device, context, context));
    return core_.AppendKeys(pass, context);
  }

 private:
  // Returns the states that predict the drafts, in the order of DraftRound::samples.
  absl::StatusOr<std::span<const Bf16>> ByDraft(const Pass& pass,
                                                std::span<const Bf16> normed) const {
    const size_t hidden = hidden_, drafts = pass.width - 1, each = pass.rows * hidden;
    if (!spec_.predicts_next) normed = normed.subspan(hidden);
    if (pass.rows == 1) return normed.first(drafts * each);
    const std::span<Bf16> ordered = buffers_.head_input.first(drafts * each);
    for (size_t draft = 0; draft < drafts; ++draft) {
      RETURN_IF_ERROR(
          Execute(pass.device, CopyRowsParams{pass.rows, hidden_, pass.width * hidden_, hidden_},
                  CopyRowsBuffers{normed.subspan(draft * hidden), ordered.subspan(draft * each)}));
    }
    return ordered;
  }

  absl::Status Select(const DraftRound& round, const Pass& pass,
                      std::span<const Bf16> states) const {
    const int entries = (pass.width - 1) * pass.rows;
    const std::span<const float> logits = core_.Logits(round, 0, pass.width - 1);
    const std::span<PositionScores> scores = buffers_.scores.first(entries);
    const std::span<Bf16> hidden = Take(buffers_.selector_hidden, entries, selector_.hidden.rows());
    RETURN_IF_ERROR(selector_.hidden.Run(pass, states, hidden));
    RETURN_IF_ERROR(Execute(pass.device, ScoreParams{entries, core_.head_rows()},
                            ScoreBuffers{logits, selector_.zeros.first(entries),
                                         selector_.counts.first(entries), scores}));
    return Execute(
        pass.device,
        SelectDraftsParams{pass.rows, pass.width, spec_.selector->candidates, round.sampleable,
                           selector_.predecessors->shape(), selector_.successors->shape(),
                           spec_.selector->pair_scale},
        SelectDraftsBuffers{logits, scores, hidden, selector_.predecessors.get(),
                            selector_.successors.get(), round.samples, round.states, round.ids});
  }

  const DrafterNeeds needs_;
  const BlockSpec spec_;
  const int hidden_;
  const float embedding_scale_;

  DrafterCore core_;
  BlockBuffers buffers_;
  // By width: each block's first id stands for that of DraftRound::ids, and the others are masks.
  std::array<Array<int32_t>, 2 + kMaxDrafts> block_ids_;
  Norm context_norm_;
  std::vector<Convolution> convolutions_;
  Selector selector_;
};

}  // namespace

void CountBlockBuffers(Allocator& count, const DrafterSpec& spec, const Limits& limits) {
  BlockBuffers().Allocate(count, spec, limits).IgnoreError();
}

absl::StatusOr<std::unique_ptr<Drafter>> LoadBlockDrafter(const DrafterSource& source) {
  auto drafter = std::make_unique<BlockDrafter>(source);
  RETURN_IF_ERROR(drafter->Load(source));
  return drafter;
}

}  // namespace nibble
