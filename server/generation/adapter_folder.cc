#include "server/generation/adapter_folder.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/str_replace.h"
#include "server/log/log.h"

namespace nibble {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds kListPeriod(1);
// A fault may be the disk's, and pass without a change to the files.
constexpr std::chrono::seconds kFaultLifetime(10);
constexpr int kReadAttempts = 3;
// Beyond one for each place, so many adapters keep their small files in memory. Far fewer may have
// a compiler of their own, which means a tokenizer or an index of its vocabulary.
constexpr int kExtraAdapters = 256, kExtraCompilers = 4;

absl::Status Broken(const std::string& name, std::string_view cause) {
  LogEvent("adapter_failed").Quote("name", name).Quote("error", cause).Write(LogEvent::kWarning);
  return LoggableError(absl::StatusCode::kFailedPrecondition, "the adapter cannot be loaded",
                       absl::StrCat(": ", Quoted(name), ": ", Text(cause)));
}

absl::Status Changed(const std::string& name) {
  return LoggableError(absl::StatusCode::kUnavailable, "the adapter changed while it was read",
                       absl::StrCat(": ", Quoted(name), "; try again"));
}

// A caller has no need of the server's paths.
std::string WithoutFolder(const absl::Status& status, const AdapterFiles& files) {
  const std::string folder = files.folder.string();
  return absl::StrReplaceAll(status.message(), {{folder + "/", ""}, {folder, "its folder"}});
}

}  // namespace

AdapterFolder::AdapterFolder(std::filesystem::path root, int places, Readers readers)
    : root_(std::move(root)),
      places_(places),
      readers_(std::move(readers)),
      names_(ListAdapters(root_)),
      lister_(kListPeriod, [this] { List(); }) {}

std::vector<std::string> AdapterFolder::Names() const {
  const std::lock_guard lock(mutex_);
  return names_;
}

absl::StatusOr<AdapterFolder::Model> AdapterFolder::FindKnown(const std::string& name) {
  ASSIGN_OR_RETURN(const AdapterFiles files, FilesOf(name));
  return Recall(name, files);
}

absl::StatusOr<AdapterFolder::Model> AdapterFolder::Find(const std::string& name) {
  ASSIGN_OR_RETURN(Model known, FindKnown(name));
  if (known) return known;
  const std::lock_guard lock(read_mutex_);
  for (int attempt = 1;; ++attempt) {
    absl::StatusOr<Model> model = Read(name);
    if (!absl::IsUnavailable(model.status()) || attempt == kReadAttempts) return model;
  }
}

absl::StatusOr<PackedAdapter> AdapterFolder::ReadWeights(const ServedModel& adapter) {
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

absl::StatusOr<AdapterFolder::Model> AdapterFolder::Read(const std::string& name) {
  ASSIGN_OR_RETURN(const AdapterFiles files, FilesOf(name));
  ASSIGN_OR_RETURN(Model known, Recall(name, files));
  if (known) return known;
  absl::StatusOr<ServedModel> read = readers_.model(files.folder, name);
  RETURN_IF_ERROR(Outcome(name, files, read.status()));
  if (const absl::Status status = read->chat_template.status(); !status.ok()) {
    read->chat_template = absl::Status(status.code(), WithoutFolder(status, files));
  }
  read->adapter_version = files.version;
  compilers_.Equip(*read);
  Model model = std::make_shared<const ServedModel>(*std::move(read));
  Remember(name, files, model);
  return model;
}

absl::Status AdapterFolder::Outcome(const std::string& name, const AdapterFiles& files,
                                    const absl::Status& status) {
  const absl::StatusOr<AdapterFiles> now = FindAdapterFiles(root_, name);
  if (!now.ok() || *now != files) return Changed(name);
  if (status.ok()) return status;
  absl::Status fault = Broken(name, WithoutFolder(status, files));
  Remember(name, files, fault);
  return fault;
}

absl::StatusOr<AdapterFolder::Model> AdapterFolder::Recall(const std::string& name,
                                                           const AdapterFiles& files) {
  const std::lock_guard lock(mutex_);
  const auto found = known_.find(name);
  if (found == known_.end() || found->second.version != files.version) return Model();
  Known& known = found->second;
  if (known.model.ok()) known.used_at = Clock::now();
  return Clock::now() - known.used_at < kFaultLifetime ? known.model : Model();
}

void AdapterFolder::Remember(const std::string& name, const AdapterFiles& files,
                             absl::StatusOr<Model> model) {
  const std::lock_guard lock(mutex_);
  known_[name] = {files.version, std::move(model), Clock::now()};
  const auto is_too_much = [this] {
    std::set<const ConstraintCompiler*> compilers;
    for (const auto& [other, known] : known_) {
      if (known.model.ok()) compilers.insert((*known.model)->compiler.get());
    }
    return std::ssize(known_) > places_ + kExtraAdapters ||
           std::ssize(compilers) > places_ + kExtraCompilers;
  };
  const auto used_at = [](const auto& named) { return named.second.used_at; };
  while (is_too_much()) known_.erase(std::ranges::min_element(known_, {}, used_at));
}

void AdapterFolder::List() {
  std::vector<std::string> names = ListAdapters(root_);
  std::vector<Known> gone;  // Freeing a tokenizer takes too long for the lock.
  const std::lock_guard lock(mutex_);
  for (auto entry = known_.begin(); entry != known_.end();) {
    if (std::ranges::binary_search(names, entry->first)) {
      ++entry;
    } else {
      gone.push_back(std::move(known_.extract(entry++).mapped()));
    }
  }
  names_ = std::move(names);
}

}  // namespace nibble
