#include "backend/cuda/dense_network.h"

#include <vector>

namespace nibble {

absl::Status OutputGate::Load(const FeedForwardLayerSpec& spec, Loader& loader) {
  if (loader.IsAdapted(spec.output_gate->weight)) {
    ASSIGN_OR_RETURN(plain_norm_, Norm::Load(spec.norm, loader));
    ASSIGN_OR_RETURN(plain_, Projection::Load(*spec.output_gate, loader));
  } else {
    ASSIGN_OR_RETURN(fused_, StackedProjection::Load({&*spec.output_gate}, {}, loader));
  }
  return absl::OkStatus();
}

absl::Status OutputGate::Run(const FusedBlock::Call& call, std::span<Bf16> y) const {
  const Pass& pass = call.pass;
  const std::span<Bf16> gates = pass.scratch.up.first(pass.tokens);
  if (plain_norm_) {
    const std::span<Bf16> hidden = pass.scratch.hidden.first(pass.residual.size());
    RETURN_IF_ERROR(plain_norm_->Run(call.device, pass.residual, hidden));
    RETURN_IF_ERROR(plain_.Run(pass, hidden, gates));
  } else {
    ASSIGN_OR_RETURN(const LinearSpec spec, fused_.SpecFor(pass.tokens));
    RETURN_IF_ERROR(ProjectNormed(call.device, spec, call.Through(fused_), gates));
  }
  return GateTokens(pass, gates, y);
}

absl::StatusOr<bool> DenseNetwork::CanLoad(const FeedForwardLayerSpec& spec, const Loader& loader) {
  if (spec.width % cuda::kTileColumns != 0) return false;
  if (spec.output_gate && spec.down.bias) return false;  // The factor goes before `down`.
  return StackedProjection::CanLoad({&spec.gate, &spec.up}, {cuda::RowOrder::Kind::kPairedParts},
                                    loader);
}

absl::Status DenseNetwork::Load(const FeedForwardLayerSpec& spec, Loader& loader) {
  activation_ = spec.activation;
  // Biases and adapters' factors stay in the stored order.
  const bool hands_over = !spec.gate.bias && !spec.up.bias && !loader.IsAdapted(spec.gate.weight) &&
                          !loader.IsAdapted(spec.up.weight) && !loader.IsAdapted(spec.down.weight);
  ASSIGN_OR_RETURN(const MatrixSource down, loader.weights().Matrix(spec.down.weight));
  RETURN_IF_ERROR(InContext(spec.down.weight.name, down.Validate()));
  const std::vector<int32_t> order = hands_over ? down.ColumnOrder() : std::vector<int32_t>();
  ASSIGN_OR_RETURN(gate_up_,
                   StackedProjection::Load({&spec.gate, &spec.up},
                                           {cuda::RowOrder::Kind::kPairedParts}, loader, {order}));
  ASSIGN_OR_RETURN(
      down_, StackedProjection::Load({&spec.down}, {}, loader, {.input_is_ordered = hands_over}));
  if (spec.output_gate) RETURN_IF_ERROR(output_gate_.emplace().Load(spec, loader));
  return absl::OkStatus();
}

absl::Status DenseNetwork::Run(const FusedBlock::Call& call) const {
  const Pass& pass = call.pass;
  ASSIGN_OR_RETURN(const LinearSpec spec, gate_up_.SpecFor(pass.tokens));
  const std::span<Bf16> gated = Take(pass.scratch.gate, pass.tokens, spec->matrix.rows / 2);
  RETURN_IF_ERROR(ProjectGated(call.device, spec, call.Through(gate_up_), gated, activation_));
  if (output_gate_) RETURN_IF_ERROR(output_gate_->Run(call, gated));
  return call.AddProjected(gated, down_);
}

std::span<const std::byte> DenseNetwork::FirstWeights() const {
  const cuda::TiledMatrix& tiles = cuda::CudaMatrix::TilesOf(gate_up_.matrix());
  return {tiles.data, tiles.bytes()};
}

}  // namespace nibble
