#include "backend/runtime/draft/drafter_parts.h"

#include <algorithm>

namespace nibble {

std::vector<MatrixSpec> KeyValueMatrices(const DrafterSpec& spec) {
  std::vector<MatrixSpec> matrices;
  if (!spec.has_cache()) return matrices;
  for (const LayerSpec& layer : spec.decoder.layers) {
    matrices.push_back(layer.attention().key.weight);
    matrices.push_back(layer.attention().value.weight);
  }
  return matrices;
}

absl::Status DrafterBuffers::Allocate(Allocator& allocate, const DrafterSpec& spec,
                                      const Limits& limits) {
  const size_t hidden = spec.decoder.hidden_size, tokens = limits.max_batch_tokens;
  size_t cached = 0;
  for (const MatrixSpec& matrix : KeyValueMatrices(spec)) cached += matrix.rows;
  const size_t tap_columns = spec.tap_norms.empty() ? 0 : spec.projection->weight.columns;
  ASSIGN_OR_RETURN(scratch, Scratch::Create(allocate, spec.decoder, limits.draft_positions));
  RETURN_IF_ERROR(allocate(residual, limits.draft_positions * hidden));
  RETURN_IF_ERROR(allocate(normed, limits.draft_positions * hidden));
  RETURN_IF_ERROR(allocate(normed_taps, tokens * tap_columns));
  RETURN_IF_ERROR(allocate(features, spec.has_cache() ? tokens * hidden : 0));
  return allocate(keys_and_values, tokens * cached);
}

absl::Status DrafterCore::Load(const DrafterSource& source) {
  const DrafterSpec& spec = source.spec;
  Loader& loader = source.loader;
  decoder_ = spec.decoder;
  slots_ = source.limits.slots;
  Allocator allocate{&loader.device()};
  RETURN_IF_ERROR(buffers_.Allocate(allocate, spec, source.limits));

  const Limits limits = DrafterLimits(source.limits);
  ASSIGN_OR_RETURN(blocks_, source.build_layers(decoder_, loader, limits));
  for (int index = 0; index < std::ssize(decoder_.layers); ++index) {
    const std::optional<int> shared = decoder_.layers[index].attention().cache_layer;
    cache_indices_.push_back(shared.value_or(source.target_layers + index));
  }
  caches_.resize(cache_indices_.size());
  if (spec.has_cache()) RETURN_IF_ERROR(LoadCacheWriter(source));

  for (const NormSpec& norm : spec.tap_norms) {
    ASSIGN_OR_RETURN(tap_norms_.emplace_back(), Norm::Load(norm, loader));
  }
  if (spec.projection) {
    tap_columns_ = spec.projection->weight.columns;
    ASSIGN_OR_RETURN(tap_projection_, Projection::Load(*spec.projection, loader));
  }
  embedding_ = source.embedding;
  head_ = Projection(source.head);
  ASSIGN_OR_RETURN(final_norm_, Norm::Load(decoder_.final_norm, loader));
  if (spec.head_tokens) {
    ASSIGN_OR_RETURN(const std::vector<int32_t> tokens, source.stored.Tokens(*spec.head_tokens));
    ASSIGN_OR_RETURN(head_tokens_, loader.device().CopyOf<int32_t>(tokens));
  }
  return absl::OkStatus();
}

// The layers' key and value projections are loaded a second time, as one matrix, so that a step's
// tokens need one product for them all.
absl::Status DrafterCore::LoadCacheWriter(const DrafterSource& source) {
  Loader& loader = source.loader;
  std::vector<float> biases;
  for (const LayerSpec& layer : decoder_.layers) {
    const AttentionLayerSpec& attention = layer.attention();
    for (const ProjectionSpec* part : {&attention.key, &attention.value}) {
      if (!part->bias) continue;
      ASSIGN_OR_RETURN(const std::vector<float> bias, source.weights.Vector(*part->bias));
      biases.insert(biases.end(), bias.begin(), bias.end());
    }
    ASSIGN_OR_RETURN(const std::optional<Norm> norm, LoadNorm(attention.key_norm, loader));
    key_norms_.push_back(norm.value_or(Norm()));
  }
  ASSIGN_OR_RETURN(const MatrixSource stacked,
                   source.weights.Stacked(KeyValueMatrices(source.spec)));
  ASSIGN_OR_RETURN(std::unique_ptr<Matrix> matrix, loader.device().Load(stacked));
  loader.Account({}, matrix->bytes());
  Array<float> bias;
  if (!biases.empty()) {
    ASSIGN_OR_RETURN(bias, loader.device().CopyOf<float>(biases));
  }
  keys_and_values_ = Projection(std::move(matrix), std::move(bias));
  ASSIGN_OR_RETURN(turns_, loader.LoadTurns(decoder_.layers[0].attention().rotation));
  return absl::OkStatus();
}

Pass DrafterCore::OwnPass(const Pass& pass) {
  for (size_t layer = 0; layer < caches_.size(); ++layer) {
    caches_[layer] = pass.caches[cache_indices_[layer]];
  }
  // A longer pass only writes the cache, and needs no residual stream.
  const size_t elements = static_cast<size_t>(pass.tokens) * decoder_.hidden_size;
  return {.device = pass.device,
          .tokens = pass.tokens,
          .rows = pass.rows,
          .decode_rows = pass.decode_rows,
          .ids = pass.ids,
          .recent = pass.recent,
          .positions = pass.positions,
          .residual = buffers_.residual.first(elements <= buffers_.residual.size() ? elements : 0),
          .scratch = buffers_.scratch,
          .caches = caches_,
          .chained = pass.chained,
          .width = pass.width};
}

absl::StatusOr<std::span<Bf16>> DrafterCore::ProjectTaps(const Pass& own,
                                                         std::span<const Bf16> taps) const {
  const std::span<Bf16> normed = buffers_.normed_taps.first(tap_norms_.empty() ? 0 : taps.size());
  if (tap_norms_.size() == 1) {
    RETURN_IF_ERROR(tap_norms_[0].Run(own.device, taps, normed));
  } else {
    size_t first = 0;
    for (const Norm& norm : tap_norms_) {
      RETURN_IF_ERROR(Execute(
          own.device, JoinParams{own.tokens, norm.columns(), tap_columns_, tap_columns_},
          JoinBuffers{
              .x = taps.subspan(first), .first_norm = norm.inner(), .y = normed.subspan(first)}));
      first += norm.columns();
    }
  }
  const std::span<Bf16> features = Take(buffers_.features, own.tokens, decoder_.hidden_size);
  RETURN_IF_ERROR(tap_projection_.Run(own, normed.empty() ? taps : normed, features));
  return features;
}

absl::Status DrafterCore::AppendKeys(const Pass& own, std::span<const Bf16> x) const {
  const int pitch = keys_and_values_.rows(), layers = static_cast<int>(own.caches.size());
  const std::span<Bf16> projected = Take(buffers_.keys_and_values, own.tokens, pitch);
  RETURN_IF_ERROR(keys_and_values_.Run(own, x, projected));
  for (int first = 0; first < layers; first += AppendKeysParams::kMaxLayers) {
    const AppendKeysParams params{own.tokens,
                                  std::min(layers - first, AppendKeysParams::kMaxLayers), pitch,
                                  own.caches[0].shape, decoder_.layers[0].attention().rotation};
    AppendKeysBuffers buffers{projected.subspan(size_t{2} * first * params.key_columns()),
                              own.positions, turns_.span()};
    for (int i = 0; i < params.layers; ++i) {
      const LayerCache& cache = own.caches[first + i];
      buffers.layers[i] = {key_norms_[first + i].inner(), cache.places, cache.data};
    }
    RETURN_IF_ERROR(Execute(own.device, params, buffers));
  }
  return absl::OkStatus();
}

absl::Status DrafterCore::RunHead(Device& device, std::span<const Bf16> normed,
                                  std::span<float> logits) const {
  RETURN_IF_ERROR(head_.Run(device, normed, logits));
  if (!decoder_.logit_cap) return absl::OkStatus();
  const auto rows = static_cast<int>(logits.size() / head_rows());
  return Execute(device, SoftCapParams{rows, head_rows(), *decoder_.logit_cap},
                 SoftCapBuffers{logits});
}

std::span<float> DrafterCore::Logits(const DraftRound& round, int first_draft, int drafts) const {
  const size_t each = static_cast<size_t>(round.step.rows) * head_rows();
  return round.logits.subspan(first_draft * each, drafts * each);
}

absl::Status DrafterCore::Sample(const DraftRound& round, int draft) const {
  const int rows = round.step.rows;
  const bool reduced = head_tokens_.size() > 0;
  const SampleParams params{rows, head_rows(), reduced ? head_rows() : round.sampleable, slots_,
                            round.step.width};
  return Execute(
      round.step.device, params,
      SampleBuffers{.logits = Logits(round, draft),
                    .rows = round.samples.subspan(static_cast<size_t>(draft) * rows, rows),
                    .states = reduced ? std::span<const TokenState>() : round.states,
                    .tokens = round.ids.subspan(draft + 1, params.output_elements()),
                    .drafts = round.ids,
                    .token_ids = head_tokens_.span()});
}

}  // namespace nibble
