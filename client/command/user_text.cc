#include "client/command/user_text.h"

#include <utf8proc.h>

#include <istream>
#include <iterator>

#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "base/status.h"

namespace nibble {

std::string ReadPrompt(std::istream& input) {
  const std::string raw(std::istreambuf_iterator<char>(input), {});
  const std::string text =
      absl::StrReplaceAll(absl::StripPrefix(raw, kByteOrderMark), {{"\r\n", "\n"}});
  return std::string(absl::StripSuffix(text, "\n"));
}

std::optional<std::string> ReadMessage(std::istream& input) {
  std::string message;
  for (std::string line; std::getline(input, line);) {
    absl::string_view text = absl::StripSuffix(absl::StripPrefix(line, kByteOrderMark), "\r");
    const bool goes_on = absl::ConsumeSuffix(&text, "\\");
    absl::StrAppend(&message, text, goes_on ? "\n" : "");
    if (!goes_on) return message;
  }
  return message.empty() ? std::nullopt : std::optional(message);
}

absl::Status CheckUtf8(std::string_view what, const std::string& text) {
  if (utf8proc_decompose(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text),
                         nullptr, 0, utf8proc_option_t{}) >= 0) {
    return absl::OkStatus();
  }
  return Invalid(Text(what), " is not UTF-8: convert it, as with iconv");
}

}  // namespace nibble
