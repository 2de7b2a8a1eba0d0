// The kernels of a mixture of experts (MoE). All spans are device memory.
//
// The router gives each token top_k picks: its experts, best first. Assignment t * top_k + s is
// pick s of token t. A bank is one projection's weights for all the experts. There are two ways
// from the routes to the result:
//
//   selected:  SelectedGateUp, SelectedReduce                     one product for each assignment
//   grouped:   ExpertSort, GroupedLinear (twice), ExpertCombine   one product for each expert
//
// Up to kMaxSelectedTokens they give the same bits, so a choice made by timing changes no result.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/float16.h"
#include "kernels/spec/elementwise.h"
#include "kernels/spec/validated.h"
#include "kernels/spec/weights.h"

namespace nibble {

inline constexpr int kMaxExperts = 1024, kMaxTopK = 32;
// The selected kernels take any number of tokens, but are never the faster ones past this.
inline constexpr int kMaxSelectedTokens = 32;

// The sizes that all these kernels share.
struct Routes {
  int tokens, experts, top_k;

  absl::Status Validate() const;
  size_t assignments() const { return static_cast<size_t>(tokens) * top_k; }
};

struct BankShape {
  int experts = 0;
  int rows = 0, columns = 0;  // These are the sizes of one expert's matrix.
  bool gated = false;         // Each expert has two such matrices: gate and up.
  bool biased = false;        // Each matrix has a bias, which is added to its product.

  absl::Status Validate() const;
  size_t bias_count() const { return biased ? size_t{gated ? 2u : 1u} * experts * rows : 0; }
  friend bool operator==(const BankShape&, const BankShape&) = default;
};

// Every matrix has the same rows and columns. Their formats may all differ.
struct BankSource {
  std::vector<MatrixSource> experts;  // The gates, if there is an `up`.
  std::vector<MatrixSource> up;       // Empty, or one for each expert.
  std::vector<float> biases{};  // Empty, or for each expert those of its gate and then its up.

  absl::Status Validate() const;
  BankShape shape() const;
};

// What Device::LoadBank made of a BankSource. Its weights stay quantized.
class Bank {
 public:
  virtual ~Bank() = default;
  const BankShape& shape() const { return shape_; }
  virtual size_t bytes() const = 0;  // The device memory that it takes.

 protected:
  explicit Bank(const BankShape& shape) : shape_(shape) {}

 private:
  BankShape shape_;
};

// Takes each token's top_k scores, best first and ties to the lower expert, and weighs them by a
// softmax. A score that is not finite ranks first and makes the token's weights NaN: the experts
// are still distinct and valid, and the fault reaches the logits.
struct RouterParams {
  using Buffers = struct RouterBuffers;
  static constexpr char kName[] = "router";

  Routes routes;
  bool renormalize = true;  // The softmax is over the chosen experts, and not over all.
  bool scaled = false;      // Each weight is then multiplied by its expert's scale.

  absl::Status Validate() const;
  size_t output_elements() const;
};
using RouterSpec = Validated<RouterParams>;
struct RouterBuffers {
  std::span<const float> scores;  // [tokens][experts]
  std::span<const float> scales;  // [experts], or empty
  std::span<int32_t> selected;    // [tokens][top_k]
  std::span<float> routing;       // [tokens][top_k]

  absl::Status Check(const RouterParams& params) const;
};

enum class RoutePattern {
  kBalanced,  // (t * top_k + s) mod experts
  kHotSet,    // s
};

// Synthetic routes, for tuning and benchmarks. Every weight is 1 / top_k.
struct RoutePatternParams {
  using Buffers = struct RoutePatternBuffers;
  static constexpr char kName[] = "route pattern";

  Routes routes;
  RoutePattern pattern;

  absl::Status Validate() const;
  size_t output_elements() const;
};
using RoutePatternSpec = Validated<RoutePatternParams>;
struct RoutePatternBuffers {
  std::span<int32_t> selected;  // [tokens][top_k]
  std::span<float> routing;     // [tokens][top_k]

  absl::Status Check(const RoutePatternParams& params) const;
};

// Sorts the assignments by expert, keeping their order within each.
struct ExpertSortParams {
  using Buffers = struct ExpertSortBuffers;
  static constexpr char kName[] = "expert sort";

  Routes routes;

