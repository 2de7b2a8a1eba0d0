// Gated DeltaNet's decode form, with a head's matrix S in the registers of a block of 2 * kDim
// threads. The kernels that decode, verify and commit share this arithmetic, and so their bits.
#pragma once

#include "kernels/cuda/deltanet/head.cuh"
#include "kernels/cuda/launch/launch.cuh"

namespace nibble::cuda {

// Under PDL a block shares its SM with a matrix product, and with more registers it would not fit.
#if __CUDA_ARCH__ >= 900
inline constexpr int kRegisters = 112;
#else
inline constexpr int kRegisters = 128;
#endif

// A thread's part of S, which is [value][key]. kLanes neighbouring lanes share each row of S,
// taking its quads of four keys in turn, so a product with a vector ends in a few shuffles. For
// kDim = 128:
//
//   keys:          0-3     4-7     ...   28-31    32-35   ...
//   value 0:     thread 0  thread 1      thread 7 thread 0        values 32, 64 and 96 likewise
//   value 1:     thread 8  thread 9      ...
template <int kDim>
class ThreadMatrix {
 public:
  static constexpr int kThreads = 2 * kDim, kLanes = kDim < 32 ? 4 : 8;
  static constexpr int kValues = kLanes / 2, kQuads = kDim / 4 / kLanes;

  // A null pointer gives a matrix of zeros.
  __device__ explicit ThreadMatrix(const float* matrix) {
    ForEachQuad([&](float4& quad, int at) {
      quad = matrix != nullptr ? __ldcs(reinterpret_cast<const float4*>(matrix) + at) : float4{};
    });
  }

  __device__ void Store(float* matrix) {
    ForEachQuad(
        [&](float4& quad, int at) { __stcs(reinterpret_cast<float4*>(matrix) + at, quad); });
  }

  // Applies the delta rule for one token. Here and in Read, k and q have not been normalized, so
  // their scales are folded into the scalars.
  __device__ void Update(const float* k, const float* v, float decay, float beta) {
    const auto* keys = reinterpret_cast<const float4*>(k) + threadIdx.x % kLanes;
    float squares, sums[kValues];
    Multiply(keys, squares, sums);
    const float key_scale = rsqrtf(squares + kUnitLengthEps);
    // `sums` turns from S k into the factor of k in each row's update.
#pragma unroll
    for (int n = 0; n < kValues; ++n) {
      sums[n] = beta * fmaf(-decay * key_scale, sums[n], v[value(n)]) * key_scale;
    }
    __syncwarp();  // This makes the compiler load the keys again, and not hold them in registers.
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const float4 key = keys[i * kLanes];
#pragma unroll
      for (int n = 0; n < kValues; ++n) {
        float4& s = quads_[n][i];
        s = AddWeighted({s.x * decay, s.y * decay, s.z * decay, s.w * decay}, sums[n], key);
      }
    }
  }

  // Writes S q to `read`.
  __device__ void Read(const float* q, float* read) const {
    float squares, sums[kValues];
    Multiply(reinterpret_cast<const float4*>(q) + threadIdx.x % kLanes, squares, sums);
    if (threadIdx.x % kLanes != 0) return;
#pragma unroll
    for (int n = 0; n < kValues; ++n) {
      read[value(n)] = sums[n] * rsqrtf((squares + kUnitLengthEps) * kDim);
    }
  }

 private:
  __device__ static int value(int n) { return n * (kThreads / kLanes) + threadIdx.x / kLanes; }

  __device__ static float Dot(float4 a, float4 b, float sum) {
    return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
  }

  template <class Body>
  __device__ void ForEachQuad(Body body) {
#pragma unroll
    for (int i = 0; i < kValues * kQuads; ++i) {
      body(quads_[i / kQuads][i % kQuads],
           value(i / kQuads) * (kDim / 4) + i % kQuads * kLanes + threadIdx.x % kLanes);
    }
  }

  // Computes the dot products of a vector with itself, and with each of this thread's rows.
  __device__ void Multiply(const float4* vector, float& squares, float (&sums)[kValues]) const {
    squares = 0;
    for (float& sum : sums) sum = 0;
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const float4 x = vector[i * kLanes];
      squares = Dot(x, x, squares);
#pragma unroll
      for (int n = 0; n < kValues; ++n) sums[n] = Dot(quads_[n][i], x, sums[n]);
    }
    squares = LaneSum<kLanes>(squares);
    for (float& sum : sums) sum = LaneSum<kLanes>(sum);
  }

  float4 quads_[kValues][kQuads];
};

// The factor of the RMSNorm of S q. A whole warp computes it.
template <int kDim>
__device__ __forceinline__ float OutputScale(const float* read, float eps) {
  float squares = 0;
#pragma unroll
  for (int i = LaneIndex(); i < kDim; i += 32) squares = fmaf(read[i], read[i], squares);
  return InverseRms(LaneSum(squares), kDim, eps);
}

// A block for each value head of each decode row. Further blocks have nothing to do.
inline Grid HeadGrid(const GpuLimits& limits, const RecurrenceParams& p, int shared_bytes) {
  Grid grid{dim3(p.decode_rows * p.heads.value_heads), 2 * p.heads.dim, shared_bytes};
  if (limits.takes_halves()) {  // See SmSharing.
    grid.blocks.x = std::max<unsigned>(grid.blocks.x, limits.sm_count);
    grid.shared_bytes = limits.half_shared_bytes();
  }
  return grid;
}

}  // namespace nibble::cuda
