// The signature of a thinking block. Nothing is verified, since a caller may send any history. It
// carries the reasoning that a caller asked not to see, which the next turn's prompt still needs.
#pragma once

#include <string>
#include <string_view>

namespace nibble::anthropic {

// Never empty, because clients drop a block without a signature.
std::string MakeSignature(std::string_view hidden_reasoning);
// Empty for a signature that another server made.
std::string HiddenReasoning(std::string_view signature);

}  // namespace nibble::anthropic
