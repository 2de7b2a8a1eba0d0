// Rotary position embedding (RoPE). All spans are device memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/float16.h"
#include "kernels/spec/rope_angle.h"
#include "kernels/spec/validated.h"

namespace nibble {

struct RopeScaling {
  // With kStill every frequency is zero, so the layer does not see positions (NoPE).
  enum class Kind { kNone, kLinear, kLlama3, kYarn, kStill };

  Kind kind = Kind::kNone;
  double factor = 1;
  double original_context = 0;                       // llama3, yarn
  double low_freq_factor = 1, high_freq_factor = 4;  // llama3
  double beta_fast = 32, beta_slow = 1;              // yarn
  bool truncate = true;                              // yarn
  friend bool operator==(const RopeScaling&, const RopeScaling&) = default;
};

// For i < rotary_dim / 2, elements i and i + pairing_dim / 2 of a head turn by
// position * theta^(-2i / pairing_dim), as `scaling` adjusts it. The rest is copied.
struct Rotation {
  int head_dim = 0, rotary_dim = 0, pairing_dim = 0;
  double theta = 0;
  RopeScaling scaling;
  float magnitude = 1;  // YaRN's attention factor, which multiplies cos and sin.

  absl::Status Validate() const;
  // The RoPE frequency of each of the rotary_dim / 2 pairs, in radians a position.
  std::vector<double> Frequencies() const;
  // The RoPE frequencies as kernels take them, in units of 2^-64 turns a position. A product with
  // the position wraps around at whole turns, so the angle stays exact however long the context is.
  std::vector<uint64_t> Turns() const;
  friend bool operator==(const Rotation&, const Rotation&) = default;
};

struct RopeParams {
  using Buffers = struct RopeBuffers;
  static constexpr char kName[] = "rope";

  int tokens, heads;
  Rotation rotation;
  PositionFactor factor{};  // It multiplies cos and sin, as the magnitude does.

  absl::Status Validate() const;
  size_t output_elements() const;
};
using RopeSpec = Validated<RopeParams>;
struct RopeBuffers {
  std::span<const Bf16> x;             // [tokens][heads][head_dim]
  std::span<const int32_t> positions;  // [tokens]
  std::span<const uint64_t> turns;     // The RoPE frequencies, from Rotation::Turns().
  std::span<Bf16> y;                   // It may be x.

  absl::Status Check(const RopeParams& params) const;
};

}  // namespace nibble
