// The recurrence a chunk of 16 tokens at a time, on tensor cores.
//
// Let S be the matrix before a chunk, and d(j, i) the product of the decays of its tokens after j,
// up to i. The rows u that the tokens add to S depend on each other, through a triangular system:
//
//   A[i][j] = beta[i] d(j, i) k[i].k[j]   for j < i       T = (1 + A)^-1 diag(beta)
//   P[i][j] = d(j, i) q[i].k[j]               for j <= i
//   u[i] = the sum over j of T[i][j] (v[j] - d(-1, j) S k[j])
//   read[i] = d(-1, i) S q[i] + the sum over j of P[i][j] u[j]
//   S = d(-1, 15) S + the sum over j of d(j, 15) outer(u[j], k[j])
//
// T and P need no S. In the rest no value needs another, so each warp keeps 16 rows of S as its
// fp32 sums for the whole of a sequence, and waits for no other warp from chunk to chunk.
#include "base/math.h"
#include "kernels/cuda/deltanet/head.cuh"
#include "kernels/cuda/launch/launch.cuh"

namespace nibble::cuda {
namespace {

constexpr int kChunk = kRecurrenceChunk, kChunks = 4, kTile = kChunks * kChunk;
constexpr int kRun = 8;  // Consecutive tokens of a tile that one thread convolves, and later gates.
static_assert(kChunk == 16);

// A tile's operands. The padding spreads rows over the banks.
template <int kDim>
struct TileMemory {
  float4 weights[3][4][kDim / 4];                  // Channel 4i + j is at [j][i].
  Bf16 parts[3][kTile][kDim + 8];                  // q, k and v. The last becomes `read`.
  Bf16 triangles[kChunks][2][kChunk][kChunk + 8];  // T and P
  float system[kChunks][kChunk][kChunk + 4];       // A
  // The binary logarithm of d(-1, i), d(-1, i) itself, and d(i, 15).
  float log_decay[kTile], from_start[kTile], to_end[kTile];
  float beta[kTile];
  Bf16 history[3][kHistory][kDim];
};

__device__ uint2 Narrowed(float4 x, float scale) {
  return {Pack(x.x * scale, x.y * scale), Pack(x.z * scale, x.w * scale)};
}
__device__ float SumOfSquares(float4 x) {
  return fmaf(x.w, x.w, fmaf(x.z, x.z, fmaf(x.y, x.y, x.x * x.x)));
}

// This lane's address for LoadMatrices of a 16 x 16 square, as top left, top right, bottom left and
// bottom right.
template <int kPitch>
__device__ uint32_t SquareAddress(const Bf16 (*rows)[kPitch], int column = 0) {
  const int lane = LaneIndex();
  return SharedAddress(&rows[lane / 16 * 8 + lane % 8][column + lane / 8 % 2 * 8]);
}

// A 16 x 16 square of sums, as two of Mma's results side by side.
struct Square {
  float sums[2][4] = {};

  // Adds a times the transpose of the square at that address.
  __device__ void Add(const uint32_t (&a)[4], uint32_t address) {
    uint32_t b[4];
    LoadMatrices(b, address);
    Mma(sums[0], a, b[0], b[1]);
    Mma(sums[1], a, b[2], b[3]);
  }
  __device__ void ToOperand(uint32_t (&a)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = Pack(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]);
  }
  // Calls body(word, row, column, first, second) for each pair of neighbours that this lane has.
  template <class Body>
  __device__ void ForEachPair(Body body) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      body(i, i % 2 * 8 + LaneIndex() / 4, i / 2 * 8 + LaneIndex() % 4 * 2, sums[i / 2][i % 2 * 2],
           sums[i / 2][i % 2 * 2 + 1]);
    }
  }
  __device__ void ScaleColumns(const float* factors) {
    ForEachPair([&](int, int, int column, float& first, float& second) {
      const float2 pair = *reinterpret_cast<const float2*>(factors + column);
      first *= pair.x;
      second *= pair.y;
    });
  }
};

// A warp's 16 rows of S.
template <int kDim>
class StateRows {
 public:
  // Zeros from null.
  __device__ explicit StateRows(const float* matrix) {
    if (matrix == nullptr) return;
    ForEachPair([&](int at, float& first, float& second) {
      const float2 pair = *reinterpret_cast<const float2*>(matrix + at);
      first = pair.x;
      second = pair.y;
    });
  }

  __device__ void Store(float* matrix) {
    ForEachPair([&](int at, float& first, float& second) {
      *reinterpret_cast<float2*>(matrix + at) = {first, second};
    });
  }

