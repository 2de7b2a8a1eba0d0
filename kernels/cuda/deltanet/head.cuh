// What the decode and the prefill kernel of Gated DeltaNet share.
#pragma once

#include <type_traits>

#include "kernels/cuda/arch/formulas.cuh"
#include "kernels/cuda/deltanet/recurrence.h"

namespace nibble::cuda {

// The earlier inputs that the convolution needs, and that a state therefore keeps.
inline constexpr int kHistory = kConvolutionWidth - 1;

// Calls `body` with the head size as a std::integral_constant.
template <class Body>
cudaError_t WithRecurrentDim(int dim, Body body) {
  if (dim == 16) return body(std::integral_constant<int, 16>());
  if (dim == 32) return body(std::integral_constant<int, 32>());
  if (dim == 64) return body(std::integral_constant<int, 64>());
  return body(std::integral_constant<int, 128>());
}

// SiLU with subnormals flushed to zero, which takes half of Silu's instructions.
__device__ __forceinline__ float LeanSilu(float x) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(1 + Exp2(x * -kLog2E)));
  return x * inverse;
}

// One channel of the causal convolution, with its SiLU. Inputs and weights run from oldest to
// newest.
__device__ __forceinline__ float Convolve(float4 weights, float a, float b, float c, float d) {
  return LeanSilu(fmaf(weights.w, d, fmaf(weights.z, c, fmaf(weights.y, b, weights.x * a))));
}

// Where one value head finds its inputs, weights, states and output. A `part` is 0 for its query, 1
// for its key and 2 for its value.
template <int kDim>
struct RecurrentHead {
  const Recurrence& launch;
  int head;

  __device__ const RecurrenceParams& p() const { return launch.params; }
  __device__ const RecurrenceBuffers& b() const { return launch.buffers; }

  __device__ int FirstChannel(int part) const { return p().heads.FirstChannel(head, part); }
  __device__ const Bf16* Inputs(size_t token) const {
    return b().qkv.data() + token * p().qkv_pitch;
  }
  __device__ const Bf16* Gate(size_t token) const {
    return b().gate.data() + token * p().gate_pitch + head * kDim;
  }
  __device__ Bf16 Decay(size_t token) const {
    return b().decay.data()[token * p().decay_pitch + head];
  }
  __device__ Bf16 Beta(size_t token) const {
    return b().beta.data()[token * p().beta_pitch + head];
  }
  __device__ Bf16* Output(size_t token) const {
    return b().y.data() + (token * p().heads.value_heads + head) * kDim;
  }
  __device__ float4 Weights(int part, int channel) const {
    return reinterpret_cast<const float4*>(b().convolution.data())[FirstChannel(part) + channel];
  }

  // `state` is one of a RecurrentRow's three. For kNoState these return null.
  __device__ float* Matrix(int state) const {
    if (state == RecurrentRow::kNoState) return nullptr;
    return reinterpret_cast<float*>(b().pool.data() +
                                    p().MatrixOffset(b().pages.data() + state, head));
  }
  __device__ Bf16* Tail(int state) const {
    if (state == RecurrentRow::kNoState) return nullptr;
    return reinterpret_cast<Bf16*>(b().pool.data() +
                                   p().TailOffset(b().pages.data() + state, head));
  }
  static constexpr int kLastOutput = 3 * kHistory * kDim;  // Its offset within a tail.

  // All that a row with `repeats` does: it waits for the previous kernel, and copies the saved
  // output.
  __device__ void Repeat(const RecurrentRow& row) const {
    PdlWait();
    if (threadIdx.x >= kDim) return;
    Output(row.first_token)[threadIdx.x] = Tail(row.from)[kLastOutput + threadIdx.x];
  }
};

}  // namespace nibble::cuda
