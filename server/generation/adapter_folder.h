#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "backend/checkpoint/packed_adapter.h"
#include "server/generation/adapter_files.h"
#include "server/generation/compiler_cache.h"
#include "server/generation/served_model.h"

namespace nibble {

// The adapters of --lora-dir, as their files are at the time of each call. Thread-safe.
//
// An error is fit for a caller: NOT_FOUND, FAILED_PRECONDITION for a broken adapter, or ABORTED if
// the files changed while they were read, in which case a new Find may do better.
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

  std::vector<std::string> Names() const { return ListAdapters(root_); }
  bool Has(std::string_view name) const;

  // Looks only at the files' metadata, and returns null if they have yet to be read.
  absl::StatusOr<Model> FindKnown(const std::string& name);
  // May take as long as reading a tokenizer does.
  absl::StatusOr<Model> Find(const std::string& name);
  // The factors of that version of the adapter.
  absl::StatusOr<PackedAdapter> ReadWeights(const ServedModel& adapter) const;

 private:
  struct Known {
    Model model;
    int64_t last_used = 0;
  };

  absl::StatusOr<AdapterFiles> FilesOf(const std::string& name) const;
  // The outcome of a read of `files` that ended with `status`.
  absl::Status Outcome(const std::string& name, const AdapterFiles& files,
                       const absl::Status& status) const;
  Model Recall(const std::string& name, const AdapterFiles& files);

  const std::filesystem::path root_;
  const int places_;
  const Readers readers_;
  CompilerCache compilers_;

  std::mutex mutex_;
  std::map<std::string, Known> known_;
  int64_t clock_ = 0;
};

}  // namespace nibble
