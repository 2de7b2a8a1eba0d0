#include "kernels/reference/elementwise.h"

#include <numbers>

namespace nibble::reference {
namespace {

// What a few fp32 operations and a fast exponential, sine or reciprocal root may be off by.
constexpr double kFastMath = 1e-5;

struct Layout {
  int exponent_bits, fraction_bits;

  int max_exponent() const { return (1 << (exponent_bits - 1)) - 1; }
  int min_exponent() const { return 1 - max_exponent(); }
};

Layout LayoutOf(FloatType type) {
  if (type == FloatType::kBf16) return {8, 7};
  return type == FloatType::kF16 ? Layout{5, 10} : Layout{8, 23};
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
    const double x = ToFloat(gate[i]), product = x * ToFloat(up[i]);
    const double inner = std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x);
    const double share =
        activation == Activation::kSilu ? 1 / (1 + std::exp(-x)) : (1 + std::tanh(inner)) / 2;
    y.push_back(RoundedToBf16({product * share, kFastMath * std::fabs(product)}));
  }
  return y;
}

Values Add(std::span<const Bf16> x, std::span<const Bf16> y) {
  Values sums;
  for (size_t i = 0; i < x.size(); ++i) {
    sums.push_back({Round(double{ToFloat(x[i])} + ToFloat(y[i]), FloatType::kBf16)});
  }
  return sums;
}

Values Gather(int columns, std::span<const Bf16> x, std::span<const int32_t> indices) {
  Values y;
  for (const size_t row : indices) {
    for (const Bf16 value : x.subspan(row * columns, columns)) y.push_back({ToFloat(value)});
  }
  return y;
}

Values Rope(const RopeParams& params, std::span<const Bf16> x, std::span<const int32_t> positions) {
  const Rotation& rotation = params.rotation;
  const std::vector<double> frequencies = rotation.Frequencies();
  Values y;
  for (const Bf16 value : x) y.push_back({ToFloat(value)});
  for (size_t head = 0; head < x.size() / rotation.head_dim; ++head) {
    for (int pair = 0; pair < rotation.rotary_dim / 2; ++pair) {
      const size_t first = head * rotation.head_dim + pair;
      const size_t second = first + rotation.pairing_dim / 2;
      const double angle = positions[head / params.heads] * frequencies[pair];
      const double a = y[first].value * rotation.magnitude;
      const double b = y[second].value * rotation.magnitude;
      const double error = kFastMath * std::hypot(a, b);
      y[first] = RoundedToBf16({a * std::cos(angle) - b * std::sin(angle), error});
      y[second] = RoundedToBf16({a * std::sin(angle) + b * std::cos(angle), error});
    }
  }
  return y;
}

}  // namespace nibble::reference
