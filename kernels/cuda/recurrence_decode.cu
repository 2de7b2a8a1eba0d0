// The recurrence token by token, in fp32. A block holds a head's matrix in its registers, so it
// reads and writes it once, and it loads it while the projection before it still runs.
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/recurrent_head.cuh"

namespace nibble::cuda {
namespace {

// A thread's part of the matrix: kQuads runs of four keys, for each of kValues values.
template <int kDim>
class MatrixShare {
 public:
  static constexpr int kThreads = 4 * kDim, kLanes = kDim < 32 ? 4 : 8;  // The latter, of a value.
  static constexpr int kValues = kLanes / 4, kQuads = kDim / 4 / kLanes;

  // Zeros from null.
  __device__ explicit MatrixShare(const float* matrix) {
    ForEachQuad([&](float4& quad, int at) {
      quad = matrix != nullptr ? __ldcs(reinterpret_cast<const float4*>(matrix) + at) : float4{};
    });
  }

  __device__ void Store(float* matrix) {
    ForEachQuad(
        [&](float4& quad, int at) { __stcs(reinterpret_cast<float4*>(matrix) + at, quad); });
  }

  // Takes a token's q, k and v, of which the first two are not yet of unit length.
  __device__ void Take(const float (&parts)[3][kDim], float decay, float strength, float* read) {
    const auto* queries = reinterpret_cast<const float4*>(parts[0]) + threadIdx.x % kLanes;
    const auto* keys = reinterpret_cast<const float4*>(parts[1]) + threadIdx.x % kLanes;
    float squares, sums[kValues];
    Multiply(keys, squares, sums);
    const float key_scale = rsqrtf(squares + kUnitLengthEps);
#pragma unroll
    for (int n = 0; n < kValues; ++n) {
      sums[n] = strength * fmaf(-decay * key_scale, sums[n], parts[2][value(n)]) * key_scale;
    }
    __syncwarp();  // So that the keys are loaded again, and not kept.
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const float4 key = keys[i * kLanes];
#pragma unroll
      for (int n = 0; n < kValues; ++n) {
        float4& s = quads_[n][i];
        s = AddWeighted({s.x * decay, s.y * decay, s.z * decay, s.w * decay}, sums[n], key);
      }
    }
    Multiply(queries, squares, sums);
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

