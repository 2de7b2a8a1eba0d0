#pragma once

#include <string>
#include <string_view>

namespace nibble {

// Unicode's Normalization Form C of valid UTF-8, as the `tokenizers` library computes it.
std::string ToNfc(std::string_view text);

}  // namespace nibble