  // Its squares have a row for each of the warp's values, and a column for each token.
  __device__ void Take(TileMemory<kDim>& tile, int chunk) {
    const int first = chunk * kChunk;
    const uint32_t queries = SquareAddress(&tile.parts[0][first]),
                   keys = SquareAddress(&tile.parts[1][first]);
    Square missed, read, added;
    uint32_t a[4], b[4];
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      squares_[i].ToOperand(a);
      missed.Add(a, keys + 32 * i);
      read.Add(a, queries + 32 * i);
    }
    LoadMatricesTransposed(b, SquareAddress(&tile.parts[2][first], first_value()));
    missed.ScaleColumns(tile.from_start + first);
    missed.ForEachPair([&](int word, int, int, float& one, float& other) {
      const float2 values = Unpack(b[word]);
      one = values.x - one;
      other = values.y - other;
    });
    missed.ToOperand(a);
    added.Add(a, SquareAddress(tile.triangles[chunk][0]));
    added.ToOperand(a);
    read.ScaleColumns(tile.from_start + first);
    read.Add(a, SquareAddress(tile.triangles[chunk][1]));

    added.ScaleColumns(tile.to_end + first);
    added.ToOperand(a);
    const float decay = tile.from_start[first + kChunk - 1];
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      LoadMatricesTransposed(b, keys + 32 * i);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        for (float& sum : squares_[i].sums[half]) sum *= decay;
        Mma(squares_[i].sums[half], a, b[half], b[half + 2]);
      }
    }

    __syncwarp();
    read.ToOperand(a);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Bf16* to = &tile.parts[2][first + i / 2 * 8 + LaneIndex() / 4]
                            [first_value() + i % 2 * 8 + LaneIndex() % 4 * 2];
      *reinterpret_cast<uint32_t*>(to) = Transposed(a[i]);
    }
  }

 private:
  __device__ static int first_value() { return threadIdx.x / 32 * 16; }

  template <class Body>
  __device__ void ForEachPair(Body body) {
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      squares_[i].ForEachPair([&](int, int row, int column, float& first, float& second) {
        body((first_value() + row) * kDim + 16 * i + column, first, second);
      });
    }
  }

  Square squares_[kDim / 16];
};

// One warp's T (kind 0) or P (kind 1) of a chunk.
template <int kDim>
__device__ void MakeTriangle(TileMemory<kDim>& tile, int chunk, int kind) {
  const int first = chunk * kChunk, lane = LaneIndex();
  const uint32_t left = SquareAddress(&tile.parts[1 - kind][first]),
                 keys = SquareAddress(&tile.parts[1][first]);
  Square products;
#pragma unroll
  for (int i = 0; i < kDim / 16; ++i) {
    uint32_t a[4];
    LoadMatrices(a, left + 32 * i);
    products.Add({a[0], a[2], a[1], a[3]}, keys + 32 * i);
  }
  const float* log_decay = tile.log_decay + first;
  auto& triangle = tile.triangles[chunk][kind];
  auto& system = tile.system[chunk];
  products.ForEachPair([&](int, int row, int column, float& one, float& other) {
    one = column <= row ? one * Exp2(log_decay[row] - log_decay[column]) : 0;
    other = column < row ? other * Exp2(log_decay[row] - log_decay[column + 1]) : 0;
    if (kind == 1) return StorePair(&triangle[row][column], one, other);
    const float beta = tile.beta[first + row];
    *reinterpret_cast<float2*>(&system[row][column]) = {one * beta, other * beta};
  });
  __syncwarp();
  if (kind == 1 || lane >= kChunk) return;

  float solved[kChunk];  // This lane's column of T, by substitution.
#pragma unroll
  for (int row = 0; row < kChunk; ++row) {
    solved[row] = row == lane ? tile.beta[first + lane] : 0;
#pragma unroll
    for (int j = 0; j < row; ++j) solved[row] = fmaf(-system[row][j], solved[j], solved[row]);
  }
#pragma unroll
  for (int row = 0; row < kChunk; ++row) triangle[row][lane] = ToBf16(solved[row]);
}

// The work before and after the products, in which a thread has four channels of a run of tokens.
// Tokens count from the row's first. Those of a tile that are not the row's change nothing.
template <int kDim>
class TileEdges {
 public:
  static constexpr int kThreads = 2 * kDim, kLanes = kDim / 4;
  static constexpr int kScalarTurns = kThreads < kTile ? kTile / kThreads : 1;

