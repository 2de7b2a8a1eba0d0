#include "server/load_model.h"

#include <algorithm>
#include <filesystem>

#include "backend/checkpoint/generation_config.h"
#include "backend/load.h"
#include "backend/model/model_spec.h"
#include "server/hub/resolve.h"

namespace nibble {

absl::StatusOr<ServedModel> LoadModel(const Flags& flags) {
  ServedModel model{.names = flags.served_names};
  BackendOptions backend = flags.backend;

  // All but the weights, so that a model that is not supported fails before they are downloaded.
  const auto load_small_files = [&](const std::filesystem::path& folder) -> absl::Status {
    ASSIGN_OR_RETURN(const ModelSpec spec, LoadModelSpec(folder));
    ASSIGN_OR_RETURN(model.config, LoadGenerationConfig(folder));
    if (!backend.random_weights) {
      ASSIGN_OR_RETURN(model.tokenizer, Tokenizer::Load(folder));
      backend.sampleable_tokens = std::min(model.tokenizer->size(), spec.vocabulary_size);
    }
    backend.folder = folder;
    return absl::OkStatus();
  };
  ASSIGN_OR_RETURN(const ResolvedModel resolved,
                   ResolveModel(flags.model, {.config_only = backend.random_weights,
                                              .check_before_weights = load_small_files}));
  if (backend.folder != resolved.folder) RETURN_IF_ERROR(load_small_files(resolved.folder));
  ASSIGN_OR_RETURN(model.backend, LoadBackend(backend));
  return model;
}

}  // namespace nibble
