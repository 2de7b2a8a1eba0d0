// Reads the image files that requests carry. These functions are thread-safe.
#pragma once

#include <cstdint>
#include <string_view>

#include "backend/image.h"
#include "base/status.h"
#include "server/image/resize.h"

namespace nibble {

inline constexpr int64_t kMaxImagePixels = 1 << 26;
inline constexpr int kMaxImageSide = 65535;

// The size of a JPEG, PNG or WebP image once it is upright. This reads no pixels.
absl::StatusOr<ImageSize> MeasureImage(std::string_view file);

// The image, turned upright as its EXIF data says, laid over white and scaled to `size`.
absl::StatusOr<Pixels> DecodeImage(std::string_view file, ImageSize size);

}  // namespace nibble
