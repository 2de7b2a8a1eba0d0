// The elementwise work of the DeltaNet prefill kernel. Before the products come the convolution,
// the normalization of q and k, and the decays. After them come the RMSNorm and the gate.
#pragma once

#include "kernels/cuda/deltanet/prefill_tile.cuh"

namespace nibble::cuda {

__device__ inline uint2 Narrowed(float4 x, float scale) {
  return {Pack(x.x * scale, x.y * scale), Pack(x.z * scale, x.w * scale)};
}
__device__ inline float SumOfSquares(float4 x) {
  return fmaf(x.w, x.w, fmaf(x.z, x.z, fmaf(x.y, x.y, x.x * x.x)));
}

// Each thread has four channels of kRun consecutive tokens of the tile. Tokens are counted from the
// row's first. A tile's tokens outside the row get zeros for q, k, v and beta, and a decay of 1, so
// they leave the state as it is.
template <int kDim>
class TileIo {
 public:
  static constexpr int kThreads = 2 * kDim, kLanes = kDim / 4;
  // A thread also takes one token's decay and beta, or several if there are fewer threads than
  // tokens.
  static constexpr int kScalarRounds = kThreads < kTile ? kTile / kThreads : 1;

  // Only the first tile needs `from`, the state with the history.
  __device__ TileIo(const RecurrentHead<kDim>& head, const RecurrentRow& row, int from,
                    TileMemory<kDim>& tile)
      : head_(head),
        row_(row),
        tile_(tile),
        decay_bias_(head.b().decay_bias.data()[head.head]),
        decay_log_(head.b().decay_log.data()[head.head]) {
#pragma unroll
    for (int part = 0; part < 3; ++part)
      channels_[part] = Opaque(head.FirstChannel(part) + channel());
    const Bf16* tail = head.Tail(from);
    for (int i = threadIdx.x; i < 3 * kDim; i += kThreads) {
      const int part = i / kDim, c = i % kDim;
      tile.weights[part][c % 4][c / 4] = head.Weights(part, c);
#pragma unroll
      for (int j = 0; j < kHistory; ++j) {
        tile.history[part][j][c] =
            tail != nullptr ? tail[(part * kHistory + j) * kDim + c] : Bf16{};
      }
    }
    __syncthreads();
  }

  // Writes the convolution's history into a state, as it is after the row's first `taken` tokens.
  __device__ void StoreHistory(int state, int taken) const {
    Bf16* tail = head_.Tail(state);
    for (int i = threadIdx.x / kLanes; i < 3 * kHistory; i += kThreads / kLanes) {
      const int token = taken - kHistory + i % kHistory, part = i / kHistory;
      *reinterpret_cast<uint2*>(tail + i * kDim + channel()) =
          token < 0 ? History(token, part)
                    : *reinterpret_cast<const uint2*>(head_.Inputs(row_.first_token + token) +
                                                      head_.FirstChannel(part) + channel());
    }
  }

  // Starts the loads that Prepare needs.
  __device__ void Fetch(int start) {
    const int first = start + run_start() - kHistory;
    const Bf16* from = head_.Inputs(row_.first_token) + int64_t{first} * head_.p().qkv_pitch;
#pragma unroll
    for (int i = 0; i < kHistory + kRun; ++i, from += head_.p().qkv_pitch) {
#pragma unroll
      for (int part = 0; part < 3; ++part) {
        inputs_[part][i] =
            Has(first + i) ? *reinterpret_cast<const uint2*>(from + channels_[part]) : uint2{};
      }
    }
#pragma unroll
    for (int round = 0; round < kScalarRounds; ++round) {
      const int index = round * kThreads + threadIdx.x;
      if (index >= kTile || !Has(start + index)) continue;
      decays_[round] = head_.Decay(row_.first_token + start + index);
      betas_[round] = head_.Beta(row_.first_token + start + index);
    }
  }

