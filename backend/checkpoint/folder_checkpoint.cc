#include "backend/checkpoint/folder_checkpoint.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <optional>
#include <system_error>

#include "backend/checkpoint/config_overrides.h"
#include "backend/checkpoint/drafter_weights.h"
#include "backend/checkpoint/stored_tower.h"
#include "backend/checkpoint/stored_weights.h"
#include "backend/checkpoint/weight_files.h"
#include "backend/options.h"

namespace nibble {
namespace {

constexpr char kGiveFolder[] =
    "give the folder that holds config.json and the safetensors files, or a GGUF file";

// `hf download` fills a snapshot of the Hub's cache with the whole repository, stale shards too.
// Its files are links, so a plain file there is one that somebody copied in.
WeightSource SourceOf(const std::filesystem::path& folder, const std::vector<std::string>& names) {
  std::error_code ignored;
  const auto is_copied_in = [&](const std::string& name) {
    return name.ends_with(".safetensors") && !std::filesystem::is_symlink(folder / name, ignored);
  };
  const bool is_snapshot =
      std::filesystem::canonical(folder, ignored).parent_path().filename() == "snapshots";
  return is_snapshot && std::ranges::none_of(names, is_copied_in) ? WeightSource::kHub
                                                                  : WeightSource::kFolder;
}

// What the tensors are opened for.
enum class Part { kDecoder, kMtp, kTower };

absl::StatusOr<TensorTable> OpenTensors(const std::filesystem::path& folder, Part part) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(folder));
  std::optional<std::string> index;
  if (std::ranges::count(names, kWeightIndexFile) > 0) {
    ASSIGN_OR_RETURN(index, ReadWholeFile(folder / kWeightIndexFile));
  }
  absl::StatusOr<WeightFiles> files = ChooseWeightFiles(names, index, SourceOf(folder, names));
  RETURN_IF_ERROR(InContext(folder.string(), files.status()));
  if (part == Part::kDecoder && !files->warning.empty()) {
    spdlog::warn("{}: {}", folder.string(), files->warning);
  }
  if (part == Part::kMtp &&
      std::ranges::count(names, kMtpFile) > std::ranges::count(files->names, kMtpFile)) {
    files->names.emplace_back(kMtpFile);
  }
  return TensorTable::Open(folder, files->names);
}

absl::StatusOr<JsonNode> ReadImageProcessor(const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(const JsonNode processor, JsonNode::ReadIfExists(folder / kProcessorFile));
  if (processor["image_processor"].present()) return processor["image_processor"];
  ASSIGN_OR_RETURN(JsonNode settings, JsonNode::ReadIfExists(folder / kImageProcessorFile));
  if (settings.present()) return settings;
  return Invalid("the checkpoint has neither ", kImageProcessorFile, " nor an image_processor in ",
                 kProcessorFile, "; copy one from the model that this one derives from");
}

}  // namespace

absl::StatusOr<JsonNode> FolderCheckpoint::Config() const {
  absl::StatusOr<JsonNode> config = JsonNode::Read(folder_ / "config.json");
  if (config.ok() && !config_overrides_.empty()) {
    return WithOverrides(*config, config_overrides_, folder_ / "config.json");
  }
  if (!absl::IsNotFound(config.status())) return config;
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(folder_));
  const char* advice = std::ranges::count(names, "adapter_config.json") > 0
                           ? "it holds an adapter, which cannot be another adapter's base"
                           : kGiveFolder;
  return absl::NotFoundError(absl::StrCat(folder_.string(), " has no config.json: ", advice));
}

absl::StatusOr<JsonNode> FolderCheckpoint::GenerationDefaults() const {
  return JsonNode::ReadIfExists(folder_ / "generation_config.json");
}

absl::StatusOr<Conventions> FolderCheckpoint::LoadConventions() const {
  ASSIGN_OR_RETURN(const JsonNode config, Config());
  ASSIGN_OR_RETURN(const JsonNode gptq_config, JsonNode::ReadIfExists(folder_ / kGptqConfigFile));
  ASSIGN_OR_RETURN(const JsonNode modelopt_config,
                   JsonNode::ReadIfExists(folder_ / kModelOptConfigFile));
  return ReadConventions(config, gptq_config, modelopt_config);
}

