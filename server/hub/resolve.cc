#include "server/hub/resolve.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_replace.h"
#include "backend/checkpoint/adapter_config.h"
#include "backend/checkpoint/folder_checkpoint.h"
#include "backend/checkpoint/gguf/file_names.h"
#include "backend/checkpoint/gguf/tower_config.h"
#include "backend/checkpoint/quantization_config.h"
#include "backend/checkpoint/text_files.h"
#include "backend/checkpoint/weight_files.h"
#include "base/json_file.h"
#include "server/hub/cache.h"
#include "server/hub/files.h"
#include "server/hub/headers.h"
#include "server/hub/hub_client.h"

namespace nibble {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

constexpr char kConfigFile[] = "config.json";
constexpr char kTokenizerFile[] = "tokenizer.json";
// Other clients may not have fetched these. They repeat what other files say, or their absence gets
// a refusal of its own.
constexpr std::string_view kDispensableFiles[] = {kWeightIndexFile, "added_tokens.json",
                                                  "chat_template.json", kProcessorFile,
                                                  kImageProcessorFile};

bool Contains(const Names& names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

absl::Status Require(const Names& files, const char* name) {
  if (Contains(files, name)) return absl::OkStatus();
  return absl::NotFoundError(
      absl::StrCat("there is no ", name, "; use a model saved by transformers or mlx-lm"));
}

// Whether a folder or a repository stands for one of its GGUF files, though no tag says so.
bool MeansGguf(const Names& files, const ResolveOptions& options) {
  return !options.adapter && !HoldsOnlyAnAdapter(files) && gguf::HoldsOnlyGguf(files) &&
         !(options.config_only && Contains(files, kConfigFile));
}

absl::StatusOr<fs::path> ResolveFolder(const fs::path& folder, const ResolveOptions& options) {
  const Names files = ListFolder(folder).value_or(Names());
  if (!MeansGguf(files, options)) return folder;
  const absl::StatusOr<Names> shards = gguf::ChooseOnlyModel(files);
  if (!shards.ok()) return Invalid(folder.string(), ": ", shards.status().message());
  return folder / shards->front();
}

// Brings one model's files into the cache.
class Fetcher {
 public:
  Fetcher(const ModelId& id, const ResolveOptions& options)
      : id_(id),
        options_(options),
        cache_(options.hub.cache, id.repository),
        hub_(options.hub, id) {}

  absl::StatusOr<fs::path> Run() {
    absl::StatusOr<fs::path> cached = FromCache();
    if (options_.hub.offline) {
      if (cached.ok()) return cached;
      return absl::NotFoundError(absl::StrCat(
          "the cache in ", options_.hub.cache.string(), " lacks this model (",
          cached.status().message(), "), and offline mode is on. Unset HF_HUB_OFFLINE and ",
          "TRANSFORMERS_OFFLINE to download it"));
    }

    const absl::StatusOr<Listing> listing = hub_.List(/*retry=*/!cached.ok());
    absl::StatusOr<fs::path> fetched = listing.ok() ? Fetch(*listing) : listing.status();
    if (fetched.ok() || !cached.ok() || lacks_files_) return fetched;
    if (listing.ok() && *cached == cache_.Snapshot(listing->commit)) {
      // The cached commit is the newest, but lacks small files, perhaps in a read-only cache.
      for (const std::string& name : Missing(listing->commit, SmallFiles(*listing))) {
        if (std::ranges::count(kDispensableFiles, name) > 0) continue;
        return InContext(absl::StrCat("the cached copy lacks ", name, ", which may change answers"),
                         fetched.status());
      }
    } else if (listing.ok() && !absl::IsUnavailable(fetched.status())) {
      return fetched;  // A newer commit that cannot be had is an error unless the fault may pass.
    }
    spdlog::warn("Using the cached copy of {}, which could not be updated: {}", id_.repository,
                 std::string(fetched.status().message()));
    return cached;
  }

  // Whether the error of Run is that of the caller's own check.
  bool rejected_by_caller() const { return rejected_by_caller_; }
  // Whether the error of Run is that the repository's files do not make a model.
  bool lacks_files() const { return lacks_files_; }

 private:
  // The snapshot that the revision last meant, or its GGUF file, if it has all that the server
  // needs.
  absl::StatusOr<fs::path> FromCache() const {
    const std::optional<std::string> commit = cache_.ReadRef(id_.revision);
    if (!commit) return absl::NotFoundError("it has no revision " + id_.revision);
    const Listing listing{*commit, cache_.Files(*commit)};
    ASSIGN_OR_RETURN(const Names weights, NeededWeights(listing));
    return IsGguf(listing) ? cache_.Snapshot(*commit) / weights.front() : cache_.Snapshot(*commit);
  }

  // The repository's configs, tokenizer files and templates, as far as the options want them.
  Names SmallFiles(const Listing& listing) const {
    if (IsGguf(listing)) return {};
    const bool adapter = IsAdapter(listing), headers_only = !options_.headers_folder.empty();
    Names names = {adapter ? kAdapterConfigFile : kConfigFile};
    if (!adapter && (!options_.config_only || headers_only)) {
      names.insert(names.end(), {kGptqConfigFile, kModelOptConfigFile});
    }
    if (!adapter && !options_.config_only) names.emplace_back(kWeightIndexFile);
    if (!adapter && WantsImages()) names.insert(names.end(), {kProcessorFile, kImageProcessorFile});
    if (!options_.config_only && !headers_only && !options_.drafter) {
      names.insert(names.end(), std::begin(kTextFiles), std::end(kTextFiles));
    }
    std::erase_if(names, [&](const auto& name) { return !Contains(listing.files, name); });
    return names;
  }

  absl::StatusOr<fs::path> Fetch(const Listing& listing) {
    const fs::path snapshot = cache_.Snapshot(listing.commit);
    const bool adapter = IsAdapter(listing), headers_only = !options_.headers_folder.empty();
    const Names small_files = SmallFiles(listing);
    RETURN_IF_ERROR(Download(listing.commit, Missing(listing.commit, small_files)));

    const absl::StatusOr<Names> needed = NeededWeights(listing);
    lacks_files_ = !needed.ok();
    ASSIGN_OR_RETURN(const Names all_weights, needed);
    if (IsGguf(listing)) return FetchGguf(listing, all_weights);
    const Names weights = Missing(listing.commit, all_weights);
    if (!weights.empty() && !adapter) RETURN_IF_ERROR(AskCaller(snapshot));
    if (headers_only && weights.empty()) return snapshot;
    if (headers_only) {
      return FetchHeaders(listing.commit, small_files, all_weights, options_.headers_folder);
    }
    RETURN_IF_ERROR(Download(listing.commit, weights));
    // The ref never moves from a whole model to a lone config.json.
    if (!options_.config_only || !cache_.ReadRef(id_.revision)) MoveRef(listing.commit);
    return snapshot;
  }

  absl::StatusOr<fs::path> FetchGguf(const Listing& listing, const Names& shards) {
    const std::string& commit = listing.commit;
    const fs::path model = cache_.Snapshot(commit) / shards.front();
    const bool headers_only = !options_.headers_folder.empty();
    const Names missing = Missing(commit, shards);
    if (headers_only &&
        !(missing.empty() && Missing(commit, Mmproj(listing, shards, model)).empty())) {
      ASSIGN_OR_RETURN(fs::path headers,
                       CheckedGgufHeaders(commit, shards, options_.headers_folder));
      RETURN_IF_ERROR(
          FetchHeaders(commit, {}, Mmproj(listing, shards, headers), options_.headers_folder)
              .status());
      return headers;
    }
    if (!missing.empty()) {
      if (options_.config_only)
        return CheckedGgufHeaders(commit, shards, options_.scratch->Add(cache_.Scratch()));
      if (ScratchFolders scratch; options_.check_before_weights) {
        RETURN_IF_ERROR(CheckedGgufHeaders(commit, shards, scratch.Add(cache_.Scratch())).status());
      }
      RETURN_IF_ERROR(Download(commit, missing));
    }
    if (headers_only) return model;
    // Text needs no tower, so a cache that is read-only or full still serves it.
    const absl::Status tower = Download(commit, Missing(commit, Mmproj(listing, shards, model)));
    if (!tower.ok())
      spdlog::warn("Cannot download the vision tower: {}", std::string(tower.message()));
    MoveRef(commit);
    return model;
  }

  bool WantsImages() const { return options_.images && !options_.config_only && !options_.drafter; }

  // The mmproj file that goes with the shards, if one is of use. `model` has their keys.
  Names Mmproj(const Listing& listing, const Names& shards, const fs::path& model) const {
    const absl::StatusOr<std::string> name = gguf::ChooseMmproj(listing.files, shards.front());
    if (!WantsImages() || !name.ok()) return {};
    const absl::StatusOr<gguf::Files> files = gguf::Files::Open(model);
    return files.ok() && gguf::TakesTower(*files) ? Names{*name} : Names{};
  }

  absl::StatusOr<fs::path> CheckedGgufHeaders(const std::string& commit, const Names& shards,
                                              const fs::path& folder) {
    RETURN_IF_ERROR(FetchHeaders(commit, {}, shards, folder).status());
    const absl::Status verdict = AskCaller(folder / shards.front());
    if (verdict.ok()) return folder / shards.front();
    // The user knows the repository, and not the temporary folder.
    return absl::Status(verdict.code(), absl::StrReplaceAll(verdict.message(),
                                                            {{folder.string(), id_.repository}}));
  }

  absl::Status AskCaller(const fs::path& model) {
    if (!options_.check_before_weights) return absl::OkStatus();
    absl::Status verdict = options_.check_before_weights(model);
    rejected_by_caller_ = !verdict.ok();
    return verdict;
  }

  // The ref moves last, so that it keeps naming a snapshot that works offline.
  void MoveRef(const std::string& commit) const {
    const absl::Status written = cache_.WriteRef(id_.revision, commit);
    if (!written.ok()) spdlog::warn("{}", std::string(written.message()));
  }

  absl::StatusOr<fs::path> FetchHeaders(const std::string& commit, const Names& small_files,
                                        const Names& weights, const fs::path& folder) {
    for (const std::string& name : weights)
      RETURN_IF_ERROR(InContext(name, FetchHeader(hub_, commit, name, folder)));
    for (const std::string& name : small_files) {
      std::error_code error;
      fs::copy_file(cache_.Snapshot(commit) / name, folder / name, error);
      if (error) return CacheWriteError(folder / name, error);
    }
    return folder;
  }

  bool IsAdapter(const Listing& listing) const {
    return options_.adapter || HoldsOnlyAnAdapter(listing.files);
  }

  bool IsGguf(const Listing& listing) const {
    return !id_.tag.empty() || MeansGguf(listing.files, options_);
  }

  // Fails if these files do not make a model. The index, if it is listed, must be in the cache.
  absl::StatusOr<Names> NeededWeights(const Listing& listing) const {
    if (IsGguf(listing)) return gguf::ChooseByTag(listing.files, id_.tag);
    if (IsAdapter(listing)) {
      RETURN_IF_ERROR(CheckAdapterFiles(listing.files));
      return Names{kAdapterWeightsFile};
    }
    WeightFiles weights;
    if (!options_.config_only) {
      std::optional<std::string> index;
      if (Contains(listing.files, kWeightIndexFile)) {
        ASSIGN_OR_RETURN(index, ReadWholeFile(cache_.Snapshot(listing.commit) / kWeightIndexFile));
      }
      ASSIGN_OR_RETURN(weights, ChooseWeightFiles(listing.files, index, WeightSource::kHub));
      if (options_.mtp && Contains(listing.files, kMtpFile) && !Contains(weights.names, kMtpFile)) {
        weights.names.emplace_back(kMtpFile);
      }
      if (!options_.drafter) RETURN_IF_ERROR(Require(listing.files, kTokenizerFile));
    }
    RETURN_IF_ERROR(Require(listing.files, kConfigFile));
    return std::move(weights.names);
  }

  Names Missing(const std::string& commit, Names names) const {
    const Names present = cache_.Files(commit);
    std::erase_if(names, [&](const std::string& name) { return Contains(present, name); });
    return names;
  }

  absl::Status Download(const std::string& commit, const Names& names) {
    std::vector<RemoteFile> files;
    for (const std::string& name : names) {
      absl::StatusOr<RemoteFile> file = hub_.Describe(commit, name);
      RETURN_IF_ERROR(InContext(name, file.status()));
      files.push_back(*std::move(file));
    }
    RETURN_IF_ERROR(cache_.CheckSpace(files));
    const auto download = [&](PartialBlob& blob) { return hub_.Download(commit, blob); };
    for (const RemoteFile& file : files) {
      RETURN_IF_ERROR(InContext(file.name, cache_.Add(commit, file, download)));
    }
    return absl::OkStatus();
  }

  const ModelId& id_;
  const ResolveOptions& options_;
  RepositoryCache cache_;
  HubClient hub_;
  bool rejected_by_caller_ = false;
  bool lacks_files_ = false;
};

}  // namespace

absl::StatusOr<fs::path> ResolveModel(std::string_view model, const ResolveOptions& options) {
  std::error_code error, ignored;
  if (fs::is_directory(model, error)) return ResolveFolder(model, options);
  const bool is_file = fs::exists(model, error);
  const std::optional<ModelId> id = ModelId::Parse(model);
  if (options.adapter && (is_file || (id && !id->tag.empty()))) {
    return Invalid(Text(model), " is a file. Give the folder or the repository that PEFT saved");
  }
  if (is_file) return fs::path(model);
  // Some repositories' names end so too, but they have an owner, which is no local folder.
  if (model.ends_with(".gguf") && fs::is_directory("." / fs::path(model).parent_path(), ignored)) {
    return absl::NotFoundError(
        absl::StrCat("there is no file ", absl::Utf8SafeCEscape(Text(model))));
  }
  if (!id) {
    return absl::NotFoundError(
        absl::StrCat("'", absl::Utf8SafeCEscape(Text(model)), "' is not a folder or a file (",
                     error ? error.message() : "it does not exist",
                     "), and not a Hugging Face id, which looks like OWNER/NAME, OWNER/NAME:TAG or "
                     "OWNER/NAME@REVISION"));
  }
  if (options.hub.cache.empty()) {
    return absl::FailedPreconditionError("there is no home folder to download to; set HF_HOME");
  }

  Fetcher fetcher(*id, options);
  absl::StatusOr<fs::path> folder = fetcher.Run();
  if (folder.ok() || fetcher.rejected_by_caller()) return folder;
  const absl::Status failure = InContext(model, folder.status());
  if (fetcher.lacks_files()) return Invalid(failure.message());
  // Any other INVALID_ARGUMENT is about the endpoint or its answer, and must not read as a verdict
  // on the model.
  return absl::IsInvalidArgument(failure) ? absl::UnknownError(failure.message()) : failure;
}

std::string DefaultModelName(std::string_view model) {
  std::error_code error;
  if (const std::optional<ModelId> id = ModelId::Parse(model); id && !fs::exists(model, error)) {
    return id->tag.empty() ? id->repository : absl::StrCat(id->repository, ":", id->tag);
  }
  // Links are not followed: the name that the user gave is the one that they know.
  if (fs::is_regular_file(model, error)) return gguf::Stem(fs::path(model).filename().native());
  const fs::path folder = fs::absolute(model, error).lexically_normal();
  return (folder.has_filename() ? folder : folder.parent_path()).filename();
}

}  // namespace nibble
