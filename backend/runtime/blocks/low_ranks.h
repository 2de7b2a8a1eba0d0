#pragma once

#include <span>
#include <vector>

#include "backend/checkpoint/adapter_set.h"
#include "kernels/spec/device.h"

namespace nibble {

inline constexpr int kMaxLowRankParts = 4;

// What the adapters add to one matrix, or to a few with the same input.
class LowRanks {
 public:
  LowRanks() = default;
  // `factors` is the table that AdapterMemory made for the parts.
  LowRanks(std::span<const MatrixSpec> parts, int max_rank, Array<LowRank> factors,
           Array<float> workspace);

  // The floats of a workspace that serves every matrix of the model.
  static size_t WorkspaceFloats(const AdapterSet& adapters, int max_tokens);

  bool empty() const { return factors_.size() == 0; }  // No adapter changes these matrices.
  const std::vector<int>& part_rows() const { return part_rows_; }

  // The arguments of the kernel. `y` is [tokens][the rows of all parts].
  LowRankParams Params(int tokens, std::span<const AdapterGroup> groups) const;
  LowRankBuffers Buffers(const LowRankParams& params, std::span<const Bf16> x,
                         std::span<const AdapterGroup> groups, std::span<Bf16> y) const;

 private:
  std::vector<int> part_rows_;
  int columns_ = 0, max_rank_ = 0;
  Array<LowRank> factors_;  // [adapters][parts]
  Array<float> workspace_;
};

}  // namespace nibble
