#include "backend/checkpoint/gguf/rope_factors.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>
#include <vector>

#include "kernels/spec/rope.h"

namespace nibble::gguf {
namespace {

using nlohmann::json;

// The converter writes 1e30 for a pair that does not turn.
constexpr float kStill = 1e29f;
// The converter computes the factors in fp32, which leaves errors of a few millionths.
constexpr double kTolerance = 1e-5;
// Only its ratios to the two frequency factors matter. This is Llama 3's.
constexpr int kOriginalContext = 8192;

// Llama 3's scaling leaves the fast pairs alone, and divides the slow ones by one factor. Between
// them, the share of a frequency that is not divided is a linear function of that frequency.
RopeScaling FitLlama3(std::span<const float> factors, double theta) {
  const auto pairs = static_cast<int>(factors.size());
  const double factor = factors.back();
  const auto turns = [&](int pair) {
    return kOriginalContext * std::pow(theta, -1.0 * pair / pairs) / (2 * std::numbers::pi);
  };
  const auto share = [&](int pair) { return (factor / factors[pair] - 1) / (factor - 1); };
  int first = 0, last = pairs - 1;  // These become the ends of the pairs in between.
  while (factors[first] == 1) ++first;
  while (last >= first && factors[last] == factors.back()) --last;

  double low = turns(first), high = turns(first - 1);
  if (last >= first) {
    // A single pair does not settle the slope, which need only be steep enough for its neighbours.
    const double slope = last > first
                             ? (share(first) - share(last)) / (turns(first) - turns(last))
                             : std::max(share(first) / (turns(first) - turns(first + 1)),
                                        (1 - share(first)) / (turns(first - 1) - turns(first)));
    low = turns(last) - share(last) / slope;
    high = low + 1 / slope;
  }
  return {.kind = RopeScaling::Kind::kLlama3,
          .factor = factor,
          .original_context = kOriginalContext,
          .low_freq_factor = low,
          .high_freq_factor = high};
}

bool Gives(const RopeScaling& scaling, std::span<const float> factors, double theta) {
  const int dim = 2 * static_cast<int>(factors.size());
  const Rotation plain{dim, dim, dim, theta}, scaled{dim, dim, dim, theta, scaling};
  if (!scaled.Validate().ok()) return false;
  const std::vector<double> before = plain.Frequencies(), after = scaled.Frequencies();
  for (size_t pair = 0; pair < factors.size(); ++pair) {
    if (!(std::abs(after[pair] * factors[pair] / before[pair] - 1) <= kTolerance)) return false;
  }
  return true;
}

}  // namespace

std::optional<json> FitRopeFactors(std::span<const float> factors, double theta) {
  const auto changed = std::ranges::find_if(factors, [](float factor) { return factor != 1; });
  if (changed == factors.end()) return json{{"rope_type", "default"}};
  if (std::all_of(changed, factors.end(), [](float factor) { return factor >= kStill; })) {
    const double fraction = RotaryFraction(2 * static_cast<int>(changed - factors.begin()),
                                           2 * static_cast<int>(factors.size()));
    return json{{"rope_type", "proportional"}, {"partial_rotary_factor", fraction}};
  }
  if (!(factors.back() > 1)) return std::nullopt;
  const RopeScaling scaling = FitLlama3(factors, theta);
  if (!Gives(scaling, factors, theta)) return std::nullopt;
  return json{{"rope_type", "llama3"},
              {"factor", scaling.factor},
              {"original_max_position_embeddings", kOriginalContext},
              {"low_freq_factor", scaling.low_freq_factor},
              {"high_freq_factor", scaling.high_freq_factor}};
}

double RotaryFraction(int rotary_dim, int head_dim) {
  // The reader of the config multiplies and rounds down.
  const double fraction = 1.0 * rotary_dim / head_dim;
  return fraction * head_dim < rotary_dim ? std::nextafter(fraction, 1.0) : fraction;
}

}  // namespace nibble::gguf
