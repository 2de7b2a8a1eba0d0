// Reads a bank, which is one projection's weights for all the experts of an MoE layer, in whichever
// layout its producer chose.
#pragma once

#include "backend/checkpoint/quantization_config.h"
#include "backend/checkpoint/safetensors.h"
#include "backend/checkpoint/tensor_checks.h"
#include "backend/checkpoint/tensor_names.h"
#include "backend/model/model_spec.h"
#include "kernels/spec/experts.h"

namespace nibble {

// Returns a validated source. It points into `tensors`, and into any scales that the call appends
// to `decoded`.
absl::StatusOr<BankSource> ReadBank(const TensorTable& tensors, const Conventions& conventions,
                                    const TensorNames& names, const BankSpec& spec,
                                    DecodedScales& decoded);

}  // namespace nibble
