#pragma once

#include <string>

#include "server/flags.h"

namespace nibble {

// The report of --check, or why the model is not supported.
absl::StatusOr<std::string> CheckModel(const Flags& flags);

}  // namespace nibble
