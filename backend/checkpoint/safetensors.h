#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "backend/checkpoint/mapped_file.h"
#include "base/json_file.h"
#include "base/status.h"

namespace nibble {

inline constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.

struct Tensor {
  std::string file, name;
  std::string dtype;  // As the file spells it, such as "BF16".
  std::vector<int64_t> shape;
  std::span<const std::byte> bytes;  // At any alignment.

  // Such as "BF16 [64, 128]".
  std::string Describe() const;

  // An INVALID_ARGUMENT whose message starts with the names of the file and the tensor.
  template <class... Pieces>
  absl::Status Error(const Pieces&... pieces) const {
    return Invalid(file, ": tensor ", name, " ", pieces...);
  }
};

// The tensors of a checkpoint's safetensors files by name, whichever shard holds them. Headers are
// not trusted: each tensor's bytes lie within its file, and are as many as its shape needs.
class TensorTable {
 public:
  using Map = std::map<std::string, Tensor>;

  static absl::StatusOr<TensorTable> Open(const std::filesystem::path& folder,
                                          std::span<const std::string> files);

  const Map& all() const { return tensors_; }
  const Tensor* Find(const std::string& name) const;  // Null if there is none.
  absl::StatusOr<const Tensor*> Require(const std::string& name) const;
  bool HasPrefix(const std::string& prefix) const;  // Whether any name starts with it.

  // Runs `read`, which must stay on this thread, and returns the tensors that it never found with
  // Find or Require, in the order of their names.
  absl::StatusOr<std::vector<const Tensor*>> UnusedBy(absl::FunctionRef<absl::Status()> read);

  // These two apply MappedFile's methods to every file.
  void Evict(std::span<const std::byte> range) const;
  absl::Status CheckUnchanged() const;

 private:
  TensorTable() = default;

  absl::Status AddFile(const std::filesystem::path& path);

  std::string place_;  // The one file, or the folder of the shards.
  std::vector<MappedFile> files_;
  Map tensors_;
  std::set<const Tensor*>* found_ = nullptr;  // Set only while UnusedBy runs.
};

// A JSON list of integers that are not negative, such as a shape.
absl::StatusOr<std::vector<int64_t>> ReadSizes(const JsonNode& list);

}  // namespace nibble
