#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "backend/checkpoint/gguf/header.h"
#include "backend/checkpoint/gguf/keys.h"
#include "backend/checkpoint/mapped_file.h"

namespace nibble::gguf {

struct Tensor : TensorEntry {
  // An INVALID_ARGUMENT whose message starts with the names of the file and the tensor.
  template <class... Pieces>
  absl::Status Error(const Pieces&... pieces) const {
    return Invalid(file, ": tensor ", Escaped(name), " ", pieces...);
  }
  absl::Status CheckType() const;
  // `expected` may have leading sizes of 1.
  absl::Status CheckShape(std::vector<int64_t> expected) const;
  // Fails unless the tensor has the `expected` shape, and a type of floats.
  absl::StatusOr<std::vector<float>> Floats(const std::vector<int64_t>& expected) const;

  std::string file, name;
  std::span<const std::byte> bytes;
};

// A model's one GGUF file, or all its shards, mapped.
class Files {
 public:
  // `path` may be any of the shards. NOT_FOUND if there is no such file.
  static absl::StatusOr<Files> Open(const std::filesystem::path& path);

  // The file that has the model's keys, for messages.
  const std::string& name() const { return name_; }
  Keys KeysUnder(const std::string& prefix) const { return {keys_, name_, prefix}; }

  const std::map<std::string, Tensor>& tensors() const { return tensors_; }
  bool Has(const std::string& tensor) const { return tensors_.contains(tensor); }
  absl::StatusOr<const Tensor*> Require(const std::string& tensor) const;

  // These two apply MappedFile's methods to every file.
  void Evict(std::span<const std::byte> range) const;
  absl::Status CheckUnchanged() const;

 private:
  absl::Status AddShard(const std::string& file, int number, int count);

  std::string name_;
  std::vector<MappedFile> mapped_;
  std::map<std::string, Value> keys_;
  std::map<std::string, Tensor> tensors_;
};

}  // namespace nibble::gguf
