// What the fused blocks share.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "backend/cuda/fused_scratch.h"
#include "backend/cuda/stacked_projection.h"
#include "kernels/cuda/fused/fused.h"

namespace nibble {

// In a decode step, L2 prefetches some of the next feed-forward weights while memory would
// otherwise be idle. For a MoE it prefetches this much of the first experts while the router runs,
// without knowing which experts will be chosen.
inline constexpr size_t kMixtureLookaheadBytes = 8 << 20;
// For a dense MLP it prefetches this much during the output projection, whose format is given. With
// a lookup table the GEMV is hardly faster than memory, so it could not use much. A batch's product
// is bound by memory with 8-bit weights, and by dequantizing with narrower ones.
inline size_t DenseLookaheadBytes(cuda::TileFormat format, int tokens) {
  if (tokens > 1) return format.bits == 8 ? 12 << 20 : 6 << 20;
  return format.uses_table() ? 3 << 20 : 14 << 20;
}
inline constexpr int kMaxLookaheadTokens = 256;

// A block that reads the residual stream through norms, and adds to it. Its last kernel prepares
// the next block's norms, if that block is fused too. There are two ways to end:
//
// - The block's last product adds to the residual stream, and leaves a deferred norm.
// - If it has an Ending, its products leave branches for a cuda::BranchJoin, which leaves finished
//   norms. A block that reads several norms always gets finished ones.
class FusedBlock : public Block {
 public:
  // What lies between a block's products and the residual stream, as cuda::BranchJoin defines it.
  struct Ending {
    std::vector<std::optional<NormSpec>> branch_norms;  // One for each branch.
    std::optional<NormSpec> joint_norm;
    float residual_scale = 1;
    std::optional<VectorSpec> output_scale;

    bool needs_join() const;
  };
  // Whether the kernels can serve a block with these ends.
  static bool Fits(std::span<const NormSpec> norms, const Ending& ending);

  void Follow(FusedBlock& before);
  absl::Status Run(const Pass& pass) final;

  struct Call {
    cuda::CudaDevice& device;
    const Pass& pass;
    RmsNormSpec norm;
    cuda::NormState state;
    std::span<const float> next_norm_weight;
    std::span<const std::byte> next_weights;
    const Array<Bf16>& terms;
    // For each of the block's norms, its result or the given input. They are empty if it is
    // deferred.
    std::array<std::span<const Bf16>, cuda::BranchJoin::kMaxOutputs> inputs;
    // Where each branch's result goes. They are empty if it is added to the residual stream.
    std::array<std::span<Bf16>, cuda::BranchJoin::kMaxBranches> branches;

    // The operands of a product that reads the block's norm number `index`.
    cuda::NormedProjection Through(const StackedProjection& projection, int index = 0) const {
      return {state, norm->eps, projection.buffers(pass, terms), inputs[index]};
    }
    // Runs the last product of the first branch.
    absl::Status AddProjected(std::span<const Bf16> x, const StackedProjection& projection) const;
  };

 protected:
  absl::Status LoadEnds(std::span<const NormSpec> norms, const Ending& ending,
                        const FusedScratch& scratch, Loader& loader, bool input_is_given = false);
  const FusedScratch& scratch() const { return scratch_; }

  virtual absl::Status RunFused(const Call& call) = 0;
  // The weights that the block before should prefetch into L2.
  virtual std::span<const std::byte> FirstWeights() const { return {}; }

 private:
  struct LoadedNorm {
    Array<float> weight;  // It is empty if there is no such norm.
    float eps = 0;

    static absl::StatusOr<LoadedNorm> Load(const std::optional<NormSpec>& spec, Loader& loader);
    cuda::OptionalNorm view() const { return {weight.span(), eps}; }
  };

  // Returns a join without branches, which leaves these norms in the scratch.
  cuda::BranchJoin JoinFor(const Pass& pass, std::span<const LoadedNorm> norms) const;

  FusedScratch scratch_;
  std::vector<LoadedNorm> norms_, next_norms_;
  std::vector<LoadedNorm> branch_norms_;  // It is empty unless the block ends in a join.
  LoadedNorm joint_norm_;
  float residual_scale_ = 1, output_scale_ = 1;
  std::span<const std::byte> next_weights_;
  bool norms_are_prepared_ = false, norms_are_finished_ = false, input_is_given_ = false;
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
