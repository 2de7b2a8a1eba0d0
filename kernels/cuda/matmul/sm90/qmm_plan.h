// The launch geometries of the wgmma kernel. There are none on a GPU without wgmma.
#pragma once

#include <vector>

#include "kernels/cuda/matmul/gemm_plan.h"

namespace nibble::cuda {

// With `segments` 0, in any order of summation.
std::vector<GemmPlan> QmmCandidates(const TiledMatrix& matrix, int tokens, int segments,
                                    const GpuLimits& limits);
// Roughly the clocks on the busiest multiprocessor: it only has to rank plans.
double EstimatedQmmClocks(const GemmPlan& plan, const TiledMatrix& matrix, const GpuLimits& limits);

std::vector<GemmPlan> GroupedQmmCandidates(const TiledMatrix& matrix, const ExpertWork& work,
                                           const GpuLimits& limits);
GemmPlan PlanGroupedQmm(const TiledMatrix& matrix, const ExpertWork& work, int segments,
                        const GpuLimits& limits);

}  // namespace nibble::cuda
