// The inner loops, compiled once for each instruction set. Everything around them is plain C++.
//
// Vector lanes always hold different outputs, and each output adds its terms one by one in
// ascending order. So no result depends on how the work was cut into tiles or threads.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/float16.h"
#include "kernels/cpu/k_blocks.h"
#include "kernels/spec/elementwise.h"
#include "kernels/spec/weights.h"

namespace nibble::cpu {

inline constexpr int kMaxPanelRows = 64;
inline constexpr int kTileTokens = 6;  // `multiply` is fastest on multiples of this.
inline constexpr int kKeyBlock = 64;   // A multiple of every instruction set's panel_rows.
inline constexpr int kStripLanes = 16;

// `panel_rows` consecutive rows of a matrix, interleaved so that each has a lane of its own.
struct Panel {
  WeightFormat format;      // Dense weights count as codes of 16 bits, in one group.
  const uint32_t* words;    // [word][panel_rows]: each row is a little-endian stream of codes
  const std::byte* scales;  // [group][panel_rows] of format.type
  const std::byte* biases;  // Likewise, if affine. NVFP4 has an fp32 factor for each row here.
  const float* table;       // [16]
};

template <class T>
struct Strided {
  T* data;
  size_t stride;  // Elements from one row to the next.

  T* row(size_t index) const { return data + index * stride; }
};

// An E4M3 code of the KV cache. The loops read it in units of kUnit, because its bits then only
// have to move to make an f16.
struct Fp8 {
  static constexpr float kUnit = 256;

  uint8_t bits;
};

// A [depth][panel_rows] array, in strips of kStripLanes columns that may each lie anywhere.
template <class T>
struct Strips {
  const T* starts[kMaxPanelRows / kStripLanes];
  const T* ahead[kMaxPanelRows / kStripLanes];  // Strips of the same shape, to prefetch meanwhile.
  size_t stride;                                // Elements from one row of a strip to the next.
};

// The loops that read an array of T as floats.
template <class T>
struct Readers {
  // x is [rows][columns]. Unless `ahead` is null, as much is prefetched from there meanwhile.
  void (*widen)(const T* x, int rows, int columns, Strided<float> y, const T* ahead);
  // This gives the same bits as `widen` and then Simd::multiply, and is faster for a few tokens.
  void (*multiply_strips)(Strided<const float> x, int tokens, const Strips<T>& weights, int depth,
                          Strided<float> sums, bool accumulate);
};

// The state of an online softmax: the highest score so far, and the sum of exp(score - max).
struct SoftmaxState {
  float max, sum;
};

struct Simd {
  int panel_rows;

  // sums[r] = the sum over c of x[c] * weight(r, c), exactly as dequantize and multiply give it.
  void (*gemv)(const Panel& panel, int columns, const float* x, float* sums);
  // weights[c - begin][r] = weight(r, c). `begin` is a multiple of 32.
  void (*dequantize)(const Panel& panel, int begin, int end, float* weights);
  // These two are for the K-quants: see k_blocks.h. The first writes a token as its KInputs, and
  // the second sets sums[t][r] = x[t] . row r of a panel of `blocks` blocks.
  void (*to_k_inputs)(const Bf16* x, int blocks, KInput* inputs);
  void (*multiply_k_blocks)(KBlock layout, const uint32_t* words, int blocks,
                            Strided<const float> inputs, int tokens, Strided<float> sums);
  // sums[t][r] (+)= the sum over c < depth of x[t][c] * weights[c][r], for r < panel_rows.
  void (*multiply)(Strided<const float> x, int tokens, Strided<const float> weights, int depth,
                   Strided<float> sums, bool accumulate);
  Readers<Bf16> bf16;
  Readers<Fp8> fp8;

  // y[r] = x . weights[r], for weights of [rows][columns], in an order that `columns` decides.
  void (*dots)(const Bf16* x, const Bf16* weights, int rows, int columns, float* y);

  void (*narrow)(const float* x, int count, Bf16* y);
  // y = (y + x_scale * x) * scale.
  void (*add)(const Bf16* x, int count, float x_scale, float scale, Bf16* y);
  void (*rms_norm)(const Bf16* x, const float* weight_or_null, int count, float eps, Bf16* y);
  void (*gate)(Activation activation, const Bf16* gate, const Bf16* up, int count, Bf16* y);
  // Turns each pair (x[i], x[i + distance]) in place.
  void (*rotate)(const float* cos, const float* sin, int pairs, int distance, Bf16* x);

  // One token of the delta rule, on `state` [value][key] of dim x dim:
  // S = decay * S + outer(beta * (v - decay * S k), k), and then y = S q.
  void (*delta_rule)(const float* q, const float* k, const float* v, float decay, float beta,
                     int dim, float* state, float* y);

  // Turns kKeyBlock scores into exp(scale * score - max), or 0 outside [begin, end), and updates
  // the state. Returns the factor by which what was summed under the old maximum must shrink.
  float (*softmax_block)(float* scores, int begin, int end, float scale, SoftmaxState& state);
  // x = cap * tanh(x / cap).
  void (*soft_cap)(float cap, int count, float* x);
  // y = ScreenLogit(x).
  void (*screen_logits)(const float* x, int count, float* y);
  float (*max)(const float* x, int count);
  // y = exp((x - offset) * factor), which must be at most 1. Returns their sum.
  double (*exponentials)(const float* x, int count, float offset, float factor, float* y);
};

// Returns the loops for the best instruction set that this processor has.
const Simd& ChooseSimd();

}  // namespace nibble::cpu
