#include "backend/runtime/blocks/block_parts.h"

namespace nibble {

absl::StatusOr<Norm> Norm::Load(const NormSpec& spec, Loader& loader) {
  Norm norm = Unit(spec.weight.size, spec.eps);
  ASSIGN_OR_RETURN(norm.weight_, loader.LoadVector(spec.weight));
  return norm;
}

Norm Norm::Unit(int columns, float eps) {
  Norm norm;
  norm.columns_ = columns;
  norm.eps_ = eps;
  return norm;
}

absl::Status Norm::Run(Device& device, std::span<const Bf16> x, std::span<Bf16> y) const {
  const auto rows = static_cast<int>(x.size() / columns_);
  return Execute(device, RmsNormParams{rows, columns_, eps_, /*weighted=*/weight_.size() > 0},
                 RmsNormBuffers{x, weight_.span(), y});
}

absl::StatusOr<std::optional<Norm>> LoadNorm(const std::optional<NormSpec>& spec, Loader& loader) {
  if (!spec) return std::nullopt;
  ASSIGN_OR_RETURN(Norm norm, Norm::Load(*spec, loader));
  return norm;
}

absl::Status Normalize(Device& device, const std::optional<Norm>& norm, std::span<Bf16> x) {
  return norm ? norm->Run(device, x, x) : absl::OkStatus();
}

absl::StatusOr<std::span<const Bf16>> BlockInput(const Pass& pass, const Norm& norm, bool given) {
  if (given) return pass.given_input;
  const std::span<Bf16> hidden = pass.scratch.hidden.first(pass.residual.size());
  RETURN_IF_ERROR(norm.Run(pass.device, pass.residual, hidden));
  return hidden;
}

absl::StatusOr<Projection> Projection::Load(const ProjectionSpec& spec, Loader& loader) {
  Projection projection;
  ASSIGN_OR_RETURN(projection.matrix_, loader.LoadMatrix(spec.weight));
  if (spec.bias) {
    ASSIGN_OR_RETURN(projection.bias_, loader.LoadVector(*spec.bias));
  }
  ASSIGN_OR_RETURN(projection.low_ranks_, loader.LoadLowRanks({&spec.weight, 1}));
  return projection;
}

absl::Status Projection::Run(const Pass& pass, std::span<const Bf16> x, std::span<Bf16> y) const {
  RETURN_IF_ERROR(Run(pass.device, x, FloatType::kBf16, std::as_writable_bytes(y)));
  if (low_ranks_.empty() || pass.adapter_groups.empty()) return absl::OkStatus();
  const LowRankParams params = low_ranks_.Params(pass.tokens, pass.adapter_groups);
  return Execute(pass.device, params, low_ranks_.Buffers(params, x, pass.adapter_groups, y));
}

absl::Status Projection::Run(Device& device, std::span<const Bf16> x, std::span<float> y) const {
  return Run(device, x, FloatType::kF32, std::as_writable_bytes(y));
}

absl::Status Projection::Run(Device& device, std::span<const Bf16> x, FloatType output,
                             std::span<std::byte> y) const {
  const MatrixShape& shape = matrix_->shape();
  const auto tokens = static_cast<int>(x.size() / shape.columns);
  ASSIGN_OR_RETURN(const auto spec, LinearSpec::Create({tokens, shape, bias_.size() > 0, output}));
  return device.Execute(device.Compile(spec), {x, matrix_.get(), bias_.span(), y});
}

absl::Status TakeRows(const Pass& pass, int adapter, std::span<const int32_t> sources,
                      std::span<const std::byte> x, std::span<std::byte> y) {
  const int rows = sources.empty() ? pass.tokens : static_cast<int>(sources.size());
  const auto units = static_cast<int>(y.size() / rows / 2);
  return Execute(pass.device, TakeRowsParams{pass.tokens, rows, units, adapter, !sources.empty()},
                 TakeRowsBuffers{x, pass.adapters, sources, y});
}

AttentionParams AttentionOf(const Pass& pass, const AttentionLayerSpec& spec,
                            const LayerCache& cache) {
  return {.tokens = pass.tokens,
          .rows = pass.rows,
          .decode_rows = pass.decode_rows,
          .page_entries = static_cast<int>(cache.pages.size()),
          .query_heads = spec.query_heads,
          .cache = cache.shape,
          .scale = spec.scale,
          .window = spec.window,
          .chained = pass.chained,
          .width = pass.width,
          .two_way = spec.two_way};
}

absl::Status GateHeads(const Pass& pass, const AttentionLayerSpec& spec,
                       std::span<const Bf16> queries, int pitch, std::span<Bf16> y) {
  const SigmoidGateParams params{pass.tokens, spec.query_heads,  spec.head_dim,
                                 pitch,       2 * spec.head_dim, 1};
  return Execute(pass.device, params,
                 SigmoidGateBuffers{queries.subspan(spec.head_dim, params.gate_elements()), y});
}

absl::Status GateTokens(const Pass& pass, std::span<const Bf16> gates, std::span<Bf16> y) {
  const auto columns = static_cast<int>(y.size() / pass.tokens);
  return Execute(pass.device, SigmoidGateParams{pass.tokens, 1, columns, 1, 0, 0},
                 SigmoidGateBuffers{gates, y});
}

absl::Status Add(const Pass& pass, std::span<const Bf16> x, std::span<Bf16> y, float x_scale,
                 float scale) {
  const auto columns = static_cast<int>(y.size() / pass.tokens);
  return Execute(pass.device, AddParams{pass.tokens, columns, x_scale, scale}, AddBuffers{x, y});
}

}  // namespace nibble
