#pragma once

#include <cstdint>
#include <span>

#include "absl/functional/function_ref.h"
#include "backend/image.h"

namespace nibble {

struct ImageSize {
  int width = 0, height = 0;  // In pixels.

  int64_t area() const { return int64_t{width} * height; }
  friend bool operator==(const ImageSize&, const ImageSize&) = default;
};

// Scales an image with the arithmetic of Pillow's bicubic filter, which the processors use.
// `read_row` gives the source's rows, as in Pixels.
Pixels Resize(ImageSize from, ImageSize to,
              absl::FunctionRef<void(int row, std::span<uint8_t> rgb)> read_row);

}  // namespace nibble
