// The parts that plain blocks are made of. Each takes its number of rows from the size of its
// spans.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <utility>

#include "backend/runtime/blocks/block.h"

namespace nibble {

template <class T>
std::span<T> Take(const Array<T>& scratch, int rows, int columns) {
  return scratch.first(static_cast<size_t>(rows) * columns);
}

class Norm {
 public:
  static absl::StatusOr<Norm> Load(const NormSpec& spec, Loader& loader);
  // The form without a weight.
  static Norm Unit(int columns, float eps);

  int columns() const { return columns_; }
  InnerNorm inner() const { return {weight_.span(), eps_}; }
  // y may be x.
  absl::Status Run(Device& device, std::span<const Bf16> x, std::span<Bf16> y) const;

 private:
  int columns_ = 0;
  float eps_ = 0;
  Array<float> weight_;
};

// Returns nothing if there is no spec.
absl::StatusOr<std::optional<Norm>> LoadNorm(const std::optional<NormSpec>& spec, Loader& loader);
// Normalizes x in place. An absent norm changes nothing.
absl::Status Normalize(Device& device, const std::optional<Norm>& norm, std::span<Bf16> x);
// What a block's projections read: Pass::given_input, or the normed residual in Scratch::hidden.
absl::StatusOr<std::span<const Bf16>> BlockInput(const Pass& pass, const Norm& norm, bool given);

class Projection {
 public:
  Projection() = default;
  explicit Projection(std::shared_ptr<const Matrix> matrix, Array<float> bias = {})
      : matrix_(std::move(matrix)), bias_(std::move(bias)) {}
  static absl::StatusOr<Projection> Load(const ProjectionSpec& spec, Loader& loader);

  int rows() const { return matrix_->shape().rows; }
  // Projects each of the pass's tokens, and adds the LoRA term of its adapter.
  absl::Status Run(const Pass& pass, std::span<const Bf16> x, std::span<Bf16> y) const;
  // This form is for a router or the head, which adapters do not change.
  absl::Status Run(Device& device, std::span<const Bf16> x, std::span<float> y) const;

 private:
  absl::Status Run(Device& device, std::span<const Bf16> x, FloatType output,
                   std::span<std::byte> y) const;

  std::shared_ptr<const Matrix> matrix_;
  Array<float> bias_;
  LowRanks low_ranks_;
};

// Replaces y's rows with x's where the token has this adapter. Row i is token sources[i], or token
// i if there are no sources.
absl::Status TakeRows(const Pass& pass, int adapter, std::span<const int32_t> sources,
                      std::span<const std::byte> x, std::span<std::byte> y);

// The parameters of a layer's attention in this pass.
AttentionParams AttentionOf(const Pass& pass, const AttentionLayerSpec& spec,
                            const LayerCache& cache);

// Multiplies attention's result by its gates. `queries` starts with the first token's result of
// spec.query, and has one every `pitch` elements.
absl::Status GateHeads(const Pass& pass, const AttentionLayerSpec& spec,
                       std::span<const Bf16> queries, int pitch, std::span<Bf16> y);

// Multiplies each token's row of y by the sigmoid of its one gate.
absl::Status GateTokens(const Pass& pass, std::span<const Bf16> gates, std::span<Bf16> y);

// y = (y + x_scale * x) * scale, with a row for each of the pass's tokens.
absl::Status Add(const Pass& pass, std::span<const Bf16> x, std::span<Bf16> y, float x_scale = 1,
                 float scale = 1);

}  // namespace nibble
