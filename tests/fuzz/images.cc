// An image file, from its header to the pixels that a tower gets.
#include "base/check.h"
#include "server/image/fit.h"
#include "server/image/image_file.h"
#include "tests/fuzz/targets.h"
#include "tests/support/files.h"

namespace nibble::fuzz {
namespace {

// A few bytes can state an image that takes seconds to decode.
constexpr int64_t kMaxDecodedPixels = 1 << 18;

// Their tokens are small, so that a run is short.
const ImageFormat kFormats[] = {{ImageFormat::Fit::kNearest, 4, 64, 1024},
                                {ImageFormat::Fit::kFill, 6, 0, 1024}};

std::vector<std::string> Seeds() {
  std::vector<std::string> seeds;
  for (const char* name :
       {"baseline.jpg", "cmyk.jpg", "gray.jpg", "progressive.jpg", "turned7.jpg", "deep.png",
        "palette.png", "turned.png", "lossless.webp", "lossy.webp", "turned.webp"}) {
    seeds.push_back(test::ReadFile(test::DataPath("images") / name));
  }
  return seeds;
}

bool Run(std::string_view file) {
  const absl::StatusOr<ImageSize> size = MeasureImage(file);
  if (!size.ok()) return false;
  NIBBLE_CHECK(size->width > 0 && size->height > 0 && size->area() <= kMaxImagePixels);
  bool decoded = false;
  for (const ImageFormat& format : kFormats) {
    const absl::StatusOr<ImageGrid> grid = FitImage(*size, format);
    if (!grid.ok()) continue;
    NIBBLE_CHECK(grid->rows > 0 && grid->columns > 0 && grid->tokens() <= format.max_tokens());
    if (size->area() > kMaxDecodedPixels) continue;
    const ImageSize scaled = {grid->columns * format.token_side, grid->rows * format.token_side};
    const absl::StatusOr<Pixels> pixels = DecodeImage(file, scaled);
    decoded = pixels.ok();
    NIBBLE_CHECK(decoded ? std::ssize(*pixels) == 3 * scaled.area()
                         : absl::IsInvalidArgument(pixels.status()));
  }
  return decoded;
}

}  // namespace

const Target kImages{"images", Seeds, Run};

}  // namespace nibble::fuzz
