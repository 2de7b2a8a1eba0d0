// Gated DeltaNet in a step that verifies drafts. As in decode.cu, a block takes one value head of
// one row, and holds its matrix S in registers.
//
// The verify kernel runs in each layer. It gives every token's output and logs its inputs, but does
// not store S. Once the step knows how many tokens it keeps, one launch of the commit kernel takes
// every layer's S through those tokens again, and stores it.
//
// A row has only a few tokens, and nothing but S depends on earlier ones. So both kernels convolve
// all tokens into shared memory first, and then run the delta rule without a barrier. The first
// kDim threads convolve a channel of q and of v. The others convolve one of k, and activate the
// gate.
#include "kernels/cuda/deltanet/thread_matrix.cuh"
#include "kernels/spec/sampling.h"

namespace nibble::cuda {
namespace {

// Shared memory has one of these for each token. Its four parts are q, k, v and the gate.
template <int kDim>
struct alignas(16) TokenMemory {
  float parts[4][kDim];
  float read[kDim];  // S q
  float decay, beta;
};

// One channel of the causal convolution.
class ChannelFilter {
 public:
  template <int kDim>
  __device__ ChannelFilter(const RecurrentHead<kDim>& head, const Bf16* tail, int part, int channel)
      : weights_(head.Weights(part, channel)) {
#pragma unroll
    for (int i = 0; i < kHistory; ++i) {
      history_[i] = tail != nullptr ? tail[(part * kHistory + i) * kDim + channel] : Bf16{};
    }
  }

  __device__ float Take(Bf16 x) {
    const float y = Convolve(weights_, ToFloat(history_[0]), ToFloat(history_[1]),
                             ToFloat(history_[2]), ToFloat(x));
    history_[0] = history_[1];
    history_[1] = history_[2];
    history_[2] = x;
    return y;
  }

  template <int kDim>
  __device__ void Store(Bf16* tail, int part, int channel) const {
#pragma unroll
    for (int i = 0; i < kHistory; ++i) tail[(part * kHistory + i) * kDim + channel] = history_[i];
  }

 private:
  float4 weights_;
  Bf16 history_[kHistory];
};

// This thread's share of a row's inputs: a channel of q and v, or of k and the gate.
template <int kDim>
class RowInputs {
 public:
  // This reads only weights and the state, so it may come before the PDL wait.
  __device__ RowInputs(const RecurrentHead<kDim>& head, const Bf16* tail)
      : head_(head),
        first_(head, tail, first_part(), channel()),
        value_(head, tail, 2, channel()) {}

  // Fills `memory` for these tokens. With kVerifies it takes the gate too, and writes the log.
  template <bool kVerifies>
  __device__ void Take(int first_token, int tokens, TokenMemory<kDim>* memory) {
    constexpr int kBatch = 4;  // A thread loads this many tokens at once.
    const RecurrentHeads& heads = head_.p().heads;
    const RecurrenceBuffers& b = head_.b();
    const auto log = [&](size_t token) { return b.log.data() + token * heads.log_pitch(); };
    const int first_channel = head_.FirstChannel(first_part()) + channel();
    const int value_channel = head_.FirstChannel(2) + channel();
    // Value heads share their query and key, which the first of them logs.
    const bool logs_first = head_.head % (heads.value_heads / heads.key_heads) == 0;
    const bool gates = kVerifies && first_part() == 1;
    const float norm_weight = gates ? b.norm_weight.data()[channel()] : 0;
    const int own_token = first_token + min(threadIdx.x, tokens - 1);
    const Bf16 decay = head_.Decay(own_token), beta = head_.Beta(own_token);
    const float decay_bias = b.decay_bias.data()[head_.head],
                decay_log = b.decay_log.data()[head_.head];

#pragma unroll 1
    for (int done = 0; done < tokens; done += kBatch) {
      Bf16 firsts[kBatch], seconds[kBatch];
#pragma unroll
      for (int n = 0; n < kBatch; ++n) {
        const int token = first_token + min(done + n, tokens - 1);
        firsts[n] = head_.Inputs(token)[first_channel];
        seconds[n] = *(gates ? head_.Gate(token) + channel() : head_.Inputs(token) + value_channel);
      }
#pragma unroll
      for (int n = 0; n < kBatch; ++n) {
        if (done + n >= tokens) break;
        auto& parts = memory[done + n].parts;
        parts[first_part()][channel()] = first_.Take(firsts[n]);
        if (gates) parts[3][channel()] = LeanSilu(ToFloat(seconds[n])) * norm_weight;
        if (first_part() == 0) parts[2][channel()] = value_.Take(seconds[n]);
        if constexpr (kVerifies) {
          Bf16* const entry = log(first_token + done + n);
          if (logs_first) entry[first_channel] = firsts[n];
          if (!gates) entry[value_channel] = seconds[n];
        }
      }
    }
    if (threadIdx.x >= tokens) return;
    memory[threadIdx.x].decay = expf(LogDecay(ToFloat(decay), decay_bias, decay_log));
    memory[threadIdx.x].beta = Sigmoid(ToFloat(beta));
    if constexpr (kVerifies) {
      Bf16* const entry = log(own_token) + heads.channels() + head_.head;
      entry[0] = decay;
      entry[heads.value_heads] = beta;
    }
  }

