// The fused kernels, which make a dense layer five launches. Each must agree with the composition
// of plain kernels that its comment gives. All spans are device memory, aligned to 16 bytes.
#pragma once

#include <optional>
#include <span>

#include "kernels/cuda/device/cuda_device.h"
#include "kernels/cuda/fused/join.h"
#include "kernels/cuda/lora/low_rank.h"
#include "kernels/cuda/moe/few_tokens.h"
#include "kernels/spec/mixture.h"

namespace nibble::cuda {

// The residual stream as a deferred norm needs it: see matmul/deferred_norm.h. Its width must be a
// multiple of 64.
struct NormState {
  std::span<Bf16> scaled;    // [tokens][width]
  std::span<float> squares;  // [tokens][width / kColumnsPerSquare]
};

// The weights of a fused product, and what goes with them.
struct ProjectionOperands {
  const Matrix* weights;
  std::span<const float> bias;  // It is in the order of the matrix's rows, or empty.
  Lookahead lookahead{};
  // The LoRA adapters' terms, which join the sums or the residual stream. Their x is taken from the
  // product.
  std::optional<LowRankProduct> low_rank{};
};

// The operands of Linear(RmsNorm(residual)). The norm's weight is already in `state`.
struct NormedProjection {
  NormState state;
  float eps;
  ProjectionOperands projection;
  std::span<const Bf16> given{};  // Unless it is empty, it stands in for RmsNorm(residual).
};

// Where a step's queries, keys and values go, and the RoPE that they get.
struct HeadTargets {
  std::span<const int32_t> positions, places;  // [tokens]
  std::span<const uint64_t> turns;             // [rotary_dim / 2]
  const Rotation& rotation;
  std::span<Bf16> q;
  std::span<std::byte> cache;
  std::span<const float> scales{};  // As in CacheAppendBuffers.
  std::span<const float> sinks{};   // These two are as in AttentionBuffers.
  std::span<const int32_t> last_seen{};
};

// Heads as a projection left them, and what they need before RoPE.
struct ProjectedHeads {
  // A token has its query heads, and then `kv_parts` times kv_heads more: 2 for keys and values, 1
  // if the values are made from the keys' projections, and 0 if another layer has appended both.
  std::span<const Bf16> qkv;
  int kv_parts = 2;
  std::span<const float> query_weight{}, key_weight{};  // Each is empty if there is no such norm.
  bool norms_values = false;                            // That norm has no weight.
  float eps = 0;
  bool gated = false;            // Each query head is followed by the gates of its output.
  bool ends_with_gates = false;  // In place of that, the gates of all the query heads come last.
  PositionFactor query_factor{};
  // For M-RoPE these take the place of HeadTargets::positions, as in AxialRopeBuffers.
  std::span<const int32_t> grid_positions{}, pair_axes{};
};

// These say whether ProjectHeads, and Attend with ProjectedHeads, can apply this rotation.
bool CanProjectHeads(const Rotation& rotation, KvFormat format);
bool CanPrepareHeads(const Rotation& rotation);

// What a mixture takes in place of the residual stream. Either may be empty.
struct MixtureDetour {
  std::span<const Bf16> given;  // It stands in for RmsNorm(residual).
  std::span<Bf16> branch;       // It gets the result, and the residual stream is left alone.
};

// Runs the RmsNorms and Adds of a BranchJoin.
absl::Status JoinBranches(CudaDevice& device, const BranchJoin& join);

// Sets `state` from a residual stream that a plain kernel wrote.
absl::Status PrepareNorm(CudaDevice& device, const RmsNormSpec& spec,
                         std::span<const Bf16> residual, std::span<const float> weight,
                         const NormState& state);

// Computes Linear(RmsNorm(residual)).
absl::Status ProjectNormed(CudaDevice& device, const LinearSpec& spec,
                           const NormedProjection& input, std::span<Bf16> y);

// Does the same with fp32 output, for an MoE router's scores.
absl::Status ProjectScores(CudaDevice& device, const LinearSpec& spec,
                           const NormedProjection& input, std::span<float> y);

// Runs ProjectNormed and then GatedActivation. The matrix is gate and up, in kPairedParts
// order.
absl::Status ProjectGated(CudaDevice& device, const LinearSpec& spec, const NormedProjection& input,
                          std::span<Bf16> y, Activation activation = Activation::kSilu);

// Runs ProjectNormed, Rope and CacheAppend. The matrix is q, k and v, in kPairedHalves order.
absl::Status ProjectHeads(CudaDevice& device, const LinearSpec& spec, const NormedProjection& input,
                          const AttentionSpec& attention, const HeadTargets& targets);

// Adds Linear(x) to the residual stream, and then runs PrepareNorm unless `next_weight` is empty.
absl::Status ProjectResidual(CudaDevice& device, const LinearSpec& spec, std::span<const Bf16> x,
                             const ProjectionOperands& projection, std::span<Bf16> residual,
                             std::span<const float> next_weight, const NormState& state);

// Does the same with an MoE layer's experts on RmsNorm(residual), in place of Linear(x). `experts`
// must have state.scaled or the detour's `given` as their x, and the residual stream as their y.
absl::Status MixIntoResidual(CudaDevice& device, const RmsNormSpec& norm, std::span<Bf16> residual,
                             std::span<const float> next_weight, const NormState& state,
                             const MixtureOperations& experts, const MixtureDetour& detour = {});

// Runs the Router and, unless `sort` is null, ExpertSort. With CanRouteAndSort they are one launch.
absl::Status Route(CudaDevice& device, const Router& router, const RouterBuffers& buffers,
                   const ExpertSortBuffers* sort);

// Runs the Router on `scores` and then MixIntoResidual, for a mixture that CanRun. It overwrites
// `gated`.
absl::Status MixFewIntoResidual(CudaDevice& device, const RmsNormSpec& norm,
                                std::span<Bf16> residual, std::span<const float> next_weight,
                                const NormState& state, const FewTokenMixture& mixture,
                                std::span<const float> scores, std::span<int32_t> selected,
                                std::span<Bf16> gated, const MixtureDetour& detour = {});

// Runs attention over `targets`, and starts to load the cache before its PDL wait. With `heads` it
// first fills the targets, by RmsNorm on each head, Rope and CacheAppend, and ends with a
// SigmoidGate.
absl::Status Attend(CudaDevice& device, const AttentionSpec& spec, const HeadTargets& targets,
                    const ProjectedHeads* heads, std::span<const AttentionRow> rows,
                    std::span<const int32_t> pages, std::span<Bf16> y);

}  // namespace nibble::cuda
