// The tags of Muse Glimmer's calls. A name or key ends with kEndOfName.
#pragma once

#include <string_view>

namespace nibble::atem {

inline constexpr std::string_view kCalls = "<atem:function_calls>";
inline constexpr std::string_view kInvoke = "<atem:invoke name=\"";
inline constexpr std::string_view kParameter = "<atem:parameter name=\"";
inline constexpr std::string_view kEndOfName = "\">";
inline constexpr std::string_view kCloseParameter = "</atem:parameter>";
inline constexpr std::string_view kCloseInvoke = "</atem:invoke>";
inline constexpr std::string_view kCloseCalls = "</atem:function_calls>";

}  // namespace nibble::atem
