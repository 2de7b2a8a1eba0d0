#include "server/generation/adapter_folder.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_replace.h"
#include "server/log/log.h"

namespace nibble {
namespace {

// So many adapters beyond the places keep their small files in memory.
constexpr int kExtraKnownAdapters = 256;

absl::Status Broken(const std::string& name, std::string_view cause) {
  return LoggableError(absl::StatusCode::kFailedPrecondition, "the adapter cannot be loaded",
                       absl::StrCat(": ", Quoted(name), ": ", Text(cause)));
}

absl::Status Changed(const std::string& name) {
  return LoggableError(absl::StatusCode::kAborted, "the adapter changed while it was read",
                       absl::StrCat(": ", Quoted(name)));
}

}  // namespace

AdapterFolder::AdapterFolder(std::filesystem::path root, int places, Readers readers)
    : root_(std::move(root)), places_(places), readers_(std::move(readers)) {}

bool AdapterFolder::Has(std::string_view name) const {
  return !absl::IsNotFound(FindAdapterFiles(root_, name).status());
}

absl::StatusOr<AdapterFolder::Model> AdapterFolder::FindKnown(const std::string& name) {
  ASSIGN_OR_RETURN(const AdapterFiles files, FilesOf(name));
  return Recall(name, files);
}

absl::StatusOr<AdapterFolder::Model> AdapterFolder::Find(const std::string& name) {
  ASSIGN_OR_RETURN(const AdapterFiles files, FilesOf(name));
  if (Model known = Recall(name, files)) return known;
  absl::StatusOr<ServedModel> read = readers_.model(files.folder, name);
  RETURN_IF_ERROR(Outcome(name, files, read.status()));
  read->adapter_version = files.version;
  compilers_.Equip(*read);
  auto model = std::make_shared<const ServedModel>(*std::move(read));

  const std::lock_guard lock(mutex_);
  known_[name] = {model, ++clock_};
  if (std::ssize(known_) > places_ + kExtraKnownAdapters) {
    const auto last_used = [](const auto& named) { return named.second.last_used; };
    known_.erase(std::ranges::min_element(known_, {}, last_used));
  }
  return model;
}

absl::StatusOr<PackedAdapter> AdapterFolder::ReadWeights(const ServedModel& adapter) const {
  const std::string& name = adapter.names.front();
  const absl::StatusOr<AdapterFiles> files = FindAdapterFiles(root_, name);
  if (!files.ok() || files->version != adapter.adapter_version) return Changed(name);
  absl::StatusOr<PackedAdapter> weights = readers_.weights(files->folder);
  RETURN_IF_ERROR(Outcome(name, *files, weights.status()));
  return weights;
}

absl::StatusOr<AdapterFiles> AdapterFolder::FilesOf(const std::string& name) const {
  absl::StatusOr<AdapterFiles> files = FindAdapterFiles(root_, name);
  if (files.ok()) return files;
  if (!absl::IsNotFound(files.status())) return Broken(name, std::string(files.status().message()));
  return absl::NotFoundError(absl::StrCat(
      "model ", Quoted(name), " is not served here; /v1/models and GetModelInfo list the names"));
}

absl::Status AdapterFolder::Outcome(const std::string& name, const AdapterFiles& files,
                                    const absl::Status& status) const {
  const absl::StatusOr<AdapterFiles> now = FindAdapterFiles(root_, name);
  if (!now.ok() || *now != files) return Changed(name);
  if (status.ok()) return status;
  // A caller has no need of the server's paths.
  const std::string folder = files.folder.string();
  return Broken(
      name, absl::StrReplaceAll(status.message(), {{folder + "/", ""}, {folder, "its folder"}}));
}

AdapterFolder::Model AdapterFolder::Recall(const std::string& name, const AdapterFiles& files) {
  const std::lock_guard lock(mutex_);
  const auto found = known_.find(name);
  if (found == known_.end() || found->second.model->adapter_version != files.version)
    return nullptr;
  found->second.last_used = ++clock_;
  return found->second.model;
}

}  // namespace nibble
