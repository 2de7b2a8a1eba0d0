// The checkpoints of tests/data/models, to read and to change.
#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "backend/checkpoint/folder_checkpoint.h"
#include "backend/checkpoint/safetensors.h"
#include "backend/checkpoint/weights.h"
#include "base/check.h"
#include "kernels/spec/stored.h"
#include "tests/backend/checkpoint/container.h"
#include "tests/support/files.h"

namespace nibble::test {

inline std::filesystem::path ModelFolder(const std::string& name) {
  return DataPath("models") / name;
}

inline std::vector<float> Decode(const MatrixSource& source) {
  StoredMatrix stored = StoredMatrix::Of(source);
  const std::vector<int32_t> order = source.ColumnOrder();
  if (!order.empty()) stored.order = order.data();
  std::vector<float> weights(source.shape.rows * source.shape.columns);
  for (size_t i = 0; i < weights.size(); ++i) {
    const size_t column = i % source.shape.columns;
    weights[order.empty() ? i : i - column + order[column]] = stored.Weight(i, source.table);
  }
  return weights;
}

// A sum that changes if a weight is wrong or out of place.
inline double Fingerprint(std::span<const float> weights) {
  double sum = 0;
  for (int i = 0; i < std::ssize(weights); ++i) sum += weights[i] * (i % 251 - 125) / 125.0;
  return sum;
}

// A single-file checkpoint in memory, to change and open.
class Edited {
 public:
  struct Entry {
    std::string dtype;
    std::vector<int64_t> shape;
    std::string bytes;
    friend bool operator==(const Entry&, const Entry&) = default;
  };

  explicit Edited(const std::string& name) : Edited(ModelFolder(name), "config.json", "model") {}
  static Edited Adapter(const std::string& name) {
    return {DataPath("adapters") / name, "adapter_config.json", "adapter_model"};
  }

  Edited(const std::filesystem::path& folder, std::string config_file, std::string stem)
      : config_file_(std::move(config_file)),
        stem_(std::move(stem)),
        config_(ReadFile(folder / config_file_)) {
    const auto table = TensorTable::Open(folder, {{stem_ + ".safetensors"}});
    for (const auto& [key, tensor] : table.value().all()) {
      tensors_[key] = {tensor.dtype, tensor.shape, std::string(AsText(tensor.bytes))};
    }
  }

  const Entry& Get(const std::string& name) const { return tensors_.at(name); }
  const std::map<std::string, Entry>& tensors() const { return tensors_; }
  Edited& Set(const std::string& name, const Entry& entry) {
    tensors_[name] = entry;
    return *this;
  }
  Edited& Remove(const std::string& name) {
    NIBBLE_CHECK(tensors_.erase(name) == 1);
    return *this;
  }
  Edited& InNames(const std::string& from, const std::string& to) {
    std::map<std::string, Entry> renamed;
    for (const auto& [name, entry] : tensors_) {
      renamed[absl::StrReplaceAll(name, {{from, to}})] = entry;
    }
    NIBBLE_CHECK(renamed != tensors_);
    tensors_ = std::move(renamed);
    return *this;
  }
  Edited& InConfig(const char* from, const char* to) {
    NIBBLE_CHECK(absl::StrReplaceAll({{from, to}}, &config_) > 0);
    return *this;
  }
  Edited& InState(const std::string& name, const char* from, const char* to) {
    Entry& state = tensors_.at(name);
    NIBBLE_CHECK(absl::StrReplaceAll({{from, to}}, &state.bytes) > 0);
    state.shape = {std::ssize(state.bytes)};
    return *this;
  }

  absl::StatusOr<std::unique_ptr<Weights>> Open(int shards = 1) const {
    const TempFolder folder;
    Write(folder, shards);
    ASSIGN_OR_RETURN(const ModelSpec model, LoadModelSpec(FolderCheckpoint(folder.path())));
    return FolderCheckpoint(folder.path()).OpenWeights(model, MatrixSource::Quantize::kNo);
  }

  // The tensors go to the shards in turn, so that a weight is apart from its scales.
  void Write(const TempFolder& folder, int shards = 1) const {
    std::vector<std::string> headers(shards, R"({"__metadata__": {})"), data(shards);
    int shard = 0;
    for (const auto& [name, entry] : tensors_) {
      const size_t start = data[shard].size();
      data[shard] += entry.bytes;
      absl::StrAppend(&headers[shard], ", \"", name, R"(": {"dtype": ")", entry.dtype,
                      R"(", "shape": [)", absl::StrJoin(entry.shape, ","),
                      R"(], "data_offsets": [)", start, ",", data[shard].size(), "]}");
      shard = (shard + 1) % shards;
    }
    for (shard = 0; shard < shards; ++shard) {
      const std::string part = shards > 1 ? absl::StrCat("-", shard + 1, "-of-", shards) : "";
      WriteFile(folder.path() / (stem_ + part + ".safetensors"),
                Container(headers[shard] + "}", data[shard]));
    }
    WriteFile(folder.path() / config_file_, config_);
  }

 private:
  std::string config_file_, stem_, config_;
  std::map<std::string, Entry> tensors_;
};

}  // namespace nibble::test
