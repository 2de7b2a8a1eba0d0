#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "backend/checkpoint/weights.h"
#include "backend/model/model_spec.h"
#include "backend/runtime/blocks/adapter_memory.h"
#include "backend/runtime/blocks/expert_banks.h"
#include "backend/runtime/blocks/low_ranks.h"
#include "kernels/spec/device.h"

namespace nibble {

struct SavedMatrix {
  int adapter;
  std::shared_ptr<const Matrix> matrix;
};

// Moves tensors from a checkpoint to a device, and keeps count of them. It lives only as long as
// the load; what it returns lives on.
class Loader {
 public:
  // `max_tokens` is the most in a step, which only whole blocks need.
  Loader(Device& device, const Weights& weights, int max_tokens = 0)
      : device_(device), weights_(weights), max_tokens_(max_tokens) {}

  Device& device() const { return device_; }
  const Weights& weights() const { return weights_; }

  // Call it before any load, if there are adapters. They must outlive the loader, and
  // TakeAdapterMemory's result must outlive the blocks' use.
  absl::Status SetAdapters(const AdapterSet& adapters);
  AdapterMemory TakeAdapterMemory() { return std::move(adapter_memory_); }

  bool IsAdapted(const MatrixSpec& matrix) const;
  absl::StatusOr<LowRanks> LoadLowRanks(std::span<const MatrixSpec> parts);
  // The matrices that adapters have in place of the embedding, or of the head.
  absl::StatusOr<std::vector<SavedMatrix>> LoadSaved(MatrixSpec::Role role);

  absl::StatusOr<std::unique_ptr<Matrix>> LoadMatrix(const MatrixSpec& spec);
  absl::StatusOr<Array<float>> LoadVector(const VectorSpec& spec);
  // Both banks of a mixture. They are also listed in experts(), for ChooseExpertKernels. A `shared`
  // expert of the same shape becomes their last.
  absl::StatusOr<std::shared_ptr<const ExpertBanks>> LoadExperts(
      const MixtureLayerSpec& spec, const FeedForwardLayerSpec* shared = nullptr);
  // Rotation::Turns() on the device. Layers with equal rotations share one array.
  absl::StatusOr<Array<uint64_t>> LoadTurns(const Rotation& rotation);

  // first, first + n and so on, for a Gather: `per_token` of them for each token of a step.
  absl::StatusOr<Array<int32_t>> LoadEveryNth(int first, int n, int per_token = 1);

  // For weights that the caller took from weights() and loaded itself, such as several matrices
  // stacked into one: counts the bytes and the formats, and releases the sources' mapped pages.
  void Account(std::span<const MatrixSource> sources, size_t device_bytes);

  int64_t weight_bytes() const { return weight_bytes_; }
  std::vector<std::string> formats() const { return {formats_.begin(), formats_.end()}; }
  const std::vector<std::shared_ptr<ExpertBanks>>& experts() const { return experts_; }

 private:
  // Adds the formats of its matrices to `formats`.
  absl::StatusOr<std::unique_ptr<Bank>> LoadBank(const BankSpec& spec,
                                                 const FeedForwardLayerSpec* shared,
                                                 std::set<std::string>& formats);

  Device& device_;
  const Weights& weights_;
  const int max_tokens_;
  const AdapterSet* adapters_ = nullptr;
  AdapterMemory adapter_memory_;
  Array<float> low_rank_workspace_;
  int64_t weight_bytes_ = 0;
  std::set<std::string> formats_;
  std::vector<std::pair<Rotation, Array<uint64_t>>> turns_;
  std::vector<std::shared_ptr<ExpertBanks>> experts_;
};

}  // namespace nibble
