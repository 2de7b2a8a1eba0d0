#include "kernels/spec/rope.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <numbers>

#include "kernels/spec/buffer_check.h"
#include "kernels/spec/sizes.h"

namespace nibble {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

absl::Status CheckPositive(const char* name, double value) {
  if (std::isfinite(value) && value > 0) return absl::OkStatus();
  return Invalid("rope: ", name, " must be finite and positive, but is ", value);
}

absl::Status CheckScaling(const RopeScaling& scaling, double theta) {
  using Kind = RopeScaling::Kind;
  if (scaling.kind == Kind::kNone || scaling.kind == Kind::kStill) return absl::OkStatus();
  RETURN_IF_ERROR(CheckPositive("factor", scaling.factor));
  if (scaling.kind == Kind::kLinear) return absl::OkStatus();
  RETURN_IF_ERROR(CheckPositive("original_context", scaling.original_context));
  if (scaling.kind == Kind::kLlama3) {
    RETURN_IF_ERROR(CheckPositive("low_freq_factor", scaling.low_freq_factor));
    RETURN_IF_ERROR(CheckPositive("high_freq_factor", scaling.high_freq_factor));
    if (scaling.high_freq_factor >= scaling.low_freq_factor) return absl::OkStatus();
    return Invalid("rope: high_freq_factor (", scaling.high_freq_factor,
                   ") must not be below low_freq_factor (", scaling.low_freq_factor, ")");
  }
  RETURN_IF_ERROR(CheckPositive("beta_fast", scaling.beta_fast));
  RETURN_IF_ERROR(CheckPositive("beta_slow", scaling.beta_slow));
  if (theta <= 1) return Invalid("rope: yarn needs a theta above 1, but it is ", theta);
  return absl::OkStatus();
}

// Every scaling blends a frequency with that frequency over `factor`. This is the latter's share.
double SlowedShare(const Rotation& rotation, int pair, double frequency) {
  const RopeScaling& scaling = rotation.scaling;
  switch (scaling.kind) {
    case RopeScaling::Kind::kNone:
    case RopeScaling::Kind::kStill:
      return 0;
    case RopeScaling::Kind::kLinear:
      return 1;
    case RopeScaling::Kind::kLlama3: {
      const double turns = scaling.original_context * frequency / kTurn;
      if (turns >= scaling.high_freq_factor) return 0;
      if (turns <= scaling.low_freq_factor) return 1;
      return (scaling.high_freq_factor - turns) /
             (scaling.high_freq_factor - scaling.low_freq_factor);
    }
    case RopeScaling::Kind::kYarn: {
      // The pair that makes so many turns within the original context.
      const auto pair_with = [&](double turns) {
        return rotation.pairing_dim * std::log(scaling.original_context / (turns * kTurn)) /
               (2 * std::log(rotation.theta));
      };
      double first = pair_with(scaling.beta_fast), last = pair_with(scaling.beta_slow);
      if (scaling.truncate) {
        first = std::floor(first);
        last = std::ceil(last);
      }
      first = std::max(first, 0.0);
      last = std::min(last, rotation.pairing_dim - 1.0);
      if (first == last) return pair > first ? 1 : 0;
      return std::clamp((pair - first) / (last - first), 0.0, 1.0);
    }
  }
  return 0;
}

}  // namespace

absl::Status Rotation::Validate() const {
  if (rotary_dim <= 0 || rotary_dim > pairing_dim || pairing_dim > head_dim) {
    return Invalid("rope: needs 0 < rotary_dim <= pairing_dim <= head_dim, but they are ",
                   rotary_dim, ", ", pairing_dim, " and ", head_dim);
  }
  if (rotary_dim % 2 != 0) return Invalid("rope: rotary_dim must be even, but is ", rotary_dim);
  if (pairing_dim % 2 != 0) return Invalid("rope: pairing_dim must be even, but is ", pairing_dim);
  RETURN_IF_ERROR(CheckPositive("theta", theta));
  RETURN_IF_ERROR(CheckPositive("magnitude", magnitude));
  RETURN_IF_ERROR(CheckScaling(scaling, theta));
  const double slowest = scaling.kind == RopeScaling::Kind::kNone ? 1 : scaling.factor;
  if (!std::isfinite(std::max(1.0, 1 / theta) / slowest)) {
    return Invalid("rope: theta (", theta, ") and factor (", slowest, ") overflow the frequencies");
  }
  return absl::OkStatus();
}

std::vector<double> Rotation::Frequencies() const {
  std::vector<double> frequencies(rotary_dim / 2);
  if (scaling.kind == RopeScaling::Kind::kStill) return frequencies;
  for (int pair = 0; pair < rotary_dim / 2; ++pair) {
    const double plain = std::pow(theta, -2.0 * pair / pairing_dim);
    const double share = SlowedShare(*this, pair, plain);
    frequencies[pair] = share == 0 ? plain : std::lerp(plain, plain / scaling.factor, share);
  }
  return frequencies;
}

std::vector<uint64_t> Rotation::Turns() const {
  std::vector<uint64_t> turns;
  for (const double frequency : Frequencies()) {
    turns.push_back(static_cast<uint64_t>(std::fmod(frequency / kTurn, 1.0) * 0x1p64));
  }
  return turns;
}

absl::Status RopeParams::Validate() const {
  RETURN_IF_ERROR(rotation.Validate());
  RETURN_IF_ERROR(CheckPositive("the factor's period", factor.period));
  RETURN_IF_ERROR(CheckExtents("rope", {{"tokens", tokens}, {"heads", heads}}, INT_MAX));
  RETURN_IF_ERROR(
      CheckExtents("rope", {{"heads", heads}, {"head_dim", rotation.head_dim}}, INT_MAX));
  return CheckExtents("rope",
                      {{"tokens", tokens}, {"heads", heads}, {"head_dim", rotation.head_dim}});
}

size_t RopeParams::output_elements() const {
  return static_cast<size_t>(tokens) * heads * rotation.head_dim;
}

absl::Status RopeBuffers::Check(const RopeParams& params) const {
  const size_t count = params.output_elements();
  const size_t tokens = params.tokens, pairs = params.rotation.rotary_dim / 2;
  return CheckBuffers(params.kName, {{"x", x.size(), count},
                                     {"positions", positions.size(), tokens},
                                     {"turns", turns.size(), pairs},
                                     {"y", y.size(), count}});
}

}  // namespace nibble
