#include "backend/cuda/fused_block.h"

#include <algorithm>

namespace nibble {

using cuda::BranchJoin;

bool FusedBlock::Ending::needs_join() const {
  return std::ranges::any_of(branch_norms, &std::optional<NormSpec>::has_value) || joint_norm ||
         residual_scale != 1 || output_scale;
}

bool FusedBlock::Fits(std::span<const NormSpec> norms, const Ending& ending) {
  const int width = norms.front().weight.size;
  const bool joins = ending.needs_join();
  if (norms.size() > 1 || (joins && (ending.branch_norms.size() > 1 || ending.joint_norm)))
    return width <= BranchJoin::kMaxFullWidth;
  return !joins || width <= BranchJoin::kMaxWidth;
}

absl::StatusOr<FusedBlock::LoadedNorm> FusedBlock::LoadedNorm::Load(
    const std::optional<NormSpec>& spec, Loader& loader) {
  if (!spec) return LoadedNorm();
  ASSIGN_OR_RETURN(Array<float> weight, loader.LoadVector(spec->weight));
  return LoadedNorm{std::move(weight), spec->eps};
}

absl::Status FusedBlock::LoadEnds(std::span<const NormSpec> norms, const Ending& ending,
                                  const FusedScratch& scratch, Loader& loader,
                                  bool input_is_given) {
  scratch_ = scratch;
  input_is_given_ = input_is_given;
  norms_are_finished_ = norms.size() > 1;
  for (const NormSpec& norm : norms) {
    ASSIGN_OR_RETURN(norms_.emplace_back(), LoadedNorm::Load(norm, loader));
  }
  if (!ending.needs_join()) return absl::OkStatus();
  for (const std::optional<NormSpec>& norm : ending.branch_norms) {
    ASSIGN_OR_RETURN(branch_norms_.emplace_back(), LoadedNorm::Load(norm, loader));
  }
  ASSIGN_OR_RETURN(joint_norm_, LoadedNorm::Load(ending.joint_norm, loader));
  residual_scale_ = ending.residual_scale;
  if (ending.output_scale) {
    ASSIGN_OR_RETURN(const std::vector<float> scale, loader.weights().Vector(*ending.output_scale));
    output_scale_ = scale[0];
  }
  return absl::OkStatus();
}

void FusedBlock::Follow(FusedBlock& before) {
  const bool joined = !before.branch_norms_.empty();
  before.next_weights_ = FirstWeights();
  norms_are_prepared_ = !input_is_given_ && (joined || !norms_are_finished_);
  norms_are_finished_ |= joined;
  if (norms_are_prepared_) before.next_norms_ = norms_;
}

BranchJoin FusedBlock::JoinFor(const Pass& pass, std::span<const LoadedNorm> norms) const {
  const size_t elements = pass.residual.size();
  BranchJoin join{pass.tokens, static_cast<int>(elements / pass.tokens), pass.residual};
  for (size_t i = 0; i < norms.size(); ++i) {
    join.outputs[i] = {norms[i].view(), scratch_.scaled.span().subspan(i * elements, elements)};
  }
  return join;
}

absl::Status FusedBlock::Run(const Pass& pass) {
  auto& device = static_cast<cuda::CudaDevice&>(pass.device);
  const size_t elements = pass.residual.size();
  const cuda::NormState state{scratch_.scaled.first(elements),
                              scratch_.squares.first(elements / cuda::kColumnsPerSquare)};
  const LoadedNorm& first = norms_.front();
  ASSIGN_OR_RETURN(
      const auto norm,
      RmsNormSpec::Create({pass.tokens, static_cast<int>(first.weight.size()), first.eps}));
  Call call{.device = device,
            .pass = pass,
            .norm = norm,
            .state = state,
            .next_weights = next_weights_,
            .terms = scratch_.terms};

  const bool prepares = !norms_are_prepared_ || pass.gathered;
  if (input_is_given_) {
    call.inputs[0] = pass.given_input;
  } else if (norms_are_finished_) {
    const BranchJoin own_norms = JoinFor(pass, norms_);
    if (prepares) RETURN_IF_ERROR(JoinBranches(device, own_norms));
    std::ranges::transform(own_norms.outputs, call.inputs.begin(), &BranchJoin::Output::y);
  } else if (prepares) {
    RETURN_IF_ERROR(PrepareNorm(device, norm, pass.residual, first.weight.span(), state));
  }

  if (branch_norms_.empty()) {
    if (!next_norms_.empty()) call.next_norm_weight = next_norms_.front().weight.span();
    return RunFused(call);
  }
  BranchJoin join = JoinFor(pass, next_norms_);
  for (size_t i = 0; i < branch_norms_.size(); ++i) {
    call.branches[i] = (i == 0 ? pass.scratch.hidden : pass.scratch.mixed).first(elements);
    join.branches[i] = {call.branches[i], branch_norms_[i].view()};
  }
  join.joint_norm = joint_norm_.view();
  join.residual_scale = residual_scale_;
  join.output_scale = output_scale_;
  RETURN_IF_ERROR(RunFused(call));
  return JoinBranches(device, join);
}

absl::Status FusedBlock::Call::AddProjected(std::span<const Bf16> x,
                                            const StackedProjection& projection) const {
  ASSIGN_OR_RETURN(const LinearSpec spec, projection.SpecFor(pass.tokens));
  cuda::ProjectionOperands buffers = projection.buffers(pass, terms);
  if (pass.tokens <= kMaxLookaheadTokens) {
    const cuda::TileFormat format = cuda::CudaMatrix::TilesOf(projection.matrix()).format;
    buffers.lookahead = cuda::Lookahead::Of(next_weights, DenseLookaheadBytes(format, pass.tokens));
  }
  if (!branches[0].empty())
    return ProjectNormed(device, spec, {.projection = buffers, .given = x}, branches[0]);
  return ProjectResidual(device, spec, x, buffers, pass.residual, next_norm_weight, state);
}

}  // namespace nibble
