#include "server/app/model_reader.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "backend/checkpoint/generation_config.h"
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

void SetDefaults(const RequestDefaults& defaults, ServedModel& model) {
  model.defaults = defaults;
  ForEachSamplingField([&](const auto&, auto member) {
    if (member(defaults.sampling)) member(model.config.sampling) = member(defaults.sampling);
  });
}

}  // namespace

absl::StatusOr<std::optional<TemplateSource>> ReadTemplateFlag(const Flags& flags) {
  if (flags.chat_template.empty()) return std::optional<TemplateSource>();
  absl::StatusOr<TemplateSource> source = ReadTemplateFile(flags.chat_template);
  RETURN_IF_ERROR(InContext("--chat-template", source.status()));
  return std::optional(*std::move(source));
}

absl::StatusOr<std::shared_ptr<ModelReader>> ModelReader::Open(
    const Flags& flags, const std::filesystem::path& base, ModelSpec spec,
    std::optional<TemplateSource> chat_template) {
  auto reader = std::make_shared<ModelReader>();
  reader->checkpoint_ = OpenCheckpoint({base, flags.config_overrides});
  const bool has_text = !flags.backend.random_weights || chat_template.has_value();
  ASSIGN_OR_RETURN(reader->base_, ReadBase(*reader->checkpoint_, spec, has_text, chat_template));
  reader->spec_ = std::move(spec);
  reader->chat_template_ = std::move(chat_template);
  reader->defaults_ = flags.request_defaults;
  reader->dialect_ = flags.chat_dialect;
  reader->tokenizers_ = {reader->base_.tokenizer};
  return reader;
}

absl::StatusOr<std::vector<ServedModel>> ModelReader::ReadVariants(const CheckpointPaths& found) {
  std::vector<ServedModel> models;
  for (const auto& [names, adapter] : found.variants) {
    // --chat-template belongs to --model, which is the first.
    ASSIGN_OR_RETURN(ServedModel model,
                     adapter == kNoAdapter
                         ? base_
                         : ReadAdapted(*OpenCheckpoint(found.adapters[adapter]),
                                       models.empty() ? chat_template_ : std::nullopt));
    model.adapter = adapter;
    ASSIGN_OR_RETURN(models.emplace_back(), Finish(std::move(model), names));
  }
  return models;
}

absl::StatusOr<ServedModel> ModelReader::ReadAdapter(const std::filesystem::path& folder,
                                                     const std::string& name) {
  ASSIGN_OR_RETURN(ServedModel model, ReadAdapted(*OpenCheckpoint(folder), std::nullopt));
  return Finish(std::move(model), {name});
}

absl::StatusOr<ServedModel> ModelReader::ReadAdapted(
    const Checkpoint& adapter, const std::optional<TemplateSource>& chat_template) {
  ServedModel model = base_;
  ASSIGN_OR_RETURN(model.config, LoadGenerationConfig(adapter, base_.config));
  if (!base_.tokenizer) return model;

  if (const auto eos = base_.tokenizer->eos_token_id()) model.config.eos_tokens.push_back(*eos);
  if (auto read = ReadTokenizer(adapter, checkpoint_.get()); !absl::IsNotFound(read.status())) {
    ASSIGN_OR_RETURN(std::unique_ptr<Tokenizer> own, std::move(read));
    model.tokenizer = Share(std::move(own));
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
        borrows ? *checkpoint_ : adapter,
        borrows && !chat_template ? sources->usual : chat_template, model.tokenizer);
    WarnOfTemplate(model);
  }
  return model;
}

absl::StatusOr<ServedModel> ModelReader::Finish(ServedModel model,
                                                std::vector<std::string> names) const {
  model.names = std::move(names);
  SetDefaults(defaults_, model);
  if (model.chat_template.ok()) model.chat_template = (*model.chat_template)->WithDialect(dialect_);
  RETURN_IF_ERROR(CheckAnswersCanEnd(model, spec_));
  return model;
}

std::shared_ptr<const Tokenizer> ModelReader::Share(std::shared_ptr<const Tokenizer> tokenizer) {
  const std::lock_guard lock(mutex_);
  std::erase_if(tokenizers_, [](const auto& weak) { return weak.expired(); });
  for (const auto& weak : tokenizers_) {
    if (auto known = weak.lock(); known && HasSameTokens(*tokenizer, *known)) return known;
  }
  tokenizers_.push_back(tokenizer);
  return tokenizer;
}

}  // namespace nibble
