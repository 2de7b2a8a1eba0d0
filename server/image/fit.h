#pragma once

#include "backend/image.h"
#include "base/status.h"
#include "server/image/resize.h"

namespace nibble {

// The tokens that a model's processor gives to an image of this size.
absl::StatusOr<ImageGrid> FitImage(ImageSize size, const ImageFormat& format);

}  // namespace nibble
