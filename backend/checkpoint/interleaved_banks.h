// Reads a bank whose BankSpec is `interleaved`, as gpt-oss stores it.
#pragma once

#include <string>

#include "backend/checkpoint/safetensors.h"
#include "kernels/spec/experts.h"

namespace nibble {

// The sources view `tensors`.
absl::StatusOr<BankSource> ReadInterleavedBank(const TensorTable& tensors, const std::string& name,
                                               const BankShape& shape);

}  // namespace nibble
