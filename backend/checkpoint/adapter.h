// A LoRA adapter as PEFT saves it, matched with the matrices of a model.
#pragma once

#include <filesystem>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "backend/checkpoint/safetensors.h"
#include "backend/model/model_spec.h"
#include "kernels/spec/weights.h"

namespace nibble {

// One LoRA update, which adds scale * B * A to a weight matrix.
struct LowRankSource {
  MatrixSource a, b;  // Both are dense: A is [rank][columns], and B is [rows][rank].
  float scale = 0;
};

class Adapter {
 public:
  // Every tensor must have its place in `model`, or belong to a part that never runs. An error
  // names the file, and the tensor or the key.
  static absl::StatusOr<Adapter> Open(const std::filesystem::path& folder, const ModelSpec& model);

  // The updates, keyed by the MatrixSpec::name of the matrix that each adapts. The views live as
  // long as the adapter.
  const std::map<std::string, LowRankSource>& low_ranks() const { return low_ranks_; }
  // The adapter's replacement for the embedding or the head (PEFT's modules_to_save), if it has
  // one.
  const std::optional<MatrixSource>& Saved(MatrixSpec::Role role) const {
    return role == MatrixSpec::Role::kHead ? head_ : embedding_;
  }
  const std::string& file() const { return tensors_.all().begin()->second.file; }
  const std::string& warning() const { return warning_; }  // Empty if there is nothing to log.
  // Whether it was trained on the vision tower too. Those tensors are not applied.
  bool changes_tower() const;

  // Fails if the file changed while it was being read. Call it once the views have been copied.
  absl::Status CheckUnchanged() const { return tensors_.CheckUnchanged(); }

  int max_rank() const;
  size_t factor_values() const;  // With ranks rounded up to the devices' padding.
  size_t device_bytes() const;

 private:
  class Reader;

  explicit Adapter(TensorTable tensors) : tensors_(std::move(tensors)) {}

  TensorTable tensors_;
  std::list<std::vector<std::byte>> copies_;  // Of rows that the file does not have together.
  std::map<std::string, LowRankSource> low_ranks_;
  std::optional<MatrixSource> embedding_, head_;
  std::string warning_;
};

}  // namespace nibble
