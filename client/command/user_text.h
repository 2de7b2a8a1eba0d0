// Text as people type and save it.
#pragma once

#include <iosfwd>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace nibble {

inline constexpr char kByteOrderMark[] = "\xEF\xBB\xBF";

// Both leave out what editors and `echo` add, which would change the answer: a byte-order mark, the
// CR of CRLF, and the last newline.
std::string ReadPrompt(std::istream& input);
// The next line, or nothing at the end. A line that ends in \ goes on in the next.
std::optional<std::string> ReadMessage(std::istream& input);

// Protocol Buffers would send it, and the server could say only that it cannot parse the message.
absl::Status CheckUtf8(std::string_view what, const std::string& text);

}  // namespace nibble
