// The kernels that work element by element or row by row. All spans are device memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/float16.h"
#include "kernels/spec/validated.h"
#include "kernels/spec/weights.h"

namespace nibble {

// y = x in another floating-point type, through fp32.
struct ConvertParams {
  using Buffers = struct ConvertBuffers;
  static constexpr char kName[] = "convert";

  int64_t elements;
  FloatType from, to;

  absl::Status Validate() const;
  size_t output_bytes() const;
};
using ConvertSpec = Validated<ConvertParams>;
struct ConvertBuffers {
  std::span<const std::byte> x;
  std::span<std::byte> y;

  absl::Status Check(const ConvertParams& params) const;
};

// y = x * rsqrt(mean(x^2) + eps) * weight, for each row. y may be x.
struct RmsNormParams {
  using Buffers = struct RmsNormBuffers;
  static constexpr char kName[] = "rms norm";

  int rows, columns;
  float eps;
  bool weighted = true;  // The unit form has no weight.

  absl::Status Validate() const;
  size_t output_elements() const;
};
using RmsNormSpec = Validated<RmsNormParams>;
struct RmsNormBuffers {
  std::span<const Bf16> x;        // [rows][columns]
  std::span<const float> weight;  // [columns], or empty for the unit form
  std::span<Bf16> y;

  absl::Status Check(const RmsNormParams& params) const;
};

// How an MLP joins its gate and its up projection. Formulas write it as activation(gate) * up.
struct Activation {
  enum class Kind {
    kSilu,
    kGeluTanh,
    // g * sigmoid(gain * g) * (u + 1), where g = min(gate, limit) and u = clamp(up, -limit, limit).
    // NaN passes through both.
    kClampedSilu,
  };

  static const Activation kSilu, kGeluTanh;
  static constexpr Activation Clamped(float gain, float limit) {
    return {Kind::kClampedSilu, gain, limit};
  }

  Kind kind = Kind::kSilu;
  float gain = 1, limit = 0;  // Only kClampedSilu has these.

  friend bool operator==(const Activation&, const Activation&) = default;
};
inline constexpr Activation Activation::kSilu{Kind::kSilu};
inline constexpr Activation Activation::kGeluTanh{Kind::kGeluTanh};

// y = activation(gate) * up. y may be either input.
struct GatedActivationParams {
  using Buffers = struct GatedActivationBuffers;
  static constexpr char kName[] = "gated activation";

  int rows, columns;
  Activation activation = Activation::kSilu;

  absl::Status Validate() const;
  size_t output_elements() const;
};
using GatedActivationSpec = Validated<GatedActivationParams>;
struct GatedActivationBuffers {
  std::span<const Bf16> gate, up;  // [rows][columns]
  std::span<Bf16> y;

  absl::Status Check(const GatedActivationParams& params) const;
};

// y[r][g][c] *= sigmoid(gate[r * row_stride + g * group_stride + c * column_stride]), in place.
struct SigmoidGateParams {
  using Buffers = struct SigmoidGateBuffers;
  static constexpr char kName[] = "sigmoid gate";

  int rows, groups, columns;
  int row_stride, group_stride, column_stride;  // Each may be 0.

  absl::Status Validate() const;
  size_t gate_elements() const;  // It counts up to the last element that is read.
  size_t output_elements() const;
};
using SigmoidGateSpec = Validated<SigmoidGateParams>;
struct SigmoidGateBuffers {
  std::span<const Bf16> gate;
  std::span<Bf16> y;  // [rows][groups][columns]

  absl::Status Check(const SigmoidGateParams& params) const;
};

// y = (y + x_scale * x) * scale, in fp32 and rounded to bf16 once.
struct AddParams {
  using Buffers = struct AddBuffers;
  static constexpr char kName[] = "add";

  int rows, columns;
  float x_scale = 1, scale = 1;

  absl::Status Validate() const;
  size_t output_elements() const;
};
using AddSpec = Validated<AddParams>;
struct AddBuffers {
  std::span<const Bf16> x;  // [rows][columns]
  std::span<Bf16> y;

  absl::Status Check(const AddParams& params) const;
};

// logits = cap * tanh(logits / cap), in place. NaN stays NaN.
struct SoftCapParams {
  using Buffers = struct SoftCapBuffers;
  static constexpr char kName[] = "soft cap";

  int rows, columns;
  float cap;

  absl::Status Validate() const;
  size_t output_elements() const;
};
using SoftCapSpec = Validated<SoftCapParams>;
struct SoftCapBuffers {
  std::span<float> logits;  // [rows][columns]

  absl::Status Check(const SoftCapParams& params) const;
};

// y[i] = x[indices[i]]. The caller guarantees that the indices are in range.
struct GatherParams {
  using Buffers = struct GatherBuffers;
  static constexpr char kName[] = "gather";

  int input_rows, output_rows, columns;

  absl::Status Validate() const;
  size_t output_elements() const;
};
using GatherSpec = Validated<GatherParams>;
struct GatherBuffers {
  std::span<const Bf16> x;           // [input_rows][columns]
  std::span<const int32_t> indices;  // [output_rows]
  std::span<Bf16> y;

  absl::Status Check(const GatherParams& params) const;
};

// Copies row sources[i] of x to row targets[i] of y, for each i below `rows`. Either list may be
// empty, which stands for i itself. A negative source skips its row. The pitches let a row be a
// part of a wider one. The caller guarantees that the indices are in range.
struct CopyRowsParams {
  using Buffers = struct CopyRowsBuffers;
  static constexpr char kName[] = "copy rows";

  int rows, columns;
  int x_pitch, y_pitch;

  absl::Status Validate() const;
};
struct CopyRowsBuffers {
  std::span<const Bf16> x;  // Each of the two reaches at least to the end of its last row.
  std::span<Bf16> y;
  std::span<const int32_t> sources, targets;

  absl::Status Check(const CopyRowsParams& params) const;
};

}  // namespace nibble
