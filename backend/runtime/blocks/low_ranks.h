#pragma once

#include <span>
#include <vector>

#include "backend/checkpoint/adapter.h"
#include "kernels/spec/device.h"

namespace nibble {

inline constexpr int kMaxLowRankParts = 4;

// Every adapter's factors, on a device, for one matrix or for a few with the same input.
class LowRanks {
 public:
  LowRanks() = default;
  // The floats of a workspace that serves every matrix of the model.
  static size_t WorkspaceFloats(std::span<const Adapter> adapters, int max_tokens);
  static absl::StatusOr<LowRanks> Load(Device& device, std::span<const Adapter> adapters,
                                       std::span<const MatrixSpec> parts, Array<float> workspace);

  bool empty() const { return factors_.size() == 0; }  // No adapter changes these matrices.
  size_t bytes() const { return values_.span().size_bytes(); }
  const std::vector<int>& part_rows() const { return part_rows_; }

  // The arguments of the kernel. `y` is [tokens][the rows of all parts].
  LowRankParams Params(int tokens, std::span<const AdapterGroup> groups) const;
  LowRankBuffers Buffers(const LowRankParams& params, std::span<const Bf16> x,
                         std::span<const AdapterGroup> groups, std::span<Bf16> y) const;

 private:
  std::vector<int> part_rows_;
  int columns_ = 0, max_rank_ = 0;
  Array<Bf16> values_;
  Array<LowRank> factors_;  // [adapters][parts]
  Array<float> workspace_;
};

}  // namespace nibble
