#include "server/load_model.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <filesystem>
#include <future>
#include <optional>
#include <utility>

#include "backend/checkpoint/generation_config.h"
#include "backend/load.h"
#include "backend/model/model_spec.h"
#include "server/hub/resolve.h"
#include "server/log/log.h"

namespace nibble {

absl::StatusOr<ServedModel> LoadModel(const Flags& flags) {
  ServedModel model{.names = flags.served_names};
  BackendOptions backend = flags.backend;
  // A GPU's driver starts while the tokenizer is read.
  const auto device = std::async(std::launch::async, CheckDevice, backend).share();

  std::optional<TemplateSource> chat_template;
  if (!flags.chat_template.empty()) {
    absl::StatusOr<TemplateSource> source = ReadTemplateFile(flags.chat_template);
    RETURN_IF_ERROR(InContext("--chat-template", source.status()));
    chat_template = *std::move(source);
  }

  // All but the weights, so that what is not supported fails before they are downloaded.
  const auto load_small_files = [&](const std::filesystem::path& folder) -> absl::Status {
    ASSIGN_OR_RETURN(const ModelSpec spec, LoadModelSpec(folder));
    ASSIGN_OR_RETURN(model.config, LoadGenerationConfig(folder));
    for (const int token : model.config.eos_tokens) {
      if (token < spec.vocabulary_size) continue;
      spdlog::warn("eos_token_id {} ends no answer, since the model's last token is {}", token,
                   spec.vocabulary_size - 1);
    }
    if (!backend.random_weights) {
      ASSIGN_OR_RETURN(model.tokenizer, Tokenizer::Load(folder));
      backend.sampleable_tokens = std::min(model.tokenizer->size(), spec.vocabulary_size);
      model.chat_template = ChatTemplate::Load(folder, chat_template, model.tokenizer);
      if (!model.chat_template.ok()) {
        const absl::Status& status = model.chat_template.status();
        spdlog::log(absl::IsNotFound(status) ? spdlog::level::info : spdlog::level::warn,
                    "Only plain prompts will work: {}", std::string(status.message()));
      }
    }
    backend.folder = folder;
    return device.get();
  };
  ASSIGN_OR_RETURN(const std::filesystem::path folder,
                   ResolveModel(flags.model, {.config_only = backend.random_weights,
                                              .check_before_weights = load_small_files}));
  if (backend.folder != folder) RETURN_IF_ERROR(load_small_files(folder));
  const bool is_snapshot = folder.parent_path().filename() == "snapshots";
  LogEvent("loading")
      .Quote("folder", folder.string())
      .Quote("commit", is_snapshot ? folder.filename().string() : "")
      .Write(LogEvent::kInfo);
  ASSIGN_OR_RETURN(model.backend, LoadBackend(backend));
  return model;
}

}  // namespace nibble