  absl::Status Validate() const;
  size_t output_elements() const;
};
using ExpertSortSpec = Validated<ExpertSortParams>;
struct ExpertSortBuffers {
  std::span<const int32_t> selected;  // [tokens][top_k]
  std::span<int32_t> offsets;         // [experts + 1]: where each expert's assignments start
  std::span<int32_t> sources;         // [assignments]: the token at each sorted place
  std::span<int32_t> places;          // [tokens][top_k]: the sorted place of each assignment

  absl::Status Check(const ExpertSortParams& params) const;
};

// The parameters of the three kernels that read a bank. Sums are fp32, and weights may be rounded
// as in LinearParams. A gated bank gives bf16(activation(x gate^T) * (x up^T)), where a device may
// round the two products to bf16 first. A product includes its matrix's bias, if there is one.
struct BankProduct {
  Routes routes;
  BankShape bank;
  Activation activation = Activation::kSilu;

  absl::Status Validate() const;
  // The size of the `workspace` of each of these kernels, which they overwrite. It is assignments *
  // (4 * rows + 2 * RoundUp(columns, 64)) + 256, and must start at a multiple of 16.
  size_t workspace_bytes() const;
};

// y[t][s] is expert selected[t][s] of a gated bank, on x[t].
struct SelectedGateUpParams : BankProduct {
  using Buffers = struct SelectedGateUpBuffers;
  static constexpr char kName[] = "selected gate/up";

  absl::Status Validate() const;
  size_t output_elements() const;
};
using SelectedGateUpSpec = Validated<SelectedGateUpParams>;
struct SelectedGateUpBuffers {
  std::span<const Bf16> x;            // [tokens][columns]
  std::span<const int32_t> selected;  // [tokens][top_k]
  const Bank* bank;
  std::span<std::byte> workspace;
  std::span<Bf16> y;  // [tokens][top_k][rows]

  absl::Status Check(const SelectedGateUpParams& params) const;
};

// y[t] = the sum over picks s, in order, of routing[t][s] * (x[t][s] W[selected[t][s]]^T).
struct SelectedReduceParams : BankProduct {
  using Buffers = struct SelectedReduceBuffers;
  static constexpr char kName[] = "selected reduce";

  absl::Status Validate() const;
  size_t output_elements() const;
};
using SelectedReduceSpec = Validated<SelectedReduceParams>;
struct SelectedReduceBuffers {
  std::span<const Bf16> x;            // [tokens][top_k][columns]
  std::span<const int32_t> selected;  // [tokens][top_k]
  std::span<const float> routing;     // [tokens][top_k]
  const Bank* bank;
  std::span<std::byte> workspace;
  std::span<Bf16> y;  // [tokens][rows]

  absl::Status Check(const SelectedReduceParams& params) const;
};

// The grouped QMM: sorted place p, from offsets[e] to before offsets[e + 1], takes expert e. A
// gated bank reads token sources[p] and writes bf16; any other reads x[p] and writes fp32.
struct GroupedLinearParams : BankProduct {
  using Buffers = struct GroupedLinearBuffers;
  static constexpr char kName[] = "grouped linear";

  absl::Status Validate() const;
  size_t output_bytes() const;
};
using GroupedLinearSpec = Validated<GroupedLinearParams>;
struct GroupedLinearBuffers {
  std::span<const Bf16> x;           // Gated: [tokens][columns]. Else [assignments][columns].
  std::span<const int32_t> offsets;  // [experts + 1]
  std::span<const int32_t> sources;  // Gated: [assignments]. Else empty.
  const Bank* bank;
  std::span<std::byte> workspace;
  std::span<std::byte> y;  // [assignments][rows]

  absl::Status Check(const GroupedLinearParams& params) const;
};

// y[t] = the sum over picks s, in order, of routing[t][s] * parts[places[t][s]].
struct ExpertCombineParams {
  using Buffers = struct ExpertCombineBuffers;
  static constexpr char kName[] = "expert combine";

  Routes routes;
  int columns;

  absl::Status Validate() const;
  size_t output_elements() const;
};
using ExpertCombineSpec = Validated<ExpertCombineParams>;
struct ExpertCombineBuffers {
  std::span<const float> parts;     // [assignments][columns]
  std::span<const int32_t> places;  // [tokens][top_k]
  std::span<const float> routing;   // [tokens][top_k]
  std::span<Bf16> y;                // [tokens][columns]

  absl::Status Check(const ExpertCombineParams& params) const;
};

}  // namespace nibble
