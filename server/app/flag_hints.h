#pragma once

#include <string>
#include <vector>

#include "base/status.h"

namespace nibble {

// The error for one or more `arguments` that are none of `flags`. For each unknown flag
// it gives our counterpart of vLLM's or llama.cpp's, or else the nearest one. It repeats no value,
// since that may be a key.
absl::Status UnknownArguments(const std::vector<std::string>& arguments,
                              const std::vector<std::string>& flags);

}  // namespace nibble
