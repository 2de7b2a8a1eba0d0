#include "server/api/image_fields.h"

#include <memory>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "server/parse/content.h"

namespace nibble {
namespace {

absl::StatusOr<ImageFile> Decode(const JsonNode& node, absl::string_view base64) {
  std::string bytes;
  if (!absl::Base64Unescape(base64, &bytes) && !absl::WebSafeBase64Unescape(base64, &bytes)) {
    return node.Error("is not valid base64");
  }
  return ImageFile{std::string(absl::StripTrailingAsciiWhitespace(node.Error("").message())),
                   std::make_shared<const std::string>(std::move(bytes))};
}

}  // namespace

absl::StatusOr<ImageFile> ReadImageUrl(const JsonNode& node) {
  const JsonNode field = node.is_object() ? node["url"] : node;
  ASSIGN_OR_RETURN(const std::string url, field.Get<std::string>());
  const absl::string_view head = Text(url).substr(0, url.find(','));
  if (!absl::StartsWithIgnoreCase(head, "data:")) {
    return Unsupported(field,
                       "is not a data: URL, and this server fetches nothing; send the image as "
                       "data:image/png;base64,...");
  }
  if (head.size() == url.size() || !absl::EndsWithIgnoreCase(head, ";base64")) {
    return field.Error("must have \";base64,\" before the image's data");
  }
  return Decode(field, Text(url).substr(head.size() + 1));
}

absl::StatusOr<ImageFile> ReadBase64Image(const JsonNode& node) {
  ASSIGN_OR_RETURN(const std::string base64, node.Get<std::string>());
  return Decode(node, base64);
}

absl::Status RefuseImageSizing(Fields& fields, const Conversation& chat) {
  const JsonNode sizing = fields.Take("mm_processor_kwargs");
  if (sizing.size() == 0 || ImagesOf(chat.messages).empty()) return absl::OkStatus();
  return Unsupported(sizing, "is not supported; scale the images before sending them");
}

}  // namespace nibble
