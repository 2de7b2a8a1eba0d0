#include <webp/decode.h>
#include <webp/demux.h>

#include <memory>

#include "server/image/codecs.h"

namespace nibble {
namespace {

constexpr char kDamaged[] = "it is damaged or cut short";

}  // namespace

absl::StatusOr<ImageHeader> ReadWebpHeader(std::string_view file) {
  WebPBitstreamFeatures features;
  if (WebPGetFeatures(BytesOf(file), file.size(), &features) != VP8_STATUS_OK)
    return Invalid(kDamaged);
  if (features.has_animation) return Invalid("it is an animation; send one of its frames");

  ImageHeader header{features.width, features.height};
  const WebPData data = {BytesOf(file), file.size()};
  const std::unique_ptr<WebPDemuxer, decltype(&WebPDemuxDelete)> chunks(WebPDemux(&data),
                                                                        WebPDemuxDelete);
  if (chunks == nullptr) return Invalid(kDamaged);
  if (WebPChunkIterator exif; WebPDemuxGetChunk(chunks.get(), "EXIF", 1, &exif)) {
    header.exif = {reinterpret_cast<const char*>(exif.chunk.bytes), exif.chunk.size};
    WebPDemuxReleaseChunkIterator(&exif);
  }
  return header;
}

absl::Status DecodeWebp(std::string_view file, std::span<uint8_t> rgba) {
  int width = 0;
  const bool decoded =
      WebPGetInfo(BytesOf(file), file.size(), &width, nullptr) &&
      WebPDecodeRGBAInto(BytesOf(file), file.size(), rgba.data(), rgba.size(), 4 * width);
  return decoded ? absl::OkStatus() : Invalid(kDamaged);
}

}  // namespace nibble
