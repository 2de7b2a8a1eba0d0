#include <algorithm>
#include <csetjmp>
#include <cstdio>

// These two need <cstdio> before them, and the second needs the first.
#include <jpeglib.h>
//
#include <jerror.h>

#include "server/image/codecs.h"

namespace nibble {
namespace {

// Encoders write about 10 scans. Each passes over the whole image, however few bytes it has.
constexpr int kMaxScans = 100;

// libjpeg reports an error by a jump, so nothing that it calls or that calls it inside Run may have
// a destructor.
class Reader {
 public:
  explicit Reader(std::string_view file) : file_(file) {
    jpeg_.err = jpeg_std_error(&errors_);
    jpeg_.client_data = this;
    errors_.error_exit = Fail;
    errors_.emit_message = Warn;
    progress_.progress_monitor = CountScans;
  }
  Reader(const Reader&) = delete;
  ~Reader() { jpeg_destroy_decompress(&jpeg_); }

  absl::StatusOr<ImageHeader> ReadHeader() {
    RETURN_IF_ERROR(Run([this] {
      jpeg_create_decompress(&jpeg_);
      jpeg_mem_src(&jpeg_, BytesOf(file_), file_.size());
      jpeg_set_marker_processor(&jpeg_, JPEG_APP0 + 1, FindExif);
      jpeg_read_header(&jpeg_, TRUE);
    }));
    return ImageHeader{jpeg_.image_width, jpeg_.image_height, exif_};
  }

  absl::Status Decode(std::span<uint8_t> rgba) {
    const bool is_cmyk = jpeg_.out_color_space == JCS_CMYK;
    if (!is_cmyk) jpeg_.out_color_space = JCS_EXT_RGBA;
    jpeg_.progress = &progress_;
    RETURN_IF_ERROR(Run([&] {
      may_lack_end_ = !jpeg_has_multiple_scans(&jpeg_) && !jpeg_.arith_code;
      jpeg_start_decompress(&jpeg_);
      while (jpeg_.output_scanline < jpeg_.output_height) {
        JSAMPROW row = &rgba[size_t{4} * jpeg_.output_width * jpeg_.output_scanline];
        jpeg_read_scanlines(&jpeg_, &row, 1);
      }
    }));
    // Files hold the inks inverted, as Adobe's programs write them.
    for (size_t pixel = 0; is_cmyk && pixel < rgba.size(); pixel += 4) {
      const int white = rgba[pixel + 3];
      for (size_t at = pixel; at < pixel + 3; ++at) {
        rgba[at] = static_cast<uint8_t>((rgba[at] * white + 127) / 255);
      }
      rgba[pixel + 3] = 255;
    }
    return absl::OkStatus();
  }

 private:
  template <class Work>
  absl::Status Run(Work work) {
    if (setjmp(jump_) != 0) return Invalid(message_);
    work();
    return absl::OkStatus();
  }

  static Reader& Of(j_common_ptr jpeg) { return *static_cast<Reader*>(jpeg->client_data); }

  [[noreturn]] static void Fail(j_common_ptr jpeg) {
    jpeg->err->format_message(jpeg, Of(jpeg).message_);
    std::longjmp(Of(jpeg).jump_, 1);
  }

  // After some warnings libjpeg would make up pixels. The others are quirks of cameras and editors.
  static void Warn(j_common_ptr jpeg, int /*level*/) {
    const int code = jpeg->err->msg_code;
    if (code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE || code == JWRN_ARITH_BAD_CODE ||
        code == JWRN_MUST_RESYNC || (code == JWRN_JPEG_EOF && !Of(jpeg).may_lack_end_)) {
      Fail(jpeg);
    }
  }

  static void CountScans(j_common_ptr jpeg) {
    Reader& reader = Of(jpeg);
    if (reader.jpeg_.input_scan_number <= kMaxScans) return;
    std::snprintf(reader.message_, sizeof(reader.message_), "it has more than %d scans", kMaxScans);
    std::longjmp(reader.jump_, 1);
  }

  // jpeg_save_markers would take time in the square of the markers' number.
  static boolean FindExif(j_decompress_ptr jpeg) {
    Reader& reader = *static_cast<Reader*>(jpeg->client_data);
    const std::string_view rest(reinterpret_cast<const char*>(jpeg->src->next_input_byte),
                                jpeg->src->bytes_in_buffer);
    const int length = rest.size() < 2 ? 2 : std::max(BytesOf(rest)[0] << 8 | BytesOf(rest)[1], 2);
    const std::string_view segment = rest.substr(std::min<size_t>(2, rest.size()), length - 2);
    if (reader.exif_.empty() && segment.starts_with(kExifStart)) reader.exif_ = segment;
    jpeg->src->skip_input_data(jpeg, length);
    return TRUE;
  }

  std::string_view file_, exif_;
  // Only in a single scan with Huffman's codes does missing data have a warning of its own.
  bool may_lack_end_ = false;
  jpeg_decompress_struct jpeg_{};
  jpeg_error_mgr errors_{};
  jpeg_progress_mgr progress_{};
  std::jmp_buf jump_;
  char message_[JMSG_LENGTH_MAX] = {};
};

}  // namespace

absl::StatusOr<ImageHeader> ReadJpegHeader(std::string_view file) {
  return Reader(file).ReadHeader();
}

absl::Status DecodeJpeg(std::string_view file, std::span<uint8_t> rgba) {
  Reader reader(file);
  RETURN_IF_ERROR(reader.ReadHeader().status());
  return reader.Decode(rgba);
}

}  // namespace nibble