  // The products of a vector with itself, and with this thread's rows.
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

// What a block keeps beside the matrix, which leaves it few registers.
template <int kDim>
struct HeadNotes {
  float4 weights[4 * kDim];  // Each thread's own.
  alignas(16) float parts[3][kDim];
  float read[kDim], gates[kDim];
  float decay, strength;
  Bf16 tail[3 * kHistory * kDim + kDim];
  float* matrices[2];  // Of `to` and of the snapshot.
  Bf16* tails[2];
};

// Three quarters of the threads each convolve a channel, and the rest each gate a value.
template <int kDim>
__global__ void __launch_bounds__(4 * kDim, 2)
    RecurrenceDecodeKernel(const __grid_constant__ Recurrence launch) {
  using Head = RecurrentHead<kDim>;
  extern __shared__ __align__(16) std::byte shared[];
  auto& notes = *reinterpret_cast<HeadNotes<kDim>*>(shared);
  const RecurrenceParams& p = launch.params;
  const RecurrenceBuffers& b = launch.buffers;
  LetNextKernelStart();
  const int index = blockIdx.x / p.heads.value_heads;
  if (!p.follows_upload) AwaitLastKernel();
  if (index >= p.decode_rows) return AwaitLastKernel();
  const RecurrentRow row = b.rows.data()[index];
  const Head head{launch, static_cast<int>(blockIdx.x % p.heads.value_heads)};
  if (row.tokens == 0) return AwaitLastKernel();
  if (row.repeats != 0) return head.Repeat(row);

  const int part = threadIdx.x / kDim, channel = threadIdx.x % kDim;
  Bf16* const history = notes.tail + part * kHistory * kDim + channel;
  const Bf16* const old_tail = head.Tail(row.from);
  if (threadIdx.x < 2) {
    const int state = threadIdx.x == 0 ? row.to : row.snapshot;
    notes.matrices[threadIdx.x] = head.Matrix(state);
    notes.tails[threadIdx.x] = head.Tail(state);
  }
  MatrixShare<kDim> matrix(head.Matrix(row.from));
  if (part < 3) {
    notes.weights[threadIdx.x] = head.Weights(part, channel);
#pragma unroll
    for (int i = 0; i < kHistory; ++i) {
      history[i * kDim] =
          old_tail != nullptr ? old_tail[(part * kHistory + i) * kDim + channel] : Bf16{};
    }
  } else {
    notes.weights[threadIdx.x] = {b.norm_weight.data()[channel], b.decay_bias.data()[head.head],
                                  b.decay_log.data()[head.head], 0};
  }
  AwaitLastKernel();

#pragma unroll 1
  for (int taken = 1; taken <= row.tokens; ++taken) {
    const int token = row.first_token + taken - 1;
    if (part < 3) {
      const Bf16 x = head.Input(token, part)[channel];
      const Bf16 first = history[0], second = history[kDim], third = history[2 * kDim];
      notes.parts[part][channel] = Convolve(notes.weights[threadIdx.x], ToFloat(first),
                                            ToFloat(second), ToFloat(third), ToFloat(x));
      history[0] = second;
      history[kDim] = third;
      history[2 * kDim] = x;
    } else {
      const Bf16 gate = head.Gate(token)[channel];
      const Bf16 decay = head.Decay(token), strength = head.Strength(token);
      const float4 weights = notes.weights[threadIdx.x];
      notes.gates[channel] = Silu(ToFloat(gate)) * weights.x;
      if (channel == 0) {
        notes.decay = expf(LogDecay(ToFloat(decay), weights.y, weights.z));
        notes.strength = Sigmoid(ToFloat(strength));
      }
    }
    __syncthreads();
    matrix.Take(notes.parts, notes.decay, notes.strength, notes.read);
    __syncthreads();

    float squares = 0;
#pragma unroll
    for (int i = LaneIndex(); i < kDim; i += 32)
      squares = fmaf(notes.read[i], notes.read[i], squares);
    const float scale = InverseRms(LaneSum(squares), kDim, p.eps);
    if (part == 3) {
      head.Output(token)[channel] = history[0] =
          ToBf16(notes.read[channel] * scale * notes.gates[channel]);
    }
#pragma unroll 1
    for (int target = 0; target < 2; ++target) {
      Bf16* const tail = notes.tails[target];
      if (tail == nullptr || taken != (target == 0 ? row.tokens : row.snapshot_tokens)) continue;
      matrix.Store(notes.matrices[target]);
#pragma unroll
      for (int i = 0; i < kHistory; ++i) {
        if (part < 3 || i == 0) tail[(part * kHistory + i) * kDim + channel] = history[i * kDim];
      }
    }
  }
}

}  // namespace

cudaError_t LaunchRecurrenceDecode(const Queue& queue, const Recurrence& recurrence) {
  const GpuLimits& limits = queue.limits;
  const RecurrenceParams& p = recurrence.params;
  return WithRecurrentDim(p.heads.dim, [&]<int kDim>(std::integral_constant<int, kDim>) {
    Grid grid{dim3(p.decode_rows * p.heads.value_heads), 4 * kDim, sizeof(HeadNotes<kDim>)};
    if (limits.takes_halves()) {
      grid.blocks.x = std::max<unsigned>(grid.blocks.x, limits.multiprocessors);
      grid.shared_bytes = limits.half_shared_bytes();
    }
    return Launch<RecurrenceDecodeKernel<kDim>>(queue, grid, recurrence);
  });
}

}  // namespace nibble::cuda
