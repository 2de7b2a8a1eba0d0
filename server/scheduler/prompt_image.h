#pragma once

#include <array>
#include <cstdint>
#include <functional>

#include "backend/image.h"
#include "base/status.h"

namespace nibble {

// An image in a prompt, whose tokens there are placeholders. Its pixels are made only if the tower
// has to encode it.
struct PromptImage {
  int position = 0;  // Of its first token.
  ImageGrid grid;
  std::array<uint8_t, 32> digest{};  // The SHA-256 of its file.
  // Any thread may call this. An error is the caller's, and ends the request.
  std::function<absl::StatusOr<Pixels>()> decode;

  int end() const { return position + grid.tokens(); }
};

}  // namespace nibble
