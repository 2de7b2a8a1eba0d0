#include "server/image/resize.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

namespace nibble {
namespace {

// Weights and sums are in fixed point, and each pass rounds to bytes.
constexpr int kFractionBits = 22;
constexpr int32_t kHalf = 1 << (kFractionBits - 1);

uint8_t ToByte(int32_t sum) {
  return static_cast<uint8_t>(std::clamp(sum >> kFractionBits, 0, 255));
}

// Keys's cubic, with a = -0.5.
double Cubic(double distance) {
  const double x = std::fabs(distance);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

// The source pixels that make one pixel along an axis.
struct Taps {
  size_t first = 0;
  std::vector<int32_t> weights;
};

// A reduction widens the filter, so that it does not alias.
std::vector<Taps> MakeTaps(int from, int to) {
  const double scale = static_cast<double>(from) / to, width = std::max(scale, 1.0);
  std::vector<Taps> all(to);
  std::vector<double> weights;
  for (int index = 0; index < to; ++index) {
    const double center = (index + 0.5) * scale;
    const auto edge = [&](double side) {
      return std::clamp(static_cast<int>(std::floor(center + side * width + 0.5)), 0, from);
    };
    weights.clear();
    for (int at = edge(-2); at < edge(2); ++at)
      weights.push_back(Cubic((at - center + 0.5) * (1 / width)));
    const double sum = std::accumulate(weights.begin(), weights.end(), 0.0);
    all[index].first = edge(-2);
    for (const double weight : weights) {
      all[index].weights.push_back(
          static_cast<int32_t>(std::lround(weight / sum * (1 << kFractionBits))));
    }
  }
  return all;
}

void ResizeRow(const uint8_t* source, const std::vector<Taps>& all, uint8_t* target) {
  for (const Taps& taps : all) {
    int32_t sums[3] = {kHalf, kHalf, kHalf};
    const uint8_t* value = source + 3 * taps.first;
    for (const int32_t weight : taps.weights) {
      for (int32_t& sum : sums) sum += *value++ * weight;
    }
    target = std::ranges::transform(sums, target, ToByte).out;
  }
}

}  // namespace

Pixels Resize(ImageSize from, ImageSize to,
              absl::FunctionRef<void(int row, std::span<uint8_t> rgb)> read_row) {
  const size_t stride = size_t{3} * to.width;
  Pixels rows(stride * from.height), source(size_t{3} * from.width);
  const std::vector<Taps> across = MakeTaps(from.width, to.width);
  for (int row = 0; row < from.height; ++row) {
    read_row(row, source);
    ResizeRow(source.data(), across, &rows[row * stride]);
  }

  Pixels result(stride * to.height);
  uint8_t* target = result.data();
  std::vector<int32_t> sums;
  for (const Taps& taps : MakeTaps(from.height, to.height)) {
    sums.assign(stride, kHalf);
    const uint8_t* value = &rows[taps.first * stride];
    for (const int32_t weight : taps.weights) {
      for (int32_t& sum : sums) sum += *value++ * weight;
    }
    target = std::ranges::transform(sums, target, ToByte).out;
  }
  return result;
}

}  // namespace nibble
