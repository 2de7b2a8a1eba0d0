#pragma once

#include "base/status.h"
#include "server/app/flags.h"
#include "server/generation/served_model.h"

namespace nibble {

// Finds or downloads the model and loads it. `flags.served_names` must not be empty. It cannot be
// cancelled, but the process may exit at any moment.
absl::StatusOr<ServedModel> LoadModel(const Flags& flags);

}  // namespace nibble
