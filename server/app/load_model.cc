#include "server/app/load_model.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <future>
#include <optional>
#include <utility>

#include "absl/strings/str_join.h"
#include "backend/checkpoint/checkpoint.h"
#include "backend/checkpoint/generation_config.h"
#include "backend/model/model_spec.h"
#include "backend/open/estimate.h"
#include "backend/open/load.h"
#include "server/app/find_checkpoints.h"
#include "server/log/log.h"
#include "server/text/added_tokens.h"

namespace nibble {
namespace {

void WarnOfTemplate(const ServedModel& model) {
  if (model.chat_template.ok()) return;
  const absl::Status& status = model.chat_template.status();
  spdlog::log(absl::IsNotFound(status) ? spdlog::level::info : spdlog::level::warn,
              "Only plain prompts will work: {}", std::string(status.message()));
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

absl::StatusOr<std::unique_ptr<Tokenizer>> ReadTokenizer(const Checkpoint& checkpoint,
                                                         const Checkpoint* base = nullptr) {
  ASSIGN_OR_RETURN(std::unique_ptr<Tokenizer> tokenizer, Tokenizer::Load(checkpoint, base));
  RETURN_IF_ERROR(InContext(checkpoint.name(), tokenizer->CheckRoundTrip()));
  return tokenizer;
}

// Without an end-of-text id that can be sampled, every chat answer would run on to max_tokens.
absl::Status CheckAnswersCanEnd(const ServedModel& model, const ModelSpec& spec) {
  if (!model.chat_template.ok()) return absl::OkStatus();
  std::vector<int32_t> ids = model.config.eos_tokens;
  if (const auto eos = model.tokenizer->eos_token_id()) ids.push_back(*eos);
  const int sampleable = std::min(model.tokenizer->size(), spec.vocabulary_size);
  const auto is_usable = [&](int32_t id) {
    return id < sampleable && std::ranges::count(model.config.suppress_tokens, id) == 0;
  };
  if (std::ranges::any_of(ids, is_usable)) return absl::OkStatus();
  return Invalid(Quoted(model.names.front()),
                 " has a chat template but no usable end-of-text id, so no answer would end; set "
                 "eos_token in tokenizer_config.json, or eos_token_id in generation_config.json to "
                 "an id below ",
                 sampleable, " that is not in suppress_tokens");
}

// Reads the base model's small files. The caller sets the names and the back end.
absl::StatusOr<ServedModel> ReadBase(const Checkpoint& checkpoint, const ModelSpec& spec,
                                     bool has_text,
                                     const std::optional<TemplateSource>& chat_template) {
  ServedModel model;
  ASSIGN_OR_RETURN(model.config, LoadGenerationConfig(checkpoint));
  for (const int token : model.config.eos_tokens) {
    if (token < spec.vocabulary_size) continue;
    spdlog::warn("eos_token_id {} ends no answer, since the model's last token is {}", token,
                 spec.vocabulary_size - 1);
  }
  if (!has_text) return model;
  ASSIGN_OR_RETURN(model.tokenizer, ReadTokenizer(checkpoint));
  model.chat_template = ChatTemplate::Load(checkpoint, chat_template, model.tokenizer);
  WarnOfTemplate(model);
  return model;
}

// Trainers save a copy of the base's tokenizer, which need not be kept twice.
bool HasSameTokens(const Tokenizer& first, const Tokenizer& second) {
  const auto encodes_alike = [&](const AddedToken& token) {
    return first.Encode(token.content, false) == second.Encode(token.content, false);
  };
  return first.size() == second.size() && first.Encode("", true) == second.Encode("", true) &&
         std::ranges::equal(first.added_tokens(), second.added_tokens(), {}, &AddedToken::content,
                            &AddedToken::content) &&
         std::ranges::all_of(first.added_tokens(), encodes_alike);
}

// Returns the base, with the generation config, tokenizer and template that the adapter has of its
// own.
absl::StatusOr<ServedModel> ReadAdapted(const Checkpoint& adapter,
                                        const Checkpoint& base_checkpoint, const ServedModel& base,
                                        const std::optional<TemplateSource>& chat_template) {
  ServedModel model = base;
  ASSIGN_OR_RETURN(model.config, LoadGenerationConfig(adapter, base.config));
  if (!base.tokenizer) return model;

  if (const auto eos = base.tokenizer->eos_token_id()) model.config.eos_tokens.push_back(*eos);
  if (auto read = ReadTokenizer(adapter, &base_checkpoint); !absl::IsNotFound(read.status())) {
    ASSIGN_OR_RETURN(std::unique_ptr<Tokenizer> own, std::move(read));
    if (!HasSameTokens(*own, *base.tokenizer)) model.tokenizer = std::move(own);
  }
  ASSIGN_OR_RETURN(const auto named_tokens, adapter.SpecialTokens());
  if (const auto eos = named_tokens.find("eos_token"); eos != named_tokens.end()) {
    ASSIGN_OR_RETURN(const std::vector<TokenId> ids,
                     model.tokenizer->Encode(MarkedText{eos->second}, {}));
    if (ids.size() != 1)
      return Invalid(adapter.name(), ": its eos_token ", Quoted(eos->second),
                     " is no token of the model");
    model.config.eos_tokens.push_back(ids[0]);
  }

  const absl::StatusOr<TemplateSources> sources = adapter.Templates();
  if (chat_template || !absl::IsNotFound(sources.status())) {
    // Without names for the special tokens it takes the base's.
    const bool borrows = named_tokens.empty() && (chat_template || sources.ok());
    model.chat_template = ChatTemplate::Load(
        borrows ? base_checkpoint : adapter,
        borrows && !chat_template ? sources->usual : chat_template, model.tokenizer);
    WarnOfTemplate(model);
  }
  return model;
}

void SetDefaults(const RequestDefaults& defaults, ServedModel& model) {
  model.defaults = defaults;
  ForEachSamplingField([&](const auto&, auto member) {
    if (member(defaults.sampling)) member(model.config.sampling) = member(defaults.sampling);
  });
}

absl::StatusOr<std::optional<TemplateSource>> ReadTemplateFlag(const Flags& flags) {
  if (flags.chat_template.empty()) return std::optional<TemplateSource>();
  absl::StatusOr<TemplateSource> source = ReadTemplateFile(flags.chat_template);
  RETURN_IF_ERROR(InContext("--chat-template", source.status()));
  return std::optional(*std::move(source));
}

}  // namespace

absl::StatusOr<std::vector<ServedModel>> ReadServedModels(const Flags& flags,
                                                          const CheckpointPaths& found,
                                                          const ModelSpec& spec) {
  ASSIGN_OR_RETURN(const std::optional<TemplateSource> chat_template, ReadTemplateFlag(flags));
  const std::unique_ptr<Checkpoint> checkpoint =
      OpenCheckpoint({found.base, flags.config_overrides});
  ASSIGN_OR_RETURN(const ServedModel base,
                   ReadBase(*checkpoint, spec, !flags.backend.random_weights, chat_template));
  std::vector<ServedModel> models;
  for (const auto& [names, adapter] : found.variants) {
    // --chat-template belongs to --model, which is the first.
    ASSIGN_OR_RETURN(ServedModel model,
                     adapter == kNoAdapter
                         ? base
                         : ReadAdapted(*OpenCheckpoint(found.adapters[adapter]), *checkpoint, base,
                                       models.empty() ? chat_template : std::nullopt));
    model.names = names;
    model.adapter = adapter;
    SetDefaults(flags.request_defaults, model);
    if (model.chat_template.ok()) {
      model.chat_template = (*model.chat_template)->WithDialect(flags.chat_dialect);
    }
    RETURN_IF_ERROR(CheckAnswersCanEnd(model, spec));
    models.push_back(std::move(model));
  }
  return models;
}

absl::StatusOr<ServedModel> LoadModel(const Flags& flags) {
  BackendOptions backend = flags.backend;
  // A GPU's driver starts while the tokenizer is read.
  const auto device = std::async(std::launch::async, CheckDevice, backend).share();
  RETURN_IF_ERROR(ReadTemplateFlag(flags).status());  // Before anything is downloaded.

  // This reads everything but the weights, so that an unsupported model fails before they are
  // downloaded.
  std::vector<ServedModel> models;
  const auto load_small_files = [&](const CheckpointPaths& found) -> absl::Status {
    backend.folder = {found.base, flags.config_overrides};
    backend.adapters = found.adapters;
    backend.draft.folder = found.drafter;
    ASSIGN_OR_RETURN(const ModelSpec spec, CheckConfigs(backend));
    ASSIGN_OR_RETURN(models, ReadServedModels(flags, found, spec));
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
  const bool is_snapshot = found.base.parent_path().filename() == "snapshots";
  LogEvent("loading")
      .Quote("folder", found.base.string())
      .Quote("commit", is_snapshot ? found.base.filename().string() : "")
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
    model.backend = loaded;
    SuppressOthersTokens(backend.sampleable_tokens, model);
    WarnOfIgnoredKeys(model);
  }
  ServedModel first = models.front();
  first.others.assign(models.begin() + 1, models.end());
  return first;
}

}  // namespace nibble
