// What the fused blocks share.
#pragma once

#include <memory>

#include "backend/cuda/fused_scratch.h"
#include "backend/cuda/stacked_projection.h"
#include "kernels/cuda/fused/fused.h"

namespace nibble {

// In a decode step, L2 prefetches some of the next feed-forward weights while memory would
// otherwise be idle. For a MoE it prefetches this much of the first experts while the router runs,
// without knowing which experts will be chosen.
inline constexpr size_t kMixtureLookaheadBytes = 8 << 20;
// For a dense MLP it prefetches this much during the output projection, whose format is given. With
// a lookup table the GEMV is hardly faster than memory, so it could not use much.
inline size_t DenseLookaheadBytes(cuda::TileFormat format, int tokens) {
  if (tokens > 1) return 6 << 20;
  return format.uses_table() ? 3 << 20 : 14 << 20;
}
inline constexpr int kMaxLookaheadTokens = 256;

// A block that reads the residual stream through a norm, and adds to it. Its last kernel prepares
// the next block's norm, if that block is fused too.
class FusedBlock : public Block {
 public:
  void Follow(FusedBlock& before) {
    if (!input_is_given_) before.next_norm_weight_ = norm_weight_;
    before.next_weights_ = FirstWeights();
    norm_is_prepared_ = true;
  }

  absl::Status Run(const Pass& pass) final {
    auto& device = static_cast<cuda::CudaDevice&>(pass.device);
    const size_t elements = pass.residual.size();
    const cuda::NormState state{scratch_.scaled.first(elements),
                                scratch_.squares.first(elements / cuda::kColumnsPerSquare)};
    const int width = static_cast<int>(norm_weight_.size());
    ASSIGN_OR_RETURN(const auto norm, RmsNormSpec::Create({pass.tokens, width, eps_}));
    if (!input_is_given_ && (!norm_is_prepared_ || pass.gathered)) {
      RETURN_IF_ERROR(PrepareNorm(device, norm, pass.residual, norm_weight_.span(), state));
    }
    return RunFused({device, pass, norm, state, next_norm_weight_.span(), next_weights_,
                     scratch_.terms, input_is_given_ ? pass.given_input : std::span<const Bf16>()});
  }

  struct Call {
    cuda::CudaDevice& device;
    const Pass& pass;
    RmsNormSpec norm;
    cuda::NormState state;
    std::span<const float> next_norm_weight;
    std::span<const std::byte> next_weights;
    const Array<Bf16>& terms;
    std::span<const Bf16> given_input;

    cuda::NormedProjection Through(const StackedProjection& projection) const {
      return {state, norm->eps, projection.buffers(pass, terms), given_input};
    }
    absl::Status AddProjected(std::span<const Bf16> x, const StackedProjection& projection) const {
      ASSIGN_OR_RETURN(const LinearSpec spec, projection.SpecFor(pass.tokens));
      cuda::ProjectionOperands buffers = projection.buffers(pass, terms);
      if (pass.tokens <= kMaxLookaheadTokens) {
        const cuda::TileFormat format = cuda::CudaMatrix::TilesOf(projection.matrix()).format;
        buffers.lookahead =
            cuda::Lookahead::Of(next_weights, DenseLookaheadBytes(format, pass.tokens));
      }
      return ProjectResidual(device, spec, x, buffers, pass.residual, next_norm_weight, state);
    }
  };

 protected:
  absl::Status LoadNorm(const NormSpec& norm, const FusedScratch& scratch, Loader& loader,
                        bool input_is_given = false) {
    scratch_ = scratch;
    input_is_given_ = input_is_given;
    eps_ = norm.eps;
    ASSIGN_OR_RETURN(norm_weight_, loader.LoadVector(norm.weight));
    return absl::OkStatus();
  }
  const FusedScratch& scratch() const { return scratch_; }

  virtual absl::Status RunFused(const Call& call) = 0;
  // The weights that the block before should prefetch into L2.
  virtual std::span<const std::byte> FirstWeights() const { return {}; }

 private:
  FusedScratch scratch_;
  float eps_ = 0;
  Array<float> norm_weight_, next_norm_weight_;
  std::span<const std::byte> next_weights_;
  bool norm_is_prepared_ = false, input_is_given_ = false;
};

// These take a layer whose features all are in the lists of fusable.cc. They return null if its
// shapes or weight formats do not suit the fused kernels.
using MaybeFused = absl::StatusOr<std::unique_ptr<FusedBlock>>;

MaybeFused MakeFusedAttention(const LayerSpec& layer, int index, const FusedScratch& scratch,
                              Loader& loader);
MaybeFused MakeFusedRecurrence(const LayerSpec& layer, int index, const FusedScratch& scratch,
                               Loader& loader);
MaybeFused MakeFusedFeedForward(const LayerSpec& layer, const FusedScratch& scratch,
                                Loader& loader);

}  // namespace nibble
