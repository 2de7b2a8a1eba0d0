// The inner loop of the mma.sync kernel: a cp.async pipeline through a ring of stages in shared
// memory. A stage holds one step of every warp:
//
//     activations   [column warp][token][128 bytes]    a line is one token's 64 columns
//     weights       [warp][supertile]
//
// The 16-byte chunk c of line l lies at position c ^ (l mod 8), so that ldmatrix has no bank
// conflicts.
#pragma once

#include "kernels/cuda/arch/copy_target.cuh"
#include "kernels/cuda/arch/ptx.cuh"
#include "kernels/cuda/matmul/sm80/share.cuh"
#include "kernels/cuda/matmul/tile_reader.cuh"

namespace nibble::cuda {

// One warp's view of the ring. A warp loads its own weights, and shares the activations with the
// other row warps of its segment.
template <class Tiles, int kTokenTiles>
class WarpPipeline {
 public:
  using Sums = float[2][kTokenTiles][4];

  __device__ WarpPipeline(const MmaLaunch& launch, const BlockShare& share, const int* x_rows,
                          std::byte* shared)
      : plan_(launch.plan),
        matrix_(launch.gemm.matrix),
        stages_(Tiles::kMixed ? StagesFor(matrix_.format) : kOwnStages),
        x_pitch_(launch.x_pitch),
        table_(Opaque(SharedAddress(shared) + 4 * LaneIndex())) {
    const TiledMatrix& matrix = launch.gemm.matrix;
    const int warp = WarpIndex(), lane = LaneIndex();
    const int row_warp = warp % plan_.row_warps, column_warp = warp / plan_.row_warps;

    const int first_tile = share.first_segment + column_warp;
    steps_ = CeilDiv(matrix.column_tiles() - first_tile, plan_.segments);
    idles_last_ = share.first_segment + steps_ * plan_.segments < matrix.column_tiles();
    // A warp past the last row repeats that row, and the epilogue ignores it.
    const int supertile = min(share.first_supertile + row_warp, matrix.row_supertiles() - 1);
    const std::byte* const data = matrix.data + share.matrix * matrix.bytes();
    upper_ = Tiles::Row(matrix, supertile, 0);
    lower_ = Tiles::Row(matrix, supertile, 1);
    next_weights_ = data + upper_.offset + first_tile * upper_.stride + 16 * lane;
    if (Tiles::HasFactors(matrix)) {
      for (const int i : {0, 1}) factors_[i] = __ldg(FactorsAt(matrix, data, 2 * supertile + i));
    }
    const int token = 8 * row_warp + lane / 8;
    tokens_left_ = share.tokens - token;
    next_x_ = launch.gemm.x + first_tile * kTileColumns + lane % 8 * 8;
    x_rows_ = x_rows + token;
    if (token < 8 * kTokenTiles) first_x_rows_ = {x_rows_[0], x_rows_[4]};

    const uint32_t ring = SharedAddress(shared) + Tiles::TableBytes(matrix);
    const uint32_t lines = ring + column_warp * plan_.token_lines * 128;
    const int line = kTokenTiles == 1 ? min(lane % 8, share.tokens - 1) : lane / 16 * 8 + lane % 8;
    const int chunk = kTokenTiles == 1 ? lane / 8 : lane / 8 % 2;
    x_store_ = Opaque(lines + token * 128 + ((lane ^ token) & 7) * 16);
    x_load_ = Opaque(lines + line * 128 + (chunk ^ line % 8) * 16);
    supertile_ = Opaque(ring + plan_.column_warps * plan_.token_lines * 128 +
                        warp * (Tiles::kMixed ? plan_.supertile_bytes : upper_.stride));
  }

  // These two fill all stages but one. The first may run before the PDL wait.
  __device__ void StartWeights() {
#pragma unroll 1
    for (int step = 0; step < min(stages_ - 1, steps_); ++step)
      LoadWeights<Tiles::kTileBytes>(step * plan_.stage_bytes);
  }
  __device__ void StartActivations() {
#pragma unroll
    for (int step = 0; step < kMostStages - 1; ++step) {
      if (step == stages_ - 1) break;
      if (step < steps_) LoadActivations(step * plan_.stage_bytes);
      CommitCopies();
    }
  }

  // With one token tile, dequantizing is most of a step. So a mixed kernel then has a whole loop
  // for each format, and otherwise branches for each tile.
  __device__ __forceinline__ void Run(Sums& sums) {
    if constexpr (!Tiles::kMixed) {
      RunWith<typename Tiles::Only>(sums);
    } else if constexpr (kTokenTiles > 1) {
      RunWith<Operands>(sums);
    } else if (matrix_.crossed) {
      RunWith<Operands>(sums);
    } else {
      Tiles::Choose(upper_.loop,
                    [&](auto fragment) { RunWith<typename decltype(fragment)::type>(sums); });
    }
    Finish(sums);
  }

 private:
  static constexpr int kOwnStages = StagesFor(Tiles::kFormat);
  static constexpr int kMostStages = 5;  // StagesFor gives this or one fewer.

