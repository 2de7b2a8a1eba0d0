#include "server/image/image_file.h"

#include <libexif/exif-data.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "server/image/codecs.h"

namespace nibble {
namespace {

using namespace std::string_view_literals;

// A format is known by its content, because clients often state the wrong type. Those without
// functions are here so that a refusal can name them.
struct Format {
  const char* name;
  size_t offset;
  std::string_view magic;
  absl::StatusOr<ImageHeader> (*read_header)(std::string_view) = nullptr;
  absl::Status (*decode)(std::string_view, std::span<uint8_t>) = nullptr;
};

constexpr Format kFormats[] = {
    {"JPEG", 0, "\xff\xd8\xff", ReadJpegHeader, DecodeJpeg},
    {"PNG", 0, "\x89PNG\r\n\x1a\n", ReadPngHeader, DecodePng},
    {"WebP", 8, "WEBP", ReadWebpHeader, DecodeWebp},
    {"GIF", 0, "GIF8"},
    {"AVIF", 4, "ftypavi"},
    {"HEIC", 4, "ftyphei"},
    {"HEIC", 4, "ftypmif1"},
    {"BMP", 0, "BM"},
    {"TIFF", 0, "II*\0"sv},
    {"TIFF", 0, "MM\0*"sv},
    {"PDF", 0, "%PDF"},
    {"SVG", 0, "<svg"},
    {"XML", 0, "<?xml"},
};

absl::StatusOr<const Format*> FormatOf(std::string_view file) {
  if (file.empty()) return Invalid("the image is empty");
  const Format* format = std::ranges::find_if(kFormats, [&](const Format& known) {
    return file.size() > known.offset && file.substr(known.offset).starts_with(known.magic);
  });
  if (format == std::end(kFormats)) return Invalid("the image is not a JPEG, PNG or WebP file");
  if (format->decode != nullptr) return format;
  return Invalid("the image is in ", format->name, " format; send it as JPEG, PNG or WebP");
}

// EXIF's number from 1 to 8. Viewers take data that they cannot read as 1, which is upright.
int OrientationOf(std::string_view exif) {
  if (exif.empty()) return 1;
  if (exif.starts_with(kExifStart)) exif.remove_prefix(kExifStart.size());
  const std::string segment = absl::StrCat(Text(kExifStart), Text(exif.substr(0, 1 << 16)));
  const std::unique_ptr<ExifData, decltype(&exif_data_unref)> data(exif_data_new(),
                                                                   exif_data_unref);
  exif_data_load_data(data.get(), BytesOf(segment), static_cast<unsigned>(segment.size()));
  const ExifEntry* entry = exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
  if (entry == nullptr || entry->format != EXIF_FORMAT_SHORT || entry->size < 2) return 1;
  const int value = exif_get_short(entry->data, exif_data_get_byte_order(data.get()));
  return value >= 1 && value <= 8 ? value : 1;
}

// A file whose header has been read.
struct Opened {
  absl::Status Fault(const absl::Status& status) const {
    return InContext(absl::StrCat("cannot read the ", format->name, " file"), status);
  }

  const Format* format = nullptr;
  ImageSize size;  // When upright.
  // Counted in stored pixels: the upright image's first, and the steps along a row and a column.
  int64_t origin = 0, across = 0, down = 0;
};

absl::StatusOr<Opened> Open(std::string_view file) {
  Opened image;
  ASSIGN_OR_RETURN(image.format, FormatOf(file));
  const absl::StatusOr<ImageHeader> header = image.format->read_header(file);
  RETURN_IF_ERROR(image.Fault(header.status()));
  const int64_t width = header->width, height = header->height;
  if (std::max(width, height) > kMaxImageSide || width * height > kMaxImagePixels) {
    return Invalid("the image has ", width, " x ", height, " pixels, but the limits are ",
                   kMaxImagePixels, " in all and ", kMaxImageSide, " on a side");
  }

  const int orientation = OrientationOf(header->exif);
  const bool from_right = orientation == 2 || orientation == 3 || orientation >= 7;
  const bool from_bottom =
      orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  image.size = {static_cast<int>(width), static_cast<int>(height)};
  image.origin = (from_right ? width - 1 : 0) + (from_bottom ? (height - 1) * width : 0);
  image.across = from_right ? -1 : 1;
  image.down = from_bottom ? -width : width;
  if (orientation >= 5) {
    std::swap(image.size.width, image.size.height);
    std::swap(image.across, image.down);
  }
  return image;
}

// Fills `rgb` from every `step`th pixel of `rgba`, from `pixel` on.
void CopyOverWhite(const uint8_t* rgba, int64_t pixel, int64_t step, std::span<uint8_t> rgb) {
  for (size_t at = 0; at < rgb.size(); at += 3, pixel += step) {
    const uint8_t* stored = &rgba[4 * pixel];
    const int alpha = stored[3];
    std::memcpy(&rgb[at], stored, 3);
    if (alpha == 255) continue;
    for (uint8_t& value : rgb.subspan(at, 3)) {
      value = static_cast<uint8_t>((value * alpha + 255 * (255 - alpha) + 127) / 255);
    }
  }
}

}  // namespace

absl::StatusOr<ImageSize> MeasureImage(std::string_view file) {
  ASSIGN_OR_RETURN(const Opened image, Open(file));
  return image.size;
}

absl::StatusOr<Pixels> DecodeImage(std::string_view file, ImageSize size) {
  ASSIGN_OR_RETURN(const Opened image, Open(file));
  std::vector<uint8_t> rgba(4 * image.size.area());
  RETURN_IF_ERROR(image.Fault(image.format->decode(file, rgba)));
  return Resize(image.size, size, [&](int row, std::span<uint8_t> rgb) {
    CopyOverWhite(rgba.data(), image.origin + row * image.down, image.across, rgb);
  });
}

}  // namespace nibble
