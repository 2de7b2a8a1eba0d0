#include <spng.h>

#include <algorithm>
#include <memory>

#include "server/image/codecs.h"

namespace nibble {
namespace {

using Context = std::unique_ptr<spng_ctx, decltype(&spng_ctx_free)>;

constexpr size_t kMaxMetadataBytes = 64 << 20;  // Once it is inflated.

absl::Status Check(int error) {
  return error == 0 ? absl::OkStatus() : Invalid(spng_strerror(error));
}

absl::StatusOr<Context> Open(std::string_view file) {
  Context context(spng_ctx_new(0), spng_ctx_free);
  RETURN_IF_ERROR(
      Check(spng_set_chunk_limits(context.get(), kMaxMetadataBytes, kMaxMetadataBytes)));
  RETURN_IF_ERROR(Check(spng_set_png_buffer(context.get(), file.data(), file.size())));
  return context;
}

// The chunk may follow the pixels, and there the library reaches it only by decoding them.
std::string_view FindExif(std::string_view file) {
  for (file.remove_prefix(8); file.size() >= 12;) {
    size_t length = 0;
    for (int i = 0; i < 4; ++i) length = length << 8 | BytesOf(file)[i];
    if (file.substr(4, 4) == "eXIf") return file.substr(8, length);
    file.remove_prefix(std::min(length + 12, file.size()));
  }
  return {};
}

}  // namespace

absl::StatusOr<ImageHeader> ReadPngHeader(std::string_view file) {
  ASSIGN_OR_RETURN(const Context context, Open(file));
  spng_ihdr header{};
  RETURN_IF_ERROR(Check(spng_get_ihdr(context.get(), &header)));
  return ImageHeader{header.width, header.height, FindExif(file)};
}

absl::Status DecodePng(std::string_view file, std::span<uint8_t> rgba) {
  ASSIGN_OR_RETURN(const Context context, Open(file));
  RETURN_IF_ERROR(Check(spng_decode_image(context.get(), rgba.data(), rgba.size(), SPNG_FMT_RGBA8,
                                          SPNG_DECODE_TRNS)));
  // This checks the last pixels' checksum. What follows them need not be sound.
  const int rest = spng_decode_chunks(context.get());
  return Check(rest == SPNG_ECHUNK_CRC ? rest : 0);
}

}  // namespace nibble
