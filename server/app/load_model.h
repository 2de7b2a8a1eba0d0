#pragma once

#include <vector>

#include "backend/model/model_spec.h"
#include "base/status.h"
#include "server/app/find_checkpoints.h"
#include "server/app/flags.h"
#include "server/generation/served_model.h"

namespace nibble {

// Reads the generation config, the tokenizer and the chat template of each of `found.variants`, and
// refuses those that cannot be served. The results have no back end yet.
absl::StatusOr<std::vector<ServedModel>> ReadServedModels(const Flags& flags,
                                                          const CheckpointPaths& found,
                                                          const ModelSpec& spec);

// Finds or downloads the model and loads it. `flags.served_names` must not be empty. It cannot be
// cancelled, but the process may exit at any moment.
absl::StatusOr<ServedModel> LoadModel(const Flags& flags);

}  // namespace nibble
