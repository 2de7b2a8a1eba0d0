#pragma once

#include <string>

#include "server/app/flags.h"

namespace nibble {

// The report of --check. INVALID_ARGUMENT says why the model is not supported, and any other error
// why that could not be told.
absl::StatusOr<std::string> CheckModel(const Flags& flags);

// The report for an error of CheckModel.
std::string FailedCheckReport(const absl::Status& failure);

}  // namespace nibble
