// Gated DeltaNet token by token, in fp32. A block takes one value head of one row, with 2 * kDim
// threads, and holds the head's matrix S in its registers. So it reads and writes S once, however
// many tokens the row has, and it loads S before the PDL wait, while the projections still run.
//
// A token takes three phases, with a block barrier between them:
//
// 1. The first kDim threads convolve a channel of q and of v. The others convolve a channel of k,
//    and activate a channel of the gate. The results go to shared memory.
// 2. All threads apply the delta rule to their part of S, and compute S q.
// 3. The last kDim threads normalize S q, multiply it by the gate, and write the output.
#include "kernels/cuda/deltanet/thread_matrix.cuh"
#include "kernels/cuda/launch/launch.cuh"

namespace nibble::cuda {
namespace {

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
    matrix.Update(memory.parts[1], memory.parts[2], memory.decay, memory.beta);
    matrix.Read(memory.parts[0], memory.read);
    __syncthreads();

    const float scale = OutputScale<kDim>(memory.read, p.eps);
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
  const RecurrenceParams& p = recurrence.params;
  return WithRecurrentDim(p.heads.dim, [&]<int kDim>(std::integral_constant<int, kDim>) {
    const Grid grid = HeadGrid(queue.limits, p, sizeof(HeadMemory<kDim>));
    return Launch<RecurrenceDecodeKernel<kDim>>(queue, grid, recurrence);
  });
}

}  // namespace nibble::cuda
