// The choice of kernel and launch geometry for a product. This is host arithmetic, so it is tested
// without a GPU.
//
// Every plan has a number of `segments`, which is its split-K: column tile t belongs to segment t
// mod segments, each segment is summed from zero, and then the segments are added up. Plans that
// add the same number of segments from left to right give the same bits.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "kernels/cuda/matmul/gemv/plan.h"
#include "kernels/cuda/matmul/sm80/plan.h"
#include "kernels/cuda/matmul/sm90/plan.h"

namespace nibble::cuda {

using GemmPlan = std::variant<GemvPlan, MmaPlan, WgmmaPlan>;

// With a few tokens, the time of a product with a matrix this small is mostly latency.
inline constexpr size_t kSmallMatrixBytes = 8 << 20;

std::string Describe(const GemmPlan& plan);

// Returns the plan that should be fastest for an unrouted product.
GemmPlan PlanGemm(const TiledMatrix& matrix, int tokens, const GpuLimits& limits);

// Does the same for a routed product, where `matrix` is one expert's. kReduced has no plan if the
// mailboxes are too small for it. The GEMV is never chosen, since it takes other routes.
std::optional<GemmPlan> PlanExperts(const TiledMatrix& matrix, const ExpertWork& work,
                                    const GpuLimits& limits);

// With GpuLimits::fp8_activations, these return a plan for FP8 inputs where that is faster.
std::optional<WgmmaPlan> PlanFp8Gemm(const TiledMatrix& matrix, int tokens,
                                     const GpuLimits& limits);
std::optional<WgmmaPlan> PlanFp8Experts(const TiledMatrix& matrix, const ExpertWork& work,
                                        const GpuLimits& limits);

// These return every plan that can run, for tests and tuning.
std::vector<GemmPlan> GemmCandidates(const TiledMatrix& matrix, int tokens,
                                     const GpuLimits& limits);
std::vector<GemmPlan> ExpertCandidates(const TiledMatrix& matrix, const ExpertWork& work,
                                       const GpuLimits& limits);

// Whether the product may have a Gemm::x_readable_signal.
bool CanRunBesideAdapters(const GemmPlan& plan, int tokens);

}  // namespace nibble::cuda
