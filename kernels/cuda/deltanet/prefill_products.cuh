// The matrix products of the DeltaNet prefill kernel, on mma.sync. prefill.cu has their formulas.
#pragma once

#include "kernels/cuda/arch/mailbox.cuh"
#include "kernels/cuda/deltanet/prefill_tile.cuh"

namespace nibble::cuda {

// This lane's address for loading a 16 x 16 square with LoadMatrices. Its four 8 x 8 matrices come
// in the order top left, top right, bottom left, bottom right.
template <int kPitch>
__device__ uint32_t SquareAddress(const Bf16 (*rows)[kPitch], int column = 0) {
  const int lane = LaneIndex();
  return SharedAddress(&rows[lane / 16 * 8 + lane % 8][column + lane / 8 % 2 * 8]);
}

// A warp's 16 x 16 square of fp32 sums, as two MMA accumulators side by side.
struct Square {
  float sums[2][4] = {};

  // Adds a times the transpose of the square at that address.
  __device__ void Add(const uint32_t (&a)[4], uint32_t address) {
    uint32_t b[4];
    LoadMatrices(b, address);
    Mma(sums[0], a, b[0], b[1]);
    Mma(sums[1], a, b[2], b[3]);
  }
  // Rounds the square to bf16, as an MMA's A operand.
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
  // A null pointer gives a matrix of zeros.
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

  // These hand S from one block to another, each thread's share to the same thread there.
  __device__ void Send(float4* boxes) const {
#pragma unroll
    for (int i = 0; i < kDim / 8; ++i) {
      const float* sums = squares_[i / 2].sums[i % 2];
      Post(boxes + i * 2 * kDim + threadIdx.x, {sums[0], sums[1], sums[2], sums[3]});
    }
  }
  __device__ void Receive(float4* boxes) {
    float4 mail[kDim / 8];
    Collect(
        mail, [](int) { return true; }, [&](int i) { return boxes + i * 2 * kDim + threadIdx.x; });
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kDim / 8; ++i) {
      float* sums = squares_[i / 2].sums[i % 2];
      sums[0] = mail[i].x;
      sums[1] = mail[i].y;
      sums[2] = mail[i].z;
      sums[3] = mail[i].w;
    }
  }

  // Advances S over a chunk, and overwrites the chunk's v with `read`. The three local squares have
  // a row for each of the warp's values, and a column for each token.
  __device__ void Update(TileMemory<kDim>& tile, int chunk) {
    const int first = chunk * kChunk;
    const uint32_t queries = SquareAddress(&tile.parts[0][first]),
                   keys = SquareAddress(&tile.parts[1][first]);
    Square error, read, u;
    uint32_t a[4], b[4];
    // S k and S q.
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      squares_[i].ToOperand(a);
      error.Add(a, keys + 32 * i);
      read.Add(a, queries + 32 * i);
    }
    // error = v - d S k, from which T gives u, and P then completes `read`.
    LoadMatricesTransposed(b, SquareAddress(&tile.parts[2][first], first_value()));
    error.ScaleColumns(tile.from_start + first);
    error.ForEachPair([&](int word, int, int, float& one, float& other) {
      const float2 values = Unpack(b[word]);
      one = values.x - one;
      other = values.y - other;
    });
    error.ToOperand(a);
    u.Add(a, SquareAddress(tile.triangles[chunk][0]));
    u.ToOperand(a);
    read.ScaleColumns(tile.from_start + first);
    read.Add(a, SquareAddress(tile.triangles[chunk][1]));

    // S = d S + the outer products of the decayed u with k.
    u.ScaleColumns(tile.to_end + first);
    u.ToOperand(a);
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

// One warp computes a chunk's T (kind 0) or P (kind 1).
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

  float solved[kChunk];  // Each lane finds one column of T, by forward substitution.
#pragma unroll
  for (int row = 0; row < kChunk; ++row) {
    solved[row] = row == lane ? tile.beta[first + lane] : 0;
#pragma unroll
    for (int j = 0; j < row; ++j) solved[row] = fmaf(-system[row][j], solved[j], solved[row]);
  }
#pragma unroll
  for (int row = 0; row < kChunk; ++row) triangle[row][lane] = ToBf16(solved[row]);
}

}  // namespace nibble::cuda
