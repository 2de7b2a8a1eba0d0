// The formats of image files, each behind its library. An error says what is wrong with the file.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "base/status.h"

namespace nibble {

// What a file says before its pixels.
struct ImageHeader {
  int64_t width = 0, height = 0;  // As stored, before any turn.
  std::string_view exif;          // A view of the file, or empty.
};

// Each Decode function fills `rgba`, which is [height][width][red, green, blue, alpha].
absl::StatusOr<ImageHeader> ReadJpegHeader(std::string_view file);
absl::Status DecodeJpeg(std::string_view file, std::span<uint8_t> rgba);

absl::StatusOr<ImageHeader> ReadPngHeader(std::string_view file);
absl::Status DecodePng(std::string_view file, std::span<uint8_t> rgba);

absl::StatusOr<ImageHeader> ReadWebpHeader(std::string_view file);
absl::Status DecodeWebp(std::string_view file, std::span<uint8_t> rgba);

inline constexpr std::string_view kExifStart("Exif\0\0", 6);

inline const uint8_t* BytesOf(std::string_view file) {
  return reinterpret_cast<const uint8_t*>(file.data());
}

}  // namespace nibble
