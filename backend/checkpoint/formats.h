// Tells the format of each tensor from the tensors beside it. Configs are not asked, because their
// lists of what was left unquantized are often wrong.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "backend/checkpoint/safetensors.h"
#include "backend/model/model_spec.h"
#include "base/json_file.h"
#include "kernels/spec/weights.h"

namespace nibble {

// A validated source that views `tensors`. `shape` is {rows, columns}, or {count, rows, columns}
// for a stack of matrices, which is returned as one with all their rows.
absl::StatusOr<MatrixSource> ReadMatrix(const TensorTable& tensors, const std::string& name,
                                        const std::vector<int64_t>& shape);
absl::StatusOr<std::vector<float>> ReadVector(const TensorTable& tensors, const VectorSpec& spec);

// Refuses a config.json that announces an unsupported format. Some of those store tensors that
// would pass for a supported one.
absl::Status CheckQuantizationMethod(const JsonNode& config);

}  // namespace nibble
