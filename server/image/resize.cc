#include "server/image/resize.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "server/image/filter.h"

namespace nibble {
namespace {

// Keys's cubic, with a = -0.5.
double Cubic(double distance) {
  const double x = std::fabs(distance);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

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
          static_cast<int32_t>(std::lround(weight / sum * (1 << kFilterFractionBits))));
    }
  }
  return all;
}

}  // namespace

Pixels Resize(ImageSize from, ImageSize to,
              absl::FunctionRef<void(int row, std::span<uint8_t> rgb)> read_row) {
  const std::vector<Taps> across = MakeTaps(from.width, to.width);
  const std::vector<Taps> down = MakeTaps(from.height, to.height);
  // The ring holds as many rows, already scaled across, as one row of the result needs.
  size_t ring_rows = 0;
  for (const Taps& taps : down) ring_rows = std::max(ring_rows, taps.weights.size());
  const size_t stride = size_t{3} * to.width, source_bytes = size_t{3} * from.width;
  Pixels ring(ring_rows * (stride + 1)), source(source_bytes + 1), result(stride * to.height);
  const auto in_ring = [&](size_t row) { return &ring[row % ring_rows * (stride + 1)]; };

  std::vector<const uint8_t*> rows;
  int next = 0;
  for (size_t index = 0; index < down.size(); ++index) {
    const Taps& taps = down[index];
    const size_t end = taps.first + taps.weights.size();
    for (; next < end; ++next) {
      const bool scales = from.width != to.width;
      read_row(next, {scales ? source.data() : in_ring(next), source_bytes});
      if (scales) FilterAcross(source.data(), across, in_ring(next));
    }
    rows.clear();
    for (size_t row = taps.first; row < end; ++row) rows.push_back(in_ring(row));
    FilterDown(rows, taps.weights, {&result[index * stride], stride});
  }
  return result;
}

}  // namespace nibble