  __device__ void StoreHistory(Bf16* tail) const {
    first_.Store<kDim>(tail, first_part(), channel());
    if (first_part() == 0) value_.Store<kDim>(tail, 2, channel());
  }

 private:
  __device__ static int first_part() { return threadIdx.x / kDim; }
  __device__ static int channel() { return threadIdx.x % kDim; }

  const RecurrentHead<kDim>& head_;
  ChannelFilter first_, value_;
};

template <int kDim>
__global__ void __maxnreg__(kRegisters)
    RecurrenceVerifyKernel(const __grid_constant__ Recurrence launch) {
  extern __shared__ __align__(16) std::byte shared[];
  auto* const memory = reinterpret_cast<TokenMemory<kDim>*>(shared);
  const RecurrenceParams& p = launch.params;
  PdlLaunchDependents();
  const int index = blockIdx.x / p.heads.value_heads;
  if (!p.states_readable_early) PdlWait();
  if (index >= p.decode_rows) return PdlWait();
  const RecurrentRow row = launch.buffers.rows.data()[index];
  if (row.tokens == 0) return PdlWait();
  const RecurrentHead<kDim> head{launch, static_cast<int>(blockIdx.x % p.heads.value_heads)};
  RowInputs<kDim> inputs(head, head.Tail(row.from));
  ThreadMatrix<kDim> matrix(head.Matrix(row.from));
  PdlWait();

  inputs.template Take<true>(row.first_token, row.tokens, memory);
  __syncthreads();
#pragma unroll 1
  for (int i = 0; i < row.tokens; ++i) {
    TokenMemory<kDim>& token = memory[i];
    matrix.Update(token.parts[1], token.parts[2], token.decay, token.beta);
    matrix.Read(token.parts[0], token.read);
  }
  __syncthreads();
  // A warp takes a token.
  for (int i = threadIdx.x / 32; i < row.tokens; i += 2 * kDim / 32) {
    const TokenMemory<kDim>& token = memory[i];
    const float scale = OutputScale<kDim>(token.read, p.eps);
    for (int channel = LaneIndex(); channel < kDim; channel += 32) {
      head.Output(row.first_token + i)[channel] =
          ToBf16(token.read[channel] * scale * token.parts[3][channel]);
    }
  }
}

// blockIdx.y is the layer.
template <int kDim>
__global__ void __launch_bounds__(2 * kDim, 2)
    RecurrenceCommitKernel(const __grid_constant__ RecurrenceCommitParams params,
                           const __grid_constant__ RecurrenceCommitBuffers buffers) {
  extern __shared__ __align__(16) std::byte shared[];
  auto* const memory = reinterpret_cast<TokenMemory<kDim>*>(shared);
  PdlReleaseAndWait();
  const int index = blockIdx.x / params.heads.value_heads;
  const RecurrentRow row = buffers.rows.data()[index];
  const int kept = buffers.kept.data()[index];
  if (row.tokens == 0 || (kept == 0 && row.from == row.to)) return;
  const Recurrence layer{params.Layer(blockIdx.y), buffers.Layer(params, blockIdx.y)};
  const RecurrentHead<kDim> head{layer, static_cast<int>(blockIdx.x % params.heads.value_heads)};
  RowInputs<kDim> inputs(head, head.Tail(row.from));
  ThreadMatrix<kDim> matrix(head.Matrix(row.from));

  if (kept > 0) inputs.template Take<false>(row.first_token, kept, memory);
  __syncthreads();
  inputs.StoreHistory(head.Tail(row.to));
#pragma unroll 1
  for (int i = 0; i < kept; ++i) {
    const TokenMemory<kDim>& token = memory[i];
    matrix.Update(token.parts[1], token.parts[2], token.decay, token.beta);
  }
  matrix.Store(head.Matrix(row.to));
}

// A thread of the smallest block takes each token's decay.
static_assert(1 + kMaxDrafts <= 32);

}  // namespace

cudaError_t LaunchRecurrenceVerify(const Queue& queue, const Recurrence& recurrence) {
  const RecurrenceParams& p = recurrence.params;
  return WithRecurrentDim(p.heads.dim, [&]<int kDim>(std::integral_constant<int, kDim>) {
    const Grid grid = HeadGrid(queue.limits, p, p.width * sizeof(TokenMemory<kDim>));
    return Launch<RecurrenceVerifyKernel<kDim>>(queue, grid, recurrence);
  });
}

template <>
cudaError_t Enqueue(const Queue& queue, const RecurrenceCommitParams& p,
                    const RecurrenceCommitBuffers& b) {
  return WithRecurrentDim(p.heads.dim, [&]<int kDim>(std::integral_constant<int, kDim>) {
    const Grid grid{dim3(p.rows * p.heads.value_heads, p.layers), 2 * kDim,
                    static_cast<int>(p.width * sizeof(TokenMemory<kDim>))};
    return Launch<RecurrenceCommitKernel<kDim>>(queue, grid, p, b);
  });
}

}  // namespace nibble::cuda
