#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace nibble {

// The one of `names` that was probably meant by `given`: it is a few keystrokes away, or else one
// of the two begins with the other. Dashes in front do not count.
std::optional<std::string> NearestName(std::string_view given,
                                       const std::vector<std::string>& names);

}  // namespace nibble