absl::Status FolderCheckpoint::CheckQuantization() const { return LoadConventions().status(); }

absl::StatusOr<std::unique_ptr<Weights>> FolderCheckpoint::OpenWeights(
    const ModelSpec& model, MatrixSource::Quantize quantize) const {
  ASSIGN_OR_RETURN(Conventions conventions, LoadConventions());
  conventions.headers_only = headers_only_;
  ASSIGN_OR_RETURN(TensorTable tensors, OpenTensors(folder_, Part::kDecoder));
  return OpenStoredWeights(std::move(tensors), conventions, model, quantize);
}

absl::StatusOr<std::unique_ptr<DrafterWeights>> FolderCheckpoint::OpenDrafterWeights(
    const DrafterSpec& drafter) const {
  ASSIGN_OR_RETURN(Conventions conventions, LoadConventions());
  conventions.headers_only = headers_only_;
  ASSIGN_OR_RETURN(TensorTable tensors,
                   OpenTensors(folder_, drafter.is_inside_model ? Part::kMtp : Part::kDecoder));
  return OpenStoredDrafter(std::move(tensors), conventions, drafter, name());
}

absl::StatusOr<TowerSource> FolderCheckpoint::OpenTower(const ModelSpec& model,
                                                        const ImageOptions& options,
                                                        bool random) const {
  if (!options.mmproj.empty())
    return Invalid("--mmproj needs a GGUF model, but ", name(), " is a folder");
  ASSIGN_OR_RETURN(const JsonNode config, Config());
  if (!HasTower(config)) return absl::NotFoundError(kNoTower);
  ASSIGN_OR_RETURN(const JsonNode processor, ReadImageProcessor(folder_));
  ASSIGN_OR_RETURN(TowerSpec spec, ReadTowerSpec(config, processor, model, options.max_tokens));
  if (random) return TowerSource{std::move(spec), RandomTowerWeights()};
  ASSIGN_OR_RETURN(Conventions conventions, LoadConventions());
  conventions.headers_only = headers_only_;
  ASSIGN_OR_RETURN(TensorTable tensors, OpenTensors(folder_, Part::kTower));
  auto weights = OpenStoredTower(std::move(tensors), conventions, spec);
  if (!weights.ok()) return Invalid(weights.status().message());  // A missing tensor is a fault.
  return TowerSource{std::move(spec), *std::move(weights)};
}

absl::StatusOr<TokenizerFiles> FolderCheckpoint::TokenizerDocuments() const {
  absl::StatusOr<JsonNode> tokenizer = JsonNode::Read(folder_ / "tokenizer.json");
  if (absl::IsNotFound(tokenizer.status())) {
    return absl::NotFoundError(absl::StrCat(
        (folder_ / "tokenizer.json").string(),
        " is missing. Copy it from the model that this one derives from, or write it with "
        "transformers: AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"));
  }
  TokenizerFiles files;
  ASSIGN_OR_RETURN(files.tokenizer, std::move(tokenizer));
  ASSIGN_OR_RETURN(files.config, JsonNode::ReadIfExists(folder_ / "tokenizer_config.json"));
  ASSIGN_OR_RETURN(files.special_tokens_map,
                   JsonNode::ReadIfExists(folder_ / "special_tokens_map.json"));
  ASSIGN_OR_RETURN(files.added_tokens, JsonNode::ReadIfExists(folder_ / "added_tokens.json"));
  return files;
}

absl::StatusOr<TemplateSources> FolderCheckpoint::Templates() const {
  return ReadTemplates(folder_);
}

absl::StatusOr<std::map<std::string, std::string>> FolderCheckpoint::SpecialTokens() const {
  return ReadNamedTokens(folder_);
}

absl::StatusOr<std::vector<std::string>> ListFolder(const std::filesystem::path& folder) {
  std::vector<std::string> names;
  std::error_code error, ignored;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    if (entry->exists(ignored)) names.push_back(entry->path().filename());
  }
  if (error) return Invalid("cannot read the folder ", folder.string(), ": ", error.message());
  return names;
}

}  // namespace nibble
