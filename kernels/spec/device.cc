#include "kernels/spec/device.h"

#include <cstdint>

#include "kernels/spec/buffer_check.h"

namespace nibble {
namespace {

size_t Product(int a, int b, int c = 1) { return static_cast<size_t>(a) * b * c; }

absl::Status CheckPageTokens(const char* kernel, const CacheShape& cache, int page_tokens) {
  if (cache.page_tokens == page_tokens) return absl::OkStatus();
  return Invalid(kernel, ": page_tokens is ", cache.page_tokens, ", but this device's pages hold ",
                 page_tokens);
}

}  // namespace

absl::StatusOr<std::shared_ptr<void>> Device::AllocateElements(size_t count, size_t bytes_each,
                                                               bool staging) {
  if (count > PTRDIFF_MAX / bytes_each) {
    return absl::ResourceExhaustedError(absl::StrCat("cannot allocate ", count, " elements of ",
                                                     bytes_each, " bytes: the size overflows"));
  }
  return AllocateBytes(count * bytes_each, staging);
}

LinearPlan Device::Compile(const LinearSpec& spec) const {
  return {spec, spec->tokens == 1 ? LinearPath::kGemv : LinearPath::kQmm};
}

absl::Status Device::Execute(const ConvertSpec& spec, const ConvertBuffers& buffers) {
  const size_t input_bytes = spec->elements * BytesOf(spec->from);
  RETURN_IF_ERROR(CheckBuffers("convert", {{"x", buffers.x.size(), input_bytes},
                                           {"y", buffers.y.size(), spec->output_bytes()}}));
  return Launch(*spec, buffers);
}

absl::Status Device::Execute(const RmsNormSpec& spec, const RmsNormBuffers& buffers) {
  const size_t count = spec->output_elements();
  const size_t weights = spec->weighted ? spec->columns : 0;
  RETURN_IF_ERROR(CheckBuffers("rms norm", {{"x", buffers.x.size(), count},
                                            {"weight", buffers.weight.size(), weights},
                                            {"y", buffers.y.size(), count}}));
  return Launch(*spec, buffers);
}

absl::Status Device::Execute(const GatedActivationSpec& spec,
                             const GatedActivationBuffers& buffers) {
  const size_t count = spec->output_elements();
  RETURN_IF_ERROR(CheckBuffers("gated activation", {{"gate", buffers.gate.size(), count},
                                                    {"up", buffers.up.size(), count},
                                                    {"y", buffers.y.size(), count}}));
  return Launch(*spec, buffers);
}

absl::Status Device::Execute(const AddSpec& spec, const AddBuffers& buffers) {
  const size_t count = spec->output_elements();
  RETURN_IF_ERROR(
      CheckBuffers("add", {{"x", buffers.x.size(), count}, {"y", buffers.y.size(), count}}));
  return Launch(*spec, buffers);
}

absl::Status Device::Execute(const GatherSpec& spec, const GatherBuffers& buffers) {
  const size_t indices = spec->output_rows;
  RETURN_IF_ERROR(
      CheckBuffers("gather", {{"x", buffers.x.size(), Product(spec->input_rows, spec->columns)},
                              {"indices", buffers.indices.size(), indices},
                              {"y", buffers.y.size(), spec->output_elements()}}));
  return Launch(*spec, buffers);
}

absl::Status Device::Execute(const RopeSpec& spec, const RopeBuffers& buffers) {
  const size_t count = spec->output_elements();
  const size_t tokens = spec->tokens, pairs = spec->rotation.rotary_dim / 2;
  RETURN_IF_ERROR(CheckBuffers("rope", {{"x", buffers.x.size(), count},
                                        {"positions", buffers.positions.size(), tokens},
                                        {"turns", buffers.turns.size(), pairs},
                                        {"y", buffers.y.size(), count}}));
  return Launch(*spec, buffers);
}

absl::Status Device::Execute(const LinearPlan& plan, const LinearBuffers& buffers) {
  const LinearParams& params = *plan.spec;
  if (plan.path == LinearPath::kGemv && params.tokens != 1) {
    return Invalid("linear: GEMV takes one token, but there are ", params.tokens);
  }
  const size_t biases = params.has_bias ? params.matrix.rows : 0;
  RETURN_IF_ERROR(CheckWeights("linear", buffers.weights, params.matrix));
  RETURN_IF_ERROR(CheckBuffers(
      "linear", {{"x", buffers.x.size(), Product(params.tokens, params.matrix.columns)},
                 {"bias", buffers.bias.size(), biases},
                 {"y", buffers.y.size(), params.output_bytes()}}));
  return Launch(plan, buffers);
}

absl::Status Device::Execute(const EmbeddingSpec& spec, const EmbeddingBuffers& buffers) {
  const size_t tokens = spec->tokens, recent = spec->recent_count;
  RETURN_IF_ERROR(CheckWeights("embedding", buffers.weights, spec->matrix));
  RETURN_IF_ERROR(CheckBuffers("embedding", {{"ids", buffers.ids.size(), tokens},
                                             {"recent", buffers.recent.size(), recent},
                                             {"y", buffers.y.size(), spec->output_elements()}}));
  return Launch(*spec, buffers);
}

absl::Status Device::Execute(const LowRankSpec& spec, const LowRankBuffers& buffers) {
  RETURN_IF_ERROR(CheckLowRank(*spec, buffers, /*parts=*/1));
  return Launch(*spec, buffers);
}

absl::Status Device::Execute(const TakeRowsSpec& spec, const TakeRowsBuffers& buffers) {
  const size_t tokens = spec->tokens, sources = spec->has_sources ? spec->rows : 0;
  RETURN_IF_ERROR(CheckBuffers("take rows", {{"x", buffers.x.size(), spec->output_bytes()},
                                             {"adapters", buffers.adapters.size(), tokens},
                                             {"sources", buffers.sources.size(), sources},
                                             {"y", buffers.y.size(), spec->output_bytes()}}));
  return Launch(*spec, buffers);
}

absl::Status Device::Execute(const CacheAppendSpec& spec, const CacheAppendBuffers& buffers) {
  const size_t tokens = spec->tokens;
  const size_t count = Product(spec->tokens, spec->cache.kv_heads, spec->cache.head_dim);
  RETURN_IF_ERROR(CheckPageTokens("cache append", spec->cache, page_tokens()));
  RETURN_IF_ERROR(
      CheckBuffers("cache append", {{"k", buffers.k.size(), count},
                                    {"v", buffers.v.size(), count},
                                    {"places", buffers.places.size(), tokens},
                                    {"cache", buffers.cache.size(), spec->output_elements()}}));
  return Launch(*spec, buffers);
}

absl::Status Device::Execute(const AttentionSpec& spec, const AttentionBuffers& buffers) {
  const size_t count = spec->output_elements();
  const size_t rows = spec->rows, page_entries = spec->page_entries;
  RETURN_IF_ERROR(CheckPageTokens("attention", spec->cache, page_tokens()));
  RETURN_IF_ERROR(
      CheckBuffers("attention", {{"q", buffers.q.size(), count},
                                 {"cache", buffers.cache.size(), spec->cache.elements()},
                                 {"rows", buffers.rows.size(), rows},
                                 {"pages", buffers.pages.size(), page_entries},
                                 {"y", buffers.y.size(), count}}));
  return Launch(*spec, buffers);
}

absl::Status Device::Execute(const SigmoidGateSpec& spec, const SigmoidGateBuffers& buffers) {
  RETURN_IF_ERROR(
      CheckBuffers("sigmoid gate", {{"gate", buffers.gate.size(), spec->gate_elements()},
                                    {"y", buffers.y.size(), spec->output_elements()}}));
  return Launch(*spec, buffers);
}

absl::Status Device::Execute(const RecurrenceSpec& spec, const RecurrenceBuffers& buffers) {
  const RecurrentHeads& heads = spec->heads;
  const auto input = [&](int pitch, int width) { return Product(spec->tokens - 1, pitch) + width; };
  const size_t value_heads = heads.value_heads, rows = spec->rows, entries = spec->page_entries;
  RETURN_IF_ERROR(CheckBuffers(
      "recurrence",
      {{"qkv", buffers.qkv.size(), input(spec->qkv_pitch, heads.channels())},
       {"gate", buffers.gate.size(), input(spec->gate_pitch, heads.value_width())},
       {"decay", buffers.decay.size(), input(spec->decay_pitch, heads.value_heads)},
       {"strength", buffers.strength.size(), input(spec->strength_pitch, heads.value_heads)},
       {"convolution", buffers.convolution.size(), Product(heads.channels(), kConvolutionWidth)},
       {"decay_log", buffers.decay_log.size(), value_heads},
       {"decay_bias", buffers.decay_bias.size(), value_heads},
       {"norm_weight", buffers.norm_weight.size(), static_cast<size_t>(heads.dim)},
       {"rows", buffers.rows.size(), rows},
       {"pages", buffers.pages.size(), entries},
       {"pool", buffers.pool.size(), spec->pool.bytes()},
       {"y", buffers.y.size(), spec->output_elements()}}));
  RETURN_IF_ERROR(CheckAligned("recurrence", {{"qkv", buffers.qkv.data()},
                                              {"gate", buffers.gate.data()},
                                              {"convolution", buffers.convolution.data()},
                                              {"norm_weight", buffers.norm_weight.data()},
                                              {"pool", buffers.pool.data()},
                                              {"y", buffers.y.data()}}));
  return Launch(*spec, buffers);
}

absl::Status Device::Execute(const SampleSpec& spec, const SampleBuffers& buffers) {
  const size_t rows = spec->rows, slots = spec->slots;
  const size_t whole_masks = RoundUp<size_t>(buffers.masks.size(), MaskWords(spec->vocabulary));
  RETURN_IF_ERROR(
      CheckBuffers("sample", {{"logits", buffers.logits.size(), rows * spec->vocabulary},
                              {"rows", buffers.rows.size(), rows},
                              {"states", buffers.states.size(), slots * spec->vocabulary},
                              {"recent", buffers.recent.size(), slots},
                              {"tokens", buffers.tokens.size(), spec->output_elements()},
                              {"masks", buffers.masks.size(), whole_masks}}));
  return Launch(*spec, buffers);
}

absl::Status Device::Execute(const ScoreSpec& spec, const ScoreBuffers& buffers) {
  const size_t rows = spec->rows;
  RETURN_IF_ERROR(
      CheckBuffers("score", {{"logits", buffers.logits.size(), rows * spec->vocabulary},
                             {"tokens", buffers.tokens.size(), rows},
                             {"top_counts", buffers.top_counts.size(), rows},
                             {"scores", buffers.scores.size(), spec->output_elements()}}));
  return Launch(*spec, buffers);
}

absl::Status Device::Execute(const SoftCapSpec& spec, const SoftCapBuffers& buffers) {
  RETURN_IF_ERROR(
      CheckBuffers("soft cap", {{"logits", buffers.logits.size(), spec->output_elements()}}));
  return Launch(*spec, buffers);
}

absl::Status Device::Execute(const RouterSpec& spec, const RouterBuffers& buffers) {
  const Routes& routes = spec->routes;
  const size_t count = spec->output_elements(), scales = spec->scaled ? routes.experts : 0;
  RETURN_IF_ERROR(CheckBuffers(
      "router", {{"scores", buffers.scores.size(), Product(routes.tokens, routes.experts)},
                 {"scales", buffers.scales.size(), scales},
                 {"selected", buffers.selected.size(), count},
                 {"routing", buffers.routing.size(), count}}));
  return Launch(*spec, buffers);
}

absl::Status Device::Execute(const RoutePatternSpec& spec, const RoutePatternBuffers& buffers) {
  const size_t count = spec->output_elements();
  RETURN_IF_ERROR(CheckBuffers("route pattern", {{"selected", buffers.selected.size(), count},
                                                 {"routing", buffers.routing.size(), count}}));
  return Launch(*spec, buffers);
}

absl::Status Device::Execute(const ExpertSortSpec& spec, const ExpertSortBuffers& buffers) {
  const size_t count = spec->output_elements(), offsets = spec->routes.experts + 1;
  RETURN_IF_ERROR(CheckBuffers("expert sort", {{"selected", buffers.selected.size(), count},
                                               {"offsets", buffers.offsets.size(), offsets},
                                               {"sources", buffers.sources.size(), count},
                                               {"places", buffers.places.size(), count}}));
  return Launch(*spec, buffers);
}

absl::Status Device::Execute(const SelectedGateUpSpec& spec, const SelectedGateUpBuffers& buffers) {
  RETURN_IF_ERROR(CheckBank("selected gate/up", buffers.bank, spec->bank));
  RETURN_IF_ERROR(
      CheckBuffers("selected gate/up",
                   {{"x", buffers.x.size(), Product(spec->routes.tokens, spec->bank.columns)},
                    {"selected", buffers.selected.size(), spec->routes.assignments()},
                    {"workspace", buffers.workspace.size(), spec->workspace_bytes()},
                    {"y", buffers.y.size(), spec->output_elements()}}));
  return Launch(*spec, buffers);
}

absl::Status Device::Execute(const SelectedReduceSpec& spec, const SelectedReduceBuffers& buffers) {
  const size_t count = spec->routes.assignments();
  RETURN_IF_ERROR(CheckBank("selected reduce", buffers.bank, spec->bank));
  RETURN_IF_ERROR(CheckBuffers("selected reduce",
                               {{"x", buffers.x.size(), count * spec->bank.columns},
                                {"selected", buffers.selected.size(), count},
                                {"routing", buffers.routing.size(), count},
                                {"workspace", buffers.workspace.size(), spec->workspace_bytes()},
                                {"y", buffers.y.size(), spec->output_elements()}}));
  return Launch(*spec, buffers);
}

absl::Status Device::Execute(const GroupedLinearSpec& spec, const GroupedLinearBuffers& buffers) {
  const BankShape& bank = spec->bank;
  const size_t count = spec->routes.assignments(), offsets = bank.experts + 1;
  const size_t inputs = bank.gated ? spec->routes.tokens : count;
  RETURN_IF_ERROR(CheckBank("grouped linear", buffers.bank, bank));
  RETURN_IF_ERROR(CheckBuffers("grouped linear",
                               {{"x", buffers.x.size(), inputs * bank.columns},
                                {"offsets", buffers.offsets.size(), offsets},
                                {"sources", buffers.sources.size(), bank.gated ? count : 0},
                                {"workspace", buffers.workspace.size(), spec->workspace_bytes()},
                                {"y", buffers.y.size(), spec->output_bytes()}}));
  return Launch(*spec, buffers);
}

absl::Status Device::Execute(const ExpertCombineSpec& spec, const ExpertCombineBuffers& buffers) {
  const size_t count = spec->routes.assignments();
  RETURN_IF_ERROR(
      CheckBuffers("expert combine", {{"parts", buffers.parts.size(), count * spec->columns},
                                      {"places", buffers.places.size(), count},
                                      {"routing", buffers.routing.size(), count},
                                      {"y", buffers.y.size(), spec->output_elements()}}));
  return Launch(*spec, buffers);
}

}  // namespace nibble
