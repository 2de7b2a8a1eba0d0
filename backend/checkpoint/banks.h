// Reads a bank of experts in whichever layout its producer chose.
#pragma once

#include <list>
#include <vector>

#include "backend/checkpoint/quantization_config.h"
#include "backend/checkpoint/safetensors.h"
#include "backend/checkpoint/tensor_names.h"
#include "backend/model/model_spec.h"
#include "kernels/spec/experts.h"

namespace nibble {

// Block scales that had to be decoded, because a bitsandbytes group of them spans two experts.
using DecodedScales = std::list<std::vector<float>>;

// A validated source that views `tensors`, and what the call adds to `decoded`.
absl::StatusOr<BankSource> ReadBank(const TensorTable& tensors, const Conventions& conventions,
                                    const TensorNames& names, const BankSpec& spec,
                                    DecodedScales& decoded);

}  // namespace nibble
