#include "backend/model/config.h"

#include <cmath>

namespace nibble {

absl::StatusOr<int> ReadCount(const JsonNode& node, std::optional<int> fallback, int limit) {
  ASSIGN_OR_RETURN(const int count, fallback ? node.GetOr(*fallback) : node.Get<int>());
  if (count < 1 || count > limit)
    return node.Error("must be from 1 to ", limit, ", but is ", count);
  return count;
}

absl::StatusOr<double> ReadPositive(const JsonNode& node, std::optional<double> fallback) {
  ASSIGN_OR_RETURN(const double value, fallback ? node.GetOr(*fallback) : node.Get<double>());
  if (!std::isfinite(value) || value <= 0) {
    return node.Error("must be finite and above 0, but is ", value);
  }
  return value;
}

absl::StatusOr<float> ReadScale(const JsonNode& node, double fallback) {
  ASSIGN_OR_RETURN(const double value, node.GetOr(fallback));
  if (!(value >= 1e-9 && value <= 1e9)) {
    return node.Error("must be from 1e-9 to 1e9, but is ", value);
  }
  return static_cast<float>(value);
}

absl::StatusOr<float> ReadEps(const JsonNode& node, double fallback) {
  ASSIGN_OR_RETURN(const double eps, node.GetOr(fallback));
  if (!(eps >= 0 && eps <= 1)) return node.Error("must be from 0 to 1, but is ", eps);
  return static_cast<float>(eps);
}

}  // namespace nibble