  // Fills the tile's shared memory from the fetched inputs, and starts loading the gates.
  __device__ void Prepare(int start) {
    if (start <= 0) {
#pragma unroll
      for (int i = 0; i < 3 * (kHistory + kRun); ++i) {
        const int token = start + run_start() - kHistory + i / 3;
        if (token >= -kHistory && token < 0) inputs_[i % 3][i / 3] = History(token, i % 3);
      }
    }
#pragma unroll
    for (int part = 0; part < 3; ++part) ConvolveRun(start, part);
#pragma unroll
    for (int round = 0; round < kScalarRounds; ++round) {
      const int index = round * kThreads + threadIdx.x;
      if (index >= kTile) break;
      const bool has = Has(start + index);
      float sum = has ? kLog2E * LogDecay(ToFloat(decays_[round]), decay_bias_, decay_log_) : 0;
#pragma unroll
      for (int step = 1; step < kChunk; step *= 2) {
        const float below = __shfl_up_sync(kAllLanes, sum, step, kChunk);
        if (index % kChunk >= step) sum += below;
      }
      tile_.log_decay[index] = sum;
      tile_.from_start[index] = Exp2(sum);
      tile_.to_end[index] = Exp2(__shfl_sync(kAllLanes, sum, kChunk - 1, kChunk) - sum);
      tile_.beta[index] = has ? Sigmoid(ToFloat(betas_[round])) : 0;
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const int token = start + run_start() + i;
      if (!Has(token)) continue;
      gates_[i] = *reinterpret_cast<const uint2*>(head_.Gate(row_.first_token + token) + channel());
    }
  }

  // Applies the RMSNorm and the gate to `read`, and writes the output.
  __device__ void Finish(int start) const {
    const float4 w = *reinterpret_cast<const float4*>(head_.b().norm_weight.data() + channel());
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const int token = start + run_start() + i;
      const float4 read = Widened(Own(2, i)), gate = Widened(gates_[i]);
      const float scale = InverseRms(LaneSum<kLanes>(SumOfSquares(read)), kDim, head_.p().eps);
      const uint2 y = Narrowed({read.x * w.x * LeanSilu(gate.x), read.y * w.y * LeanSilu(gate.y),
                                read.z * w.z * LeanSilu(gate.z), read.w * w.w * LeanSilu(gate.w)},
                               scale);
      if (Has(token)) {
        *reinterpret_cast<uint2*>(head_.Output(row_.first_token + token) + channel()) = y;
      }
    }
  }

  // Saves the output of token `taken` - 1 in a state. The threads that wrote that output read it
  // back, so no barrier is needed.
  __device__ void StoreLastOutput(int state, int taken) const {
    const int index = (row_.first_position % kChunk + taken - 1) % kTile;
    if (index / kRun * kRun != run_start()) return;
    *reinterpret_cast<uint2*>(head_.Tail(state) + head_.kLastOutput + channel()) =
        *reinterpret_cast<const uint2*>(head_.Output(row_.first_token + taken - 1) + channel());
  }

 private:
  __device__ static int channel() { return threadIdx.x % kLanes * 4; }
  __device__ static int run_start() { return threadIdx.x / kLanes * kRun; }
  __device__ bool Has(int token) const { return static_cast<unsigned>(token) < row_.tokens; }
  __device__ uint2& Own(int part, int i) const {
    return *reinterpret_cast<uint2*>(&tile_.parts[part][run_start() + i][channel()]);
  }

  __device__ uint2 History(int token, int part) const {
    return *reinterpret_cast<const uint2*>(&tile_.history[part][token + kHistory][channel()]);
  }

  __device__ void ConvolveRun(int start, int part) const {
    float4 w[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) w[j] = tile_.weights[part][j][threadIdx.x % kLanes];
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const float4 a = Widened(inputs_[part][i]), b = Widened(inputs_[part][i + 1]),
                   c = Widened(inputs_[part][i + 2]), d = Widened(inputs_[part][i + 3]);
      const float4 x = {Convolve(w[0], a.x, b.x, c.x, d.x), Convolve(w[1], a.y, b.y, c.y, d.y),
                        Convolve(w[2], a.z, b.z, c.z, d.z), Convolve(w[3], a.w, b.w, c.w, d.w)};
      float scale = 1;
      if (part < 2) {
        scale =
            rsqrtf((LaneSum<kLanes>(SumOfSquares(x)) + kUnitLengthEps) * (part == 0 ? kDim : 1));
      }
      Own(part, i) = Narrowed(x, Has(start + run_start() + i) ? scale : 0);
    }
  }

  const RecurrentHead<kDim>& head_;
  const RecurrentRow& row_;
  TileMemory<kDim>& tile_;
  const float decay_bias_, decay_log_;
  unsigned channels_[3];  // This thread's first channel of each part, within a token's inputs.
  uint2 inputs_[3][kHistory + kRun], gates_[kRun] = {};
  Bf16 decays_[kScalarRounds] = {}, betas_[kScalarRounds] = {};
};

}  // namespace nibble::cuda
