// Gated DeltaNet token by token, in fp32. A block takes one value head of one row, with 2 * kDim
// threads, and holds the head's matrix S in its registers. So it reads and writes S once, however
// many tokens the row has, and it loads S before the PDL wait, while the projections still run.
//
// A token takes three phases, with a block barrier between them:
//
// 1. The first kDim threads convolve a channel of q and of v. The others convolve a channel of k,
// and
//    activate a channel of the gate. The results go to shared memory.
// 2. All threads apply the delta rule to their part of S, and compute S q.
// 3. The last kDim threads normalize S q, multiply it by the gate, and write the output.
#include "kernels/cuda/deltanet/head.cuh"
#include "kernels/cuda/launch/launch.cuh"

namespace nibble::cuda {
namespace {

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

  // Applies the delta rule for one token, and writes S q to `read`. `parts` holds its q, k and v.
  // The first two have not been normalized, so their scales are folded into the scalars here.
  __device__ void Update(const float (*parts)[kDim], float decay, float beta, float* read) {
    const auto* queries = reinterpret_cast<const float4*>(parts[0]) + threadIdx.x % kLanes;
    const auto* keys = reinterpret_cast<const float4*>(parts[1]) + threadIdx.x % kLanes;
    float squares, sums[kValues];
    Multiply(keys, squares, sums);
    const float key_scale = rsqrtf(squares + kUnitLengthEps);
    // `sums` turns from S k into the factor of k in each row's update.
#pragma unroll
    for (int n = 0; n < kValues; ++n) {
      sums[n] = beta * fmaf(-decay * key_scale, sums[n], parts[2][value(n)]) * key_scale;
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

// A block's shared memory. Its four parts are q, k, v and the gate.
template <int kDim>
struct HeadMemory {
  // The convolution's weights. The gate has none, so its entries hold the norm's weight, decay_bias
  // and decay_log.
  float4 weights[4][kDim];
  alignas(16) float parts[4][kDim];
  float read[kDim];  // S q
  float decay, beta;
  Bf16 tail[3 * kHistory + 1][kDim];  // Its layout is that of a state's tail.
  // Where the row's `to` state and its snapshot go, or null.
  float* matrices[2];
  Bf16* tails[2];
};

// Under PDL a block shares its SM with a matrix product, and with more registers it would not fit.
#if __CUDA_ARCH__ >= 900
constexpr int kRegisters = 112;
#else
constexpr int kRegisters = 128;
#endif

template <int kDim>
__global__ void __maxnreg__(kRegisters)
    RecurrenceDecodeKernel(const __grid_constant__ Recurrence launch) {
  extern __shared__ __align__(16) std::byte shared[];
  auto& memory = *reinterpret_cast<HeadMemory<kDim>*>(shared);
  const RecurrenceParams& p = launch.params;
  const RecurrenceBuffers& b = launch.buffers;
  PdlLaunchDependents();
  const int index = blockIdx.x / p.heads.value_heads;
  if (!p.states_readable_early) PdlWait();
  if (index >= p.decode_rows) return PdlWait();
  const RecurrentRow row = b.rows.data()[index];
  const RecurrentHead<kDim> head{launch, static_cast<int>(blockIdx.x % p.heads.value_heads)};
  if (row.tokens == 0) return PdlWait();
  if (row.repeats != 0) return head.Repeat(row);

  // This thread works on one channel of the parts first_part and first_part + 2.
  const int first_part = threadIdx.x / kDim, channel = threadIdx.x % kDim;
  const bool gates = first_part == 1;
  // Calls body(line) for each line of the tail that belongs to this thread's parts. The gate's one
  // line is the last output.
  const auto for_each_line = [&](auto body) {
#pragma unroll
    for (int i = 0; i < 2 * kHistory; ++i) {
      if (!gates || i <= kHistory) body((first_part + i / kHistory * 2) * kHistory + i % kHistory);
    }
  };
  const float* const old_matrix = head.Matrix(row.from);
  const Bf16* const old_tail = head.Tail(row.from);
  if (threadIdx.x < 2) {
    const int state = threadIdx.x == 0 ? row.to : row.snapshot;
    memory.matrices[threadIdx.x] = head.Matrix(state);
    memory.tails[threadIdx.x] = head.Tail(state);
  }
  ThreadMatrix<kDim> matrix(old_matrix);
  memory.weights[first_part][channel] = head.Weights(first_part, channel);
  memory.weights[first_part + 2][channel] =
      gates ? float4{b.norm_weight.data()[channel], b.decay_bias.data()[head.head],
                     b.decay_log.data()[head.head], 0}
            : head.Weights(2, channel);
  for_each_line([&](int line) {
    memory.tail[line][channel] = old_tail != nullptr ? old_tail[line * kDim + channel] : Bf16{};
  });
  const int channels[] = {static_cast<int>(Opaque(head.FirstChannel(first_part) + channel)),
                          static_cast<int>(Opaque(head.FirstChannel(2) + channel))};
  const auto convolve = [&](int part, Bf16 x) {
    Bf16(*history)[kDim] = &memory.tail[part * kHistory];
    const Bf16 first = history[0][channel], second = history[1][channel],
               third = history[2][channel];
    memory.parts[part][channel] = Convolve(memory.weights[part][channel], ToFloat(first),
                                           ToFloat(second), ToFloat(third), ToFloat(x));
    history[0][channel] = second;
    history[1][channel] = third;
    history[2][channel] = x;
  };
  PdlWait();

#pragma unroll 1
  for (int taken = 1; taken <= row.tokens; ++taken) {
    const int token = row.first_token + taken - 1;
    const Bf16 first = head.Inputs(token)[channels[0]],
               second = *(gates ? head.Gate(token) + channel : head.Inputs(token) + channels[1]);
    const Bf16 decay = head.Decay(token), beta = head.Beta(token);
    convolve(first_part, first);
    if (gates) {
      const float4 weights = memory.weights[3][channel];
      memory.parts[3][channel] = LeanSilu(ToFloat(second)) * weights.x;
      if (channel == 0) {
        memory.decay = expf(LogDecay(ToFloat(decay), weights.y, weights.z));
        memory.beta = Sigmoid(ToFloat(beta));
      }
    } else {
      convolve(2, second);
    }
    __syncthreads();
    matrix.Update(memory.parts, memory.decay, memory.beta, memory.read);
    __syncthreads();

    float squares = 0;
#pragma unroll
    for (int i = LaneIndex(); i < kDim; i += 32)
      squares = fmaf(memory.read[i], memory.read[i], squares);
    const float scale = InverseRms(LaneSum(squares), kDim, p.eps);
    if (gates) {
      head.Output(token)[channel] = memory.tail[3 * kHistory][channel] =
          ToBf16(memory.read[channel] * scale * memory.parts[3][channel]);
    }
#pragma unroll 1
    for (int target = 0; target < 2; ++target) {
      Bf16* const tail = memory.tails[target];
      if (tail == nullptr || taken != (target == 0 ? row.tokens : row.snapshot_tokens)) continue;
      matrix.Store(memory.matrices[target]);
      for_each_line([&](int line) { tail[line * kDim + channel] = memory.tail[line][channel]; });
    }
  }
}

}  // namespace

cudaError_t LaunchRecurrenceDecode(const Queue& queue, const Recurrence& recurrence) {
  const GpuLimits& limits = queue.limits;
  const RecurrenceParams& p = recurrence.params;
  return WithRecurrentDim(p.heads.dim, [&]<int kDim>(std::integral_constant<int, kDim>) {
    Grid grid{dim3(p.decode_rows * p.heads.value_heads), 2 * kDim, sizeof(HeadMemory<kDim>)};
    if (limits.takes_halves()) {  // See SmSharing.
      grid.blocks.x = std::max<unsigned>(grid.blocks.x, limits.sm_count);
      grid.shared_bytes = limits.half_shared_bytes();
    }
    return Launch<RecurrenceDecodeKernel<kDim>>(queue, grid, recurrence);
  });
}

}  // namespace nibble::cuda
