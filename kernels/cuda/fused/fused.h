// The fused kernels, which make a dense layer five launches. Each must agree with the composition
// of plain kernels that its comment gives. All spans are device memory, aligned to 16 bytes.
#pragma once

#include <optional>
#include <span>

#include "kernels/cuda/device/cuda_device.h"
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
};

struct HeadNorms {
  std::span<const Bf16> qkv;  // [tokens][query heads, key heads, value heads][head_dim]
  std::span<const float> query_weight, key_weight;
  float eps;
  bool gated = false;  // Each query head is followed by its gate, which Attend leaves alone.
};

// Whether ProjectHeads, or Attend with HeadNorms, can apply this rotation.
bool CanFuse(const Rotation& rotation, bool head_norms);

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

// Runs ProjectNormed and then GatedActivation with SiLU. The matrix is gate and up, in kPairedParts
// order.
absl::Status ProjectGated(CudaDevice& device, const LinearSpec& spec, const NormedProjection& input,
                          std::span<Bf16> y);

// Runs ProjectNormed, Rope and CacheAppend. The matrix is q, k and v, in kPairedHalves order.
absl::Status ProjectHeads(CudaDevice& device, const LinearSpec& spec, const NormedProjection& input,
                          const AttentionSpec& attention, const HeadTargets& targets);

// Adds Linear(x) to the residual stream, and then runs PrepareNorm unless `next_weight` is empty.
absl::Status ProjectResidual(CudaDevice& device, const LinearSpec& spec, std::span<const Bf16> x,
                             const ProjectionOperands& projection, std::span<Bf16> residual,
                             std::span<const float> next_weight, const NormState& state);

// Does the same with an MoE layer's experts on RmsNorm(residual), in place of Linear(x). `experts`
// must have state.scaled as their x, and the residual stream as their y.
absl::Status MixIntoResidual(CudaDevice& device, const RmsNormSpec& norm, std::span<Bf16> residual,
                             std::span<const float> next_weight, const NormState& state,
                             const MixtureOperations& experts);

// Runs the Router and ExpertSort in one launch. It needs CanRouteAndSort.
absl::Status RouteAndSort(CudaDevice& device, const RouterSpec& spec, const RouterBuffers& router,
                          const ExpertSortBuffers& sort);

// Runs the Router on `scores` and then MixIntoResidual, for a mixture that CanRun. It overwrites
// `gated`.
absl::Status MixFewIntoResidual(CudaDevice& device, const RmsNormSpec& norm,
                                std::span<Bf16> residual, std::span<const float> next_weight,
                                const NormState& state, const FewTokenMixture& mixture,
                                std::span<const float> scores, std::span<int32_t> selected,
                                std::span<Bf16> gated);

// Runs attention over `targets`, and starts to load the cache before its PDL wait. With `norms` it
// first fills the targets, by RmsNorm on each query and key head, Rope and CacheAppend.
absl::Status Attend(CudaDevice& device, const AttentionSpec& spec, const HeadTargets& targets,
                    const HeadNorms* norms, std::span<const AttentionRow> rows,
                    std::span<const int32_t> pages, std::span<Bf16> y);

}  // namespace nibble::cuda
