// Reads config.json, and the kinds of value that it holds.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "base/json_file.h"

namespace nibble {

// What to say after the name of a GGUF file.
inline constexpr char kGgufAdvice[] =
    "is GGUF, which is not supported; use the model's safetensors checkpoint";

// config.json in `folder`. If there is none, the error says what the folder holds instead.
absl::StatusOr<JsonNode> ReadModelConfig(const std::filesystem::path& folder);

// The names of the entries of `folder`, less links that lead nowhere.
absl::StatusOr<std::vector<std::string>> ListFolder(const std::filesystem::path& folder);

// Without a fallback, the key is required.

// From 1 to `limit`.
absl::StatusOr<int> ReadCount(const JsonNode& node, std::optional<int> fallback, int limit);
// Finite, and above 0.
absl::StatusOr<double> ReadPositive(const JsonNode& node, std::optional<double> fallback);
// A multiplier or divisor, from 1e-9 to 1e9 so that both are usable as floats.
absl::StatusOr<float> ReadScale(const JsonNode& node, double fallback);

}  // namespace nibble