  __device__ TileEdges(const RecurrentHead<kDim>& head, const RecurrentRow& row,
                       TileMemory<kDim>& tile)
      : head_(head),
        row_(row),
        tile_(tile),
        decay_bias_(head.b().decay_bias.data()[head.head]),
        decay_log_(head.b().decay_log.data()[head.head]) {
#pragma unroll
    for (int part = 0; part < 3; ++part)
      channels_[part] = Opaque(head.FirstChannel(part) + channel());
    const Bf16* tail = head.Tail(row.from);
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

  // Writes the inputs that a state keeps, once it has taken that many tokens.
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
    for (int turn = 0; turn < kScalarTurns; ++turn) {
      const int index = turn * kThreads + threadIdx.x;
      if (index >= kTile || !Has(start + index)) continue;
      decays_[turn] = head_.Decay(row_.first_token + start + index);
      strengths_[turn] = head_.Strength(row_.first_token + start + index);
    }
  }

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
    for (int turn = 0; turn < kScalarTurns; ++turn) {
      const int index = turn * kThreads + threadIdx.x;
      if (index >= kTile) break;
      const bool has = Has(start + index);
      float sum = has ? kLog2E * LogDecay(ToFloat(decays_[turn]), decay_bias_, decay_log_) : 0;
#pragma unroll
      for (int step = 1; step < kChunk; step *= 2) {
        const float below = __shfl_up_sync(kAllLanes, sum, step, kChunk);
        if (index % kChunk >= step) sum += below;
      }
      tile_.log_decay[index] = sum;
      tile_.from_start[index] = Exp2(sum);
      tile_.to_end[index] = Exp2(__shfl_sync(kAllLanes, sum, kChunk - 1, kChunk) - sum);
      tile_.beta[index] = has ? Sigmoid(ToFloat(strengths_[turn])) : 0;
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const int token = start + run_start() + i;
      if (!Has(token)) continue;
      gates_[i] = *reinterpret_cast<const uint2*>(head_.Gate(row_.first_token + token) + channel());
    }
  }

  // The norm and the gate.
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

  // Copies the output of the last token that a state has taken. The same thread wrote it.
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
  unsigned channels_[3];  // This thread's first, among a token's inputs.
  uint2 inputs_[3][kHistory + kRun], gates_[kRun] = {};
  Bf16 decays_[kScalarTurns] = {}, strengths_[kScalarTurns] = {};
};

template <int kDim>
__global__ void __launch_bounds__(2 * kDim, 1)
    RecurrencePrefillKernel(const __grid_constant__ Recurrence launch) {
  extern __shared__ __align__(16) std::byte shared[];
  auto& tile = *reinterpret_cast<TileMemory<kDim>*>(shared);
  PdlLaunchDependents();
  if (!launch.params.states_readable_early) PdlWait();
  const RecurrentRow row = launch.buffers.rows.data()[launch.params.decode_rows + blockIdx.y];
  const RecurrentHead<kDim> head{launch, static_cast<int>(blockIdx.x)};
  if (row.tokens == 0) return PdlWait();
  if (row.repeats != 0) return head.Repeat(row);
  const bool snapshots = row.snapshot != RecurrentRow::kNoState;

  StateRows<kDim> state(head.Matrix(row.from));
  TileEdges<kDim> edges(head, row, tile);
  PdlWait();
  // The turn before the first only fetches.
#pragma unroll 1
  for (int start = -(row.first_position % kChunk) - kTile; start < row.tokens; start += kTile) {
    const bool works = start + kTile > 0;
    if (works) edges.Prepare(start);
    if (start + kTile < row.tokens) edges.Fetch(start + kTile);
    if (!works) continue;
    const int chunks = min(kChunks, CeilDiv(row.tokens - start, kChunk));
    __syncthreads();
    for (int task = WarpIndex(); task < 2 * kChunks; task += kDim / 16) {
      MakeTriangle(tile, task % kChunks, task / kChunks);
    }
    __syncthreads();
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk) {
      state.Take(tile, chunk);
      if (snapshots && start + (chunk + 1) * kChunk == row.snapshot_tokens) {
        state.Store(head.Matrix(row.snapshot));
      }
    }
    __syncthreads();
    edges.Finish(start);
  }
  state.Store(head.Matrix(row.to));
  edges.StoreHistory(row.to, row.tokens);
  edges.StoreLastOutput(row.to, row.tokens);
  if (!snapshots) return;
  edges.StoreHistory(row.snapshot, row.snapshot_tokens);
  edges.StoreLastOutput(row.snapshot, row.snapshot_tokens);
}

}  // namespace

cudaError_t LaunchRecurrencePrefill(const Queue& queue, const Recurrence& recurrence) {
  const RecurrenceParams& p = recurrence.params;
  return WithRecurrentDim(p.heads.dim, [&]<int kDim>(std::integral_constant<int, kDim>) {
    const Grid grid{dim3(p.heads.value_heads, p.rows - p.decode_rows), 2 * kDim,
                    sizeof(TileMemory<kDim>)};
    return Launch<RecurrencePrefillKernel<kDim>>(queue, grid, recurrence);
  });
}

}  // namespace nibble::cuda
