#include "server/anthropic/signature.h"

#include "absl/strings/escaping.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "server/text/utf8.h"

namespace nibble::anthropic {
namespace {

constexpr char kPrefix[] = "nibble:";

}  // namespace

std::string MakeSignature(std::string_view hidden_reasoning) {
  return kPrefix + absl::Base64Escape(Text(hidden_reasoning));
}

std::string HiddenReasoning(std::string_view signature) {
  absl::string_view encoded = Text(signature);
  std::string text;
  const bool is_ours =
      absl::ConsumePrefix(&encoded, kPrefix) && absl::Base64Unescape(encoded, &text);
  return is_ours && ValidUtf8Bytes(text) == text.size() ? text : "";
}

}  // namespace nibble::anthropic
