// The fused kernels, which make a dense layer five launches. Each must agree with the composition
// of plain kernels that its comment gives. All spans are device memory, aligned to 16 bytes.
#pragma once

#include <functional>
#include <optional>
#include <span>

#include "kernels/cuda/device/cuda_device.h"
#include "kernels/cuda/lora/low_rank.h"
#include "kernels/cuda/moe/experts.h"

namespace nibble::cuda {

// The residual stream made ready for an RMSNorm, as gemm.h describes. Its width is a multiple
// of 64.
struct NormState {
  std::span<Bf16> scaled;    // [tokens][width]
  std::span<float> squares;  // [tokens][width / kColumnsPerSquare]
};

struct Projection {
  const Matrix* weights;
  std::span<const float> bias;  // In the order of the matrix's rows, or empty.
  Lookahead lookahead{};
  // The adapters' terms, which join the sums or the residual stream. Its x is the product's.
  std::optional<LowRankProduct> low_rank{};
};

// Linear(RmsNorm(residual)), with the norm's weight already in `state`.
struct NormedProjection {
  NormState state;
  float eps;
  Projection projection;
};

// Where a step's heads go, and how they turn.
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

absl::Status ProjectNormed(CudaDevice& device, const LinearSpec& spec,
                           const NormedProjection& input, std::span<Bf16> y);

// With fp32 output: a router's scores.
absl::Status ProjectScores(CudaDevice& device, const LinearSpec& spec,
                           const NormedProjection& input, std::span<float> y);

// Then SiLU's GatedActivation. The matrix is gate and up, in kPairedParts order.
absl::Status ProjectGated(CudaDevice& device, const LinearSpec& spec, const NormedProjection& input,
                          std::span<Bf16> y);

// Then Rope and CacheAppend. The matrix is q, k and v, in kPairedHalves order.
absl::Status ProjectHeads(CudaDevice& device, const LinearSpec& spec, const NormedProjection& input,
                          const AttentionSpec& attention, const HeadTargets& targets);

// Add(Linear(x), residual); then PrepareNorm, unless `next_weight` is empty.
absl::Status ProjectResidual(CudaDevice& device, const LinearSpec& spec, std::span<const Bf16> x,
                             const Projection& projection, std::span<Bf16> residual,
                             std::span<const float> next_weight, const NormState& state);

// The same around a mixture: Add(experts(RmsNorm(residual)), residual), and PrepareNorm. `experts`
// executes the selected or the grouped kernels, with state.scaled as x and the residual as y.
absl::Status MixIntoResidual(CudaDevice& device, const RmsNormSpec& norm, std::span<Bf16> residual,
                             std::span<const float> next_weight, const NormState& state,
                             const std::function<absl::Status()>& experts);

// The Router and ExpertSort in one launch, where CanRouteAndSort.
absl::Status RouteAndSort(CudaDevice& device, const RouterSpec& spec, const RouterBuffers& router,
                          const ExpertSortBuffers& sort);

// The Router on `scores` and then MixIntoResidual, where the mixture CanRun. `gated` is
// overwritten.
absl::Status MixFewIntoResidual(CudaDevice& device, const RmsNormSpec& norm,
                                std::span<Bf16> residual, std::span<const float> next_weight,
                                const NormState& state, const FewTokenMixture& mixture,
                                std::span<const float> scores, std::span<int32_t> selected,
                                std::span<Bf16> gated);

// Attention over `targets`, which starts loading the cache while the kernel before it runs. With
// `norms`, it first fills them: RmsNorm on each query and key head, Rope and CacheAppend.
absl::Status Attend(CudaDevice& device, const AttentionSpec& spec, const HeadTargets& targets,
                    const HeadNorms* norms, std::span<const AttentionRow> rows,
                    std::span<const int32_t> pages, std::span<Bf16> y);

}  // namespace nibble::cuda
