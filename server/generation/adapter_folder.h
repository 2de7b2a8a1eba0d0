#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "backend/checkpoint/packed_adapter.h"
#include "base/periodic.h"
#include "server/generation/adapter_files.h"
#include "server/generation/compiler_cache.h"
#include "server/generation/served_model.h"

namespace nibble {

// The adapters of --lora-dir, as their files are at the time of each call. Thread-safe.
//
// An error is fit for a caller: NOT_FOUND, FAILED_PRECONDITION for a broken adapter, or UNAVAILABLE
// if the files changed while they were read.
class AdapterFolder {
 public:
  using Model = std::shared_ptr<const ServedModel>;

  // These take an adapter's folder, and may run on several threads at once.
  struct Readers {
    // Checks the adapter's headers, and reads all but its factors.
    std::function<absl::StatusOr<ServedModel>(const std::filesystem::path&,
                                              const std::string& name)>
        model;
    std::function<absl::StatusOr<PackedAdapter>(const std::filesystem::path&)> weights;
  };

  AdapterFolder(std::filesystem::path root, int places, Readers readers);

  int places() const { return places_; }
  CompilerCache& compilers() { return compilers_; }  // The other models share it.

  // The names of about a second ago, sorted. It touches no file, so a slow disk holds up no port.
  std::vector<std::string> Names() const;

  // Looks only at the files' metadata, and returns null if they have yet to be read.
  absl::StatusOr<Model> FindKnown(const std::string& name);
  // May take as long as reading a tokenizer does.
  absl::StatusOr<Model> Find(const std::string& name);
  // The factors of that version of the adapter.
  absl::StatusOr<PackedAdapter> ReadWeights(const ServedModel& adapter);

 private:
  // What was read of one version of an adapter.
  struct Known {
    std::string version;
    absl::StatusOr<Model> model;
    std::chrono::steady_clock::time_point used_at;  // For an error, when it was found.
  };

  absl::StatusOr<AdapterFiles> FilesOf(const std::string& name) const;
  absl::StatusOr<Model> Read(const std::string& name);
  // The outcome of a read of `files` that ended with `status`. A fault is logged and remembered.
  absl::Status Outcome(const std::string& name, const AdapterFiles& files,
                       const absl::Status& status);
  absl::StatusOr<Model> Recall(const std::string& name, const AdapterFiles& files);
  void Remember(const std::string& name, const AdapterFiles& files, absl::StatusOr<Model> model);
  void List();

  const std::filesystem::path root_;
  const int places_;
  const Readers readers_;
  CompilerCache compilers_;

  std::mutex read_mutex_;  // Small files are read one adapter at a time, and so only once.
  mutable std::mutex mutex_;
  std::map<std::string, Known> known_;
  std::vector<std::string> names_;
  Periodic lister_;  // Last, so that it starts when all else is ready.
};

}  // namespace nibble
