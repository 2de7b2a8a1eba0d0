// The formulas keep the processors' order of operations, since a size may hang on the last bit.
#include "server/image/fit.h"

#include <algorithm>
#include <cmath>

namespace nibble {
namespace {

constexpr int kMaxAspectRatio = 200;  // Qwen's processor refuses more.

ImageGrid Nearest(ImageSize size, const ImageFormat& format) {
  const double side = format.token_side, area = static_cast<double>(size.area());
  const auto both = [&](auto tokens) {
    return ImageGrid{static_cast<int>(tokens(size.height)), static_cast<int>(tokens(size.width))};
  };
  const ImageGrid rounded = both([&](int length) { return std::nearbyint(length / side); });
  const int64_t pixels =
      int64_t{rounded.rows} * rounded.columns * format.token_side * format.token_side;
  if (pixels > format.max_pixels) {
    const double ratio = std::sqrt(area / static_cast<double>(format.max_pixels));
    return both([&](int length) { return std::max(std::floor(length / ratio / side), 1.0); });
  }
  if (pixels >= format.min_pixels) return rounded;
  const double ratio = std::sqrt(static_cast<double>(format.min_pixels) / area);
  return both([&](int length) { return std::ceil(length * ratio / side); });
}

ImageGrid Fill(ImageSize size, const ImageFormat& format) {
  const double ratio =
      std::sqrt(static_cast<double>(format.max_pixels) / static_cast<double>(size.area()));
  const auto tokens = [&](int length) {
    return static_cast<int>(ratio * length / format.token_side);
  };
  const ImageGrid grid = {tokens(size.height), tokens(size.width)};
  if (grid.rows == 0) return {1, std::max(size.width / size.height, 1)};
  if (grid.columns == 0) return {std::max(size.height / size.width, 1), 1};
  return grid;
}

}  // namespace

absl::StatusOr<ImageGrid> FitImage(ImageSize size, const ImageFormat& format) {
  const bool fills = format.fit == ImageFormat::Fit::kFill;
  const auto [shorter, longer] = std::minmax(size.width, size.height);
  if (!fills && longer > kMaxAspectRatio * shorter) {
    return Invalid("the image has ", size.width, " x ", size.height,
                   " pixels, but the model takes none with one side more than ", kMaxAspectRatio,
                   " times the other");
  }
  ImageGrid grid = fills ? Fill(size, format) : Nearest(size, format);
  // A side that was rounded up may have passed the limit.
  while (grid.tokens() > format.max_tokens())
    --(grid.rows > grid.columns ? grid.rows : grid.columns);
  return grid;
}

}  // namespace nibble
