#include "kernels/reference/elementwise.h"

#include <numbers>

namespace nibble::reference {
namespace {

struct Layout {
  int exponent_bits, fraction_bits;

  int max_exponent() const { return (1 << (exponent_bits - 1)) - 1; }
  int min_exponent() const { return 1 - max_exponent(); }
};

Layout LayoutOf(FloatType type) {
  if (type == FloatType::kBf16) return {8, 7};
  return type == FloatType::kF16 ? Layout{5, 10} : Layout{8, 23};
}

double Activate(Activation activation, double x) {
  if (activation == Activation::kSilu) return x / (1 + std::exp(-x));
  if (activation.kind == Activation::Kind::kClampedSilu) {
    x = std::min<double>(x, activation.limit);
    return x / (1 + std::exp(-activation.gain * x));
  }
  return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
}

}  // namespace

double Decode(uint32_t bits, FloatType type) {
  const Layout layout = LayoutOf(type);
  const double sign = bits >> (layout.exponent_bits + layout.fraction_bits) & 1 ? -1 : 1;
  const int field = static_cast<int>(bits >> layout.fraction_bits) % (1 << layout.exponent_bits);
  const int exponent = field - layout.max_exponent();
  const double fraction = std::ldexp(bits % (1u << layout.fraction_bits), -layout.fraction_bits);
  if (exponent > layout.max_exponent()) return fraction == 0 ? sign * INFINITY : NAN;
  if (field == 0) return sign * std::ldexp(fraction, layout.min_exponent());
  return sign * std::ldexp(1 + fraction, exponent);
}

double Round(double value, FloatType type) {
  if (value == 0 || !std::isfinite(value)) return value;
  const Layout layout = LayoutOf(type);
  const int last_place = std::max(std::ilogb(value), layout.min_exponent()) - layout.fraction_bits;
  const double rounded = std::ldexp(std::nearbyint(std::ldexp(value, -last_place)), last_place);
  return std::ilogb(rounded) > layout.max_exponent() ? value * INFINITY : rounded;
}

Values RmsNorm(const RmsNormParams& params, std::span<const Bf16> x,
               std::span<const float> weight) {
  Values y;
  for (size_t first = 0; first < x.size(); first += params.columns) {
    const std::span<const Bf16> row = x.subspan(first, params.columns);
    double squares = 0;
    for (const Bf16 value : row) squares += std::pow(double{ToFloat(value)}, 2);
    const double root = std::sqrt(squares / params.columns + params.eps);
    for (int i = 0; i < params.columns; ++i) {
      const double value = ToFloat(row[i]) / root * (params.weighted ? weight[i] : 1);
      y.push_back(RoundedToBf16({value, kFastMath * std::fabs(value)}));
    }
  }
  return y;
}

Values GatedActivation(Activation activation, std::span<const Bf16> gate,
                       std::span<const Bf16> up) {
  Values y;
  for (size_t i = 0; i < gate.size(); ++i) {
    y.push_back(Gate(activation, {ToFloat(gate[i])}, {ToFloat(up[i])}));
  }
  return y;
}

Expected Gate(Activation activation, Expected gate, Expected up) {
  const double active = Activate(activation, gate.value);
  const auto change = [&](double step) {
    return std::fabs(Activate(activation, gate.value + step) - active);
  };
  // Within the interval, no curve leaves its chords by more than this: their second derivatives
  // stay below 0.8 times the gain, and they dip less than 0.3 below zero.
  const double bend = std::min(0.1 * activation.gain * gate.tolerance * gate.tolerance, 0.3);
  if (activation.kind == Activation::Kind::kClampedSilu) {
    up.value = std::clamp<double>(up.value, -activation.limit, activation.limit) + 1;
  }
  const double active_error = std::max(change(-gate.tolerance), change(gate.tolerance)) + bend +
                              kFastMath * std::fabs(gate.value);
  return RoundedToBf16({active * up.value, active_error * (std::fabs(up.value) + up.tolerance) +
                                               std::fabs(active) * up.tolerance});
}

Values SigmoidGate(const SigmoidGateParams& p, std::span<const Bf16> gate,
                   std::span<const Bf16> y) {
  Values gated;
  for (size_t row = 0; row < p.rows; ++row) {
    for (size_t group = 0; group < p.groups; ++group) {
      for (size_t column = 0; column < p.columns; ++column) {
        const double x =
            ToFloat(gate[row * p.row_stride + group * p.group_stride + column * p.column_stride]);
        const double value = ToFloat(y[gated.size()]) / (1 + std::exp(-x));
        gated.push_back(RoundedToBf16({value, kFastMath * std::fabs(value)}));
      }
    }
  }
  return gated;
}

Values Add(const AddParams& params, std::span<const Bf16> x, std::span<const Bf16> y) {
  const bool plain = params.x_scale == 1 && params.scale == 1;
  Values sums;
  for (size_t i = 0; i < x.size(); ++i) {
    const double a = double{ToFloat(x[i])} * params.x_scale, b = ToFloat(y[i]);
    const double sum = (a + b) * params.scale;
    const double error = 4 * kF32Rounding * (std::fabs(a) + std::fabs(b)) * std::fabs(params.scale);
    sums.push_back(plain ? Expected{Round(sum, FloatType::kBf16)} : RoundedToBf16({sum, error}));
  }
  return sums;
}

Values SoftCap(double cap, std::span<const float> logits) {
  Values y;
  for (const float logit : logits) {
    const double value = cap * std::tanh(logit / cap);
    // A tanh that is made from an exponential loses the last bits of 1 near zero.
    y.push_back({value, kFastMath * std::fabs(value) + 8 * kF32Rounding * cap});
  }
  return y;
}

Values Gather(int columns, std::span<const Bf16> x, std::span<const int32_t> indices) {
  Values y;
  for (const size_t row : indices) {
    for (const Bf16 value : x.subspan(row * columns, columns)) y.push_back({ToFloat(value)});
  }
  return y;
}

void Turn(double angle, double magnitude, Expected& first, Expected& second) {
  const double a = first.value * magnitude, b = second.value * magnitude;
  const double error = kFastMath * std::hypot(a, b);
  first = RoundedToBf16({a * std::cos(angle) - b * std::sin(angle), error});
  second = RoundedToBf16({a * std::sin(angle) + b * std::cos(angle), error});
}

Values Rope(const RopeParams& params, std::span<const Bf16> x, std::span<const int32_t> positions) {
  const Rotation& rotation = params.rotation;
  const std::vector<double> frequencies = rotation.Frequencies();
  Values y;
  for (const Bf16 value : x) y.push_back({ToFloat(value)});
  for (size_t head = 0; head < x.size() / rotation.head_dim; ++head) {
    for (int pair = 0; pair < rotation.rotary_dim / 2; ++pair) {
      const size_t first = head * rotation.head_dim + pair;
      const double angle = positions[head / params.heads] * frequencies[pair];
      const int periods = positions[head / params.heads] / params.factor.period;
      const double magnitude = rotation.magnitude * (1 + params.factor.beta * std::log1p(periods));
      Turn(angle, magnitude, y[first], y[first + rotation.pairing_dim / 2]);
    }
  }
  return y;
}

}  // namespace nibble::reference
