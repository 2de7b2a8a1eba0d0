// Reads the kinds of value that config.json holds.
#pragma once

#include <optional>

#include "base/json_file.h"

namespace nibble {

// Without a fallback, the key is required.

// Reads an integer from 1 to `limit`.
absl::StatusOr<int> ReadCount(const JsonNode& node, std::optional<int> fallback, int limit);
// Reads a finite number above 0.
absl::StatusOr<double> ReadPositive(const JsonNode& node, std::optional<double> fallback);
// Reads a multiplier or a divisor. It must be from 1e-9 to 1e9, so that it and its reciprocal are
// usable as floats.
absl::StatusOr<float> ReadScale(const JsonNode& node, double fallback);
// Reads a norm's eps, which must be from 0 to 1.
absl::StatusOr<float> ReadEps(const JsonNode& node, double fallback);

}  // namespace nibble