  template <class Tile>
  __device__ __forceinline__ void RunWith(Sums& sums) {
    constexpr int kTileBytes = Tile::kWidest.tile_bytes();
    const int last_stage = (stages_ - 1) * plan_.stage_bytes;
    int stage = 0, free_stage = last_stage;
#pragma unroll 1
    for (int left = steps_; left > 0 || idles_last_; --left) {
      stages_ == kMostStages ? AwaitCopiesBut<kMostStages - 2>()
                             : AwaitCopiesBut<kMostStages - 3>();
      if (plan_.row_warps == 1) {
        __syncwarp();
      } else if constexpr (Tiles::kMixed) {
        SyncThreadsAt<0>(blockDim.x);  // The warps of another band are in another loop.
      } else {
        __syncthreads();
      }
      if (left == 0) break;
      const auto refill = [&] {
        if (left >= stages_) {
          LoadWeights<kTileBytes>(free_stage);
          LoadActivations(free_stage);
        }
        CommitCopies();
      };
      if constexpr (std::is_same_v<Tile, Operands>) {
        refill();
        const Operands tiles[2] = {{upper_, supertile_ + stage, table_},
                                   {lower_, supertile_ + stage + upper_.bytes, table_}};
        Multiply(tiles, stage, sums);
      } else {
        const Tile tiles[2] = {{supertile_ + stage, upper_.groups},
                               {supertile_ + stage + upper_.bytes, upper_.groups}};
        refill();
        Multiply(tiles, stage, sums);
      }
      free_stage = stage;
      stage = stage == last_stage ? 0 : stage + plan_.stage_bytes;
    }
  }

  // A tile of a mixed matrix. It is dequantized at once, so that only that depends on its format.
  struct Operands {
    static constexpr TileFormat kWidest = Tiles::kFormat;
    uint32_t all[4][4];

    __device__ __forceinline__ Operands(const TileRow& row, uint32_t address, uint32_t table) {
      Tiles::Choose(row.loop, [&](auto fragment) {
        const typename decltype(fragment)::type tile(address, row.groups);
#pragma unroll
        for (int j = 0; j < 4; ++j) tile.Dequantize(all[j], j, table);
      });
    }
    __device__ __forceinline__ void Dequantize(uint32_t (&a)[4], int j, uint32_t) const {
#pragma unroll
      for (int i = 0; i < 4; ++i) a[i] = all[j][i];
    }
  };

  __device__ __forceinline__ void Finish(Sums& sums) const {
    if (Tiles::HasFactors(matrix_)) {
#pragma unroll
      for (int i = 0; i < 2 * kTokenTiles; ++i) ApplyFactors(factors_[i % 2], sums[i % 2][i / 2]);
    }
    if (!Tiles::IsCrossed(matrix_)) return;
#pragma unroll
    for (int i = 0; i < 2 * kTokenTiles; ++i) {
      const float lower_of_first = sums[0][i / 2][2 + i % 2];
      sums[0][i / 2][2 + i % 2] = sums[1][i / 2][i % 2];
      sums[1][i / 2][i % 2] = lower_of_first;
    }
  }

  template <int kMostTileBytes>
  __device__ void LoadWeights(int stage) {
    const uint32_t to = CopyTarget(supertile_ + stage + 16 * LaneIndex());
#pragma unroll
    for (int at = 0; at < 2 * kMostTileBytes; at += 512) {
      if (Tiles::kMixed && at == 2560 && upper_.stride <= at) break;
      if ((!Tiles::kMixed && at + 512 <= upper_.stride) || at + 16 * LaneIndex() < upper_.stride) {
        CopyAsync<kTokenTiles <= 4 ? Reuse::kNone : Reuse::kLikely>(to + at, next_weights_ + at);
      }
    }
    next_weights_ += plan_.segments * upper_.stride;
  }

  // The row warps take the token tiles in turn. A lane copies one 16-byte chunk of each of two
  // tokens, which are four apart.
  __device__ void LoadActivations(int stage) {
    const auto copy = [&](int skipped, int2 rows) {
      const uint32_t to = x_store_ + stage + skipped * 128;
      if (skipped < tokens_left_) CopyAsync(to, next_x_ + int64_t{rows.x} * x_pitch_);
      if (skipped + 4 < tokens_left_) {
        CopyAsync((to ^ 64) + 4 * 128, next_x_ + int64_t{rows.y} * x_pitch_);
      }
    };
    copy(0, first_x_rows_);
    if constexpr (kTokenTiles > 1) {
#pragma unroll 1
      for (int i = 8 * plan_.row_warps; i < tokens_left_; i += 8 * plan_.row_warps) {
        copy(i, {x_rows_[i], x_rows_[i + 4]});
      }
    }
    next_x_ += plan_.segments * kTileColumns;
  }

  // Lines past the last token hold anything, which reaches only sums that nobody reads.
  template <class Tile>
  __device__ void Multiply(const Tile (&tiles)[2], int stage, Sums& sums) const {
    uint32_t b[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      uint32_t a[2][4];
      tiles[0].Dequantize(a[0], j, table_);
      tiles[1].Dequantize(a[1], j, table_);
#pragma unroll
      for (int token_tile = 0; token_tile < kTokenTiles; ++token_tile) {
        // One ldmatrix brings the operands of two token tiles or, if there is only one, of two
        // values of j.
        const int second = (kTokenTiles == 1 ? j : token_tile) % 2;
        if (!second) LoadMatrices(b, ((x_load_ + stage) ^ 32 * j) + token_tile * 8 * 128);
        Mma(sums[0][token_tile], a[0], b[2 * second], b[2 * second + 1]);
        Mma(sums[1][token_tile], a[1], b[2 * second], b[2 * second + 1]);
      }
    }
  }

  const MmaPlan& plan_;
  const TiledMatrix& matrix_;
  const int stages_;
  TileRow upper_, lower_;  // The tiles of this warp's supertile.
  float2 factors_[2] = {};
  const int x_pitch_;
  const uint32_t table_;
  int steps_;
  // Whether the first column warp has one more step, whose barrier this warp must join.
  bool idles_last_;
  // These count from the first token that this lane copies.
  int tokens_left_;
  const int* x_rows_;
  int2 first_x_rows_{};
  const std::byte* next_weights_;
  const Bf16* next_x_;
  uint32_t x_store_, x_load_, supertile_;  // These are addresses in stage 0.
};

}  // namespace nibble::cuda
