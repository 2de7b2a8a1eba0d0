#include "server/app/load_model.h"

#include <algorithm>
#include <future>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "backend/checkpoint/adapter_set.h"
#include "backend/open/estimate.h"
#include "backend/open/load.h"
#include "server/app/find_checkpoints.h"
#include "server/app/model_reader.h"
#include "server/generation/adapter_folder.h"
#include "server/hub/names.h"
#include "server/log/log.h"

namespace nibble {
namespace {

// Returns the commit of a folder or a file in the Hub's cache, and an empty string for any other.
std::string CommitOf(std::filesystem::path path) {
  for (; path.has_relative_path(); path = path.parent_path()) {
    std::string name = path.filename();
    if (path.parent_path().filename() == "snapshots" && IsSha1(name)) return name;
  }
  return "";
}

void WarnOfIgnoredKeys(const ServedModel& model) {
  if (model.config.ignored_keys.empty()) return;
  LogEvent("generation_config_keys_ignored")
      .Quote("model", model.names.front())
      .Quote("keys", absl::StrJoin(model.config.ignored_keys, ", "))
      .Write(LogEvent::kWarning);
}

// The back end samples up to the largest tokenizer's size, so the tokens that another adapter has
// added must be suppressed for this model.
void SuppressOthersTokens(int sampleable_tokens, ServedModel& model) {
  if (!model.tokenizer) return;
  for (TokenId token = model.tokenizer->size(); token < sampleable_tokens; ++token) {
    model.config.suppress_tokens.push_back(token);
  }
}

void Attach(const std::shared_ptr<Backend>& backend, int sampleable_tokens, ServedModel& model) {
  model.backend = backend;
  SuppressOthersTokens(sampleable_tokens, model);
  WarnOfIgnoredKeys(model);
}

std::shared_ptr<AdapterFolder> OpenAdapterFolder(const std::filesystem::path& root,
                                                 const BackendOptions& options,
                                                 const std::shared_ptr<ModelReader>& reader,
                                                 const std::shared_ptr<Backend>& backend) {
  using std::filesystem::path;
  const auto open = [reader,
                     rank = options.place_rank](const path& folder) -> absl::StatusOr<Adapter> {
    ASSIGN_OR_RETURN(Adapter adapter, Adapter::Open(folder, reader->spec()));
    RETURN_IF_ERROR(CheckFitsPlace(adapter, rank));
    return adapter;
  };
  const auto read_model = [=, sampleable = options.sampleable_tokens](
                              const path& folder,
                              const std::string& name) -> absl::StatusOr<ServedModel> {
    ASSIGN_OR_RETURN(const Adapter adapter, open(folder));
    if (!adapter.warning().empty()) {
      LogEvent("adapter_tensors_skipped")
          .Quote("name", name)
          .Quote("warning", adapter.warning())
          .Write(LogEvent::kWarning);
    }
    ASSIGN_OR_RETURN(ServedModel model, reader->ReadAdapter(folder, name));
    Attach(backend, sampleable, model);
    model.adapter_changes_tower = backend->info().images.ok() && adapter.changes_tower();
    return model;
  };
  const auto read_weights = [open](const path& folder) -> absl::StatusOr<PackedAdapter> {
    ASSIGN_OR_RETURN(const Adapter adapter, open(folder));
    return PackedAdapter::Of(adapter);
  };
  return std::make_shared<AdapterFolder>(root, options.adapter_places,
                                         AdapterFolder::Readers{read_model, read_weights});
}

}  // namespace

absl::StatusOr<ServedModel> LoadModel(const Flags& flags) {
  BackendOptions backend = flags.backend;
  // A GPU's driver starts while the tokenizer is read.
  const auto device = std::async(std::launch::async, CheckDevice, backend).share();
  ASSIGN_OR_RETURN(const auto chat_template, ReadTemplateFlag(flags));  // Before any download.

  // This reads everything but the weights, so that an unsupported model fails before they are
  // downloaded.
  std::shared_ptr<ModelReader> reader;
  std::vector<ServedModel> models;
  const auto load_small_files = [&](const CheckpointPaths& found) -> absl::Status {
    backend.folder = {found.base, flags.config_overrides};
    backend.adapters = found.adapters;
    backend.draft.folder = found.drafter;
    ASSIGN_OR_RETURN(const ModelSpec spec, CheckConfigs(backend));
    ASSIGN_OR_RETURN(reader, ModelReader::Open(flags, found.base, spec, chat_template));
    ASSIGN_OR_RETURN(models, reader->ReadVariants(found));
    for (const ServedModel& model : models) {
      if (!model.tokenizer) continue;
      backend.sampleable_tokens = std::max(backend.sampleable_tokens,
                                           std::min(model.tokenizer->size(), spec.vocabulary_size));
    }
    return device.get();
  };
  ASSIGN_OR_RETURN(const CheckpointPaths found, FindCheckpoints(flags, load_small_files));
  if (backend.folder.path != found.base) RETURN_IF_ERROR(load_small_files(found));
  backend.draft.folder = found.drafter;
  LogEvent("loading")
      .Quote("folder", found.base.string())
      .Quote("commit", CommitOf(found.base))
      .Write(LogEvent::kInfo);
  for (const auto& [names, adapter] : found.variants) {
    if (adapter == kNoAdapter) continue;
    LogEvent("adapter")
        .Quote("name", names.front())
        .Quote("folder", found.adapters[adapter].string())
        .Write(LogEvent::kInfo);
  }

  ASSIGN_OR_RETURN(const std::shared_ptr<Backend> loaded, LoadBackend(backend));
  for (ServedModel& model : models) {
    Attach(loaded, backend.sampleable_tokens, model);
    if (model.adapter == kNoAdapter || !loaded->info().images.ok()) continue;
    ASSIGN_OR_RETURN(const Adapter adapter,
                     Adapter::Open(found.adapters[model.adapter], reader->spec()));
    model.adapter_changes_tower = adapter.changes_tower();
  }
  ServedModel first = models.front();
  first.others.assign(models.begin() + 1, models.end());
  if (!flags.adapter_folder.empty()) {
    first.adapter_folder = OpenAdapterFolder(flags.adapter_folder, backend, reader, loaded);
  }
  return first;
}

}  // namespace nibble
