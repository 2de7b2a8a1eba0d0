#include "kernels/reference/vision.h"

#include <numbers>

#include "kernels/reference/elementwise.h"

namespace nibble::reference {
namespace {

// The share of entry `entry` of a table's side in the point `index` of `size`: a hat function.
double Share(int entry, int side, int index, int size) {
  const double point = size == 1 ? 0 : index * (side - 1.0) / (size - 1);
  return std::max(0.0, 1 - std::fabs(point - entry));
}

}  // namespace

Values Patches(const PatchesParams& p, std::span<const uint8_t> pixels,
               std::span<const PatchPlace> places) {
  Values y;
  for (const PatchPlace& place : places) {
    for (int i = 0; i < p.side * p.side * 3; ++i) {
      const size_t row = place.row * p.side + i / 3 / p.side;
      const size_t column = place.column * p.side + i / 3 % p.side;
      Sum sum;
      sum.Add(pixels[(row * p.width + column) * 3 + i % 3] * double{p.scale[i % 3]}, 0);
      sum.Add(p.shift[i % 3], 0);
      y.push_back(RoundedToBf16(sum.Total(2)));
    }
  }
  return y;
}

Values AddPositions(const AddPositionsParams& p, std::span<const Bf16> table,
                    std::span<const PatchPlace> places, std::span<const Bf16> y) {
  Values sums;
  for (const PatchPlace& place : places) {
    for (size_t i = 0; i < p.columns; ++i) {
      Sum sum;
      sum.Add(ToFloat(y[sums.size()]), 0);
      for (int entry = 0; entry < p.table_rows(); ++entry) {
        const double share = p.table == PositionTable::kAxes
                                 ? entry == place.column || entry == p.side + place.row
                                 : Share(entry / p.side, p.side, place.row, p.grid_rows) *
                                       Share(entry % p.side, p.side, place.column, p.grid_columns);
        const double value = ToFloat(table[entry * size_t{1} * p.columns + i]);
        if (share > 0) sum.Add(share * value, 4 * kF32Rounding * std::fabs(value));
      }
      sums.push_back(RoundedToBf16(sum.Total(5)));
    }
  }
  return sums;
}

Values LayerNorm(const LayerNormParams& p, std::span<const Bf16> x, std::span<const float> weight,
                 std::span<const float> bias) {
  Values y;
  for (size_t first = 0; first < x.size(); first += p.columns) {
    const std::span<const Bf16> row = x.subspan(first, p.columns);
    double mean = 0, variance = 0;
    for (const Bf16 value : row) mean += double{ToFloat(value)} / p.columns;
    for (const Bf16 value : row) variance += std::pow(ToFloat(value) - mean, 2) / p.columns;
    for (int i = 0; i < p.columns; ++i) {
      const double factor = weight[i] / std::sqrt(variance + p.eps), value = ToFloat(row[i]);
      const double error = kFastMath * (std::fabs(value) + std::fabs(mean)) * std::fabs(factor);
      y.push_back(RoundedToBf16({(value - mean) * factor + bias[i], error}));
    }
  }
  return y;
}

Values Gelu(const GeluParams& p, std::span<const Bf16> x) {
  Values y;
  for (const Bf16 element : x) {
    const double value = ToFloat(element);
    y.push_back(p.exact ? RoundedToBf16({value * (1 + std::erf(value / std::numbers::sqrt2)) / 2,
                                         kFastMath * std::fabs(value)})
                        : Gate(Activation::kGeluTanh, {value}, {1}));
  }
  return y;
}

Values Clamp(const ClampParams& p, std::span<const Bf16> x) {
  Values y;
  for (const Bf16 value : x) {
    y.push_back({Round(std::min(std::max(ToFloat(value), p.low), p.high), FloatType::kBf16)});
  }
  return y;
}

Values AxialRope(const AxialRopeParams& p, std::span<const Bf16> x,
                 std::span<const int32_t> positions, std::span<const uint64_t> turns,
                 std::span<const int32_t> pair_axes) {
  Values y;
  for (const Bf16 value : x) y.push_back({ToFloat(value)});
  for (size_t head = 0; head < x.size() / p.head_dim; ++head) {
    for (int pair = 0; pair < p.parts * p.pairs; ++pair) {
      const int within = pair / p.pairs * (p.head_dim / p.parts) + pair % p.pairs;
      const size_t first = head * p.head_dim + within;
      const double frequency = static_cast<double>(turns[pair]) * 0x1p-63 * std::numbers::pi;
      Turn(positions[head / p.heads * p.axes + pair_axes[pair]] * frequency, p.magnitude, y[first],
           y[first + p.distance]);
    }
  }
  return y;
}

Values Pool(const PoolParams& p, std::span<const Bf16> x, std::span<const float> scale,
            std::span<const float> shift) {
  Values y;
  for (size_t row = 0; row < p.rows; ++row) {
    for (int i = 0; i < p.columns; ++i) {
      Sum sum;
      for (int j = 0; j < p.group; ++j) {
        sum.Add(double{ToFloat(x[(row * p.group + j) * p.columns + i])} * scale[i] / p.group, 0);
      }
      sum.Add(shift[i], 0);
      y.push_back(RoundedToBf16(sum.Total(p.group + 1)));
    }
  }
  return y;
}

}  // namespace nibble::reference
