// The matrix products of an MoE layer, which the plain kernels and the fused layer both run.
#pragma once

#include <optional>

#include "kernels/cuda/matmul/gemm.h"
#include "kernels/cuda/moe/cuda_bank.h"

namespace nibble::cuda {

// What a fused MoE layer folds into its expert kernels. With one, the kernels must follow each
// other directly, in their usual order, because the later ones read the routes before their PDL
// wait. The picks' products then wait for their sum as bf16, like any activation, which moves half
// the bytes.
struct ExpertFusion {
  NormInput norm;   // The deferred norm of the gate/up product's input.
  Epilogue output;  // It takes the weighted sum, in place of the last kernel's y.
};

// Each of these launches one operation of kernels/spec/experts.h. `fusion` is null for the plain
// one.
absl::Status EnqueueExperts(const Queue&, const SelectedGateUpParams&, const SelectedGateUpBuffers&,
                            const ExpertFusion* fusion);
absl::Status EnqueueExperts(const Queue&, const SelectedReduceParams&, const SelectedReduceBuffers&,
                            const ExpertFusion* fusion);
absl::Status EnqueueExperts(const Queue&, const GroupedLinearParams&, const GroupedLinearBuffers&,
                            const ExpertFusion* fusion);
absl::Status EnqueueExperts(const Queue&, const ExpertCombineParams&, const ExpertCombineBuffers&,
                            const ExpertFusion* fusion);

}  // namespace nibble::cuda
