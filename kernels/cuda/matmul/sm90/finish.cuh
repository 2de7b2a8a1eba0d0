// The end of a work tile in the wgmma kernel: from a consumer's accumulators to the epilogue.
//
// wgmma leaves the sums by row. Lane 4g + t of a warp has, for token tile n of the warp's 16 rows:
//
//                  token 8n + 2t    token 8n + 2t + 1
//     row g         sums[n][0]         sums[n][1]
//     row g + 8     sums[n][2]         sums[n][3]
//
// The output is by token, so the sums must be transposed. There are four ways out:
//
// - StoreLines does a simple epilogue in place, and transposes its bf16 results with stmatrix.
// - AddLines does the same for the residual stream, whose old values it transposes the other way.
// - FinishRows transposes the fp32 sums through shared memory, and then runs any epilogue.
// - Under split-K, StoreSegment writes the sums to scratch memory, and Merge reads them back by
//   token.
#pragma once

#include "kernels/cuda/matmul/epilogue.cuh"
#include "kernels/cuda/matmul/sm90/residual_chunks.cuh"
#include "kernels/cuda/matmul/sm90/ring.cuh"

namespace nibble::cuda {

// Finishes one consumer's 64 rows of a work tile. The two consumers of a block do not wait for each
// other here, so one can multiply while the other finishes.
template <int kTokenTiles>
class WorkFinisher {
 public:
  // The constructor runs before the multiplication. It starts to gather the work tile's norm
  // scales, and prefetches the epilogue's operands.
  __device__ WorkFinisher(const WgmmaLaunch& launch, WgmmaShared<kTokenTiles>& common, int group,
                          const WorkTile& work)
      : launch_(launch), gemm_(launch.gemm), common_(common), group_(group), work_(work) {
    const bool gathers = gemm_.routes.routed == Routed::kGrouped && gemm_.routes.x_by_token;
    constexpr int kEach = 8 * kWholeSmTokenTiles / kWarpgroupThreads;
    int rows[kEach];
#pragma unroll
    for (int n = 0; n < kEach; ++n) {
      const int i = thread() + n * kWarpgroupThreads, token = work.first_token + i;
      rows[n] = gathers && i < work.tokens ? __ldcg(gemm_.routes.sources + token) : token;
    }
#pragma unroll
    for (int n = 0; n < kEach; ++n) {
      const int i = thread() + n * kWarpgroupThreads;
      if (i >= work.tokens) break;
      FourRowEpilogue::PrefetchOperands(gemm_, first_row(), work.first_token + i);
      float* scale = &common.work_scales[group][i];
      if (launch.norm_scales == NormScales::kByEarlierKernel) {
        CopyWordAsync(SharedAddress(scale), launch.earlier_scales + rows[n]);
      } else {
        *scale = launch.norm_scales == NormScales::kByConsumers ? common.launch_scales[rows[n]] : 1;
      }
    }
    if (launch.stores_lines && gemm_.epilogue.bias != nullptr) PrefetchToL2(UpperBias());
  }

  // Finishes a work tile that is not split.
  template <int kWidth, int kUsed>
  __device__ __forceinline__ void Finish(const float (&sums)[kUsed][4]) const {
    AwaitScales();
    if (!launch_.stores_lines) return FinishRows<kWidth>(sums);
    if constexpr (kTokenTiles != kHalfSmTokenTiles) {
      if (gemm_.epilogue.kind == Epilogue::Kind::kResidual) return AddLines(sums);
    }
    gemm_.epilogue.kind == Epilogue::Kind::kGated ? StoreLines<true>(sums)
                                                  : StoreLines<false>(sums);
  }

  // Stores what FinishRows would, several times faster, for the epilogues that CanStoreLines lists.
  // Each round takes kAtOnce token tiles. It computes the results in the accumulators' layout,
  // transposes them into a line for each token, and copies the lines out in chunks of 16 bytes.
  template <bool kGated, int kUsed>
  __device__ __forceinline__ void StoreLines(const float (&sums)[kUsed][4]) const {
    constexpr int kChunks = kGated ? 4 : 8, kPitch = 16 * (kChunks + 1), kAtOnce = 8;
    constexpr int kEach = kGated ? 4 : 2;  // One stmatrix takes this many token tiles.
    const int thread = this->thread(), lane = thread % 32;
    const float2 bias = LoadBias();
    const uint32_t lines = SharedAddress(common_.transposed[group_]);
    const uint32_t to =
        kGated ? lines + lane * kPitch + thread / 32 * 16
               : lines + (lane / 16 * 8 + lane % 8) * kPitch + thread / 32 * 32 + lane / 8 % 2 * 16;
    const int width = gemm_.matrix.rows >> kGated,
              column = (first_row() >> kGated) + thread % kChunks * 8;
    const int first_line = thread / kChunks,
              lines_left = column < width ? work_.tokens - first_line : 0;
    Bf16* y = static_cast<Bf16*>(gemm_.epilogue.y) +
              static_cast<size_t>(work_.first_token + first_line) * width + column;
    const auto* scales = reinterpret_cast<const float2*>(common_.work_scales[group_]) + lane % 4;
    Sync();
#pragma unroll
    for (int first = 0; first < kUsed; first += kAtOnce) {
#pragma unroll
      for (int token_tile = first; token_tile < min(first + kAtOnce, kUsed); token_tile += kEach) {
        uint32_t matrices[4] = {};
#pragma unroll
        for (int i = 0; i < min(kEach, kUsed - token_tile); ++i) {
          const float2 scale = scales[4 * (token_tile + i)];
          const auto at = [&](int j) {
            return fmaf(sums[token_tile + i][j], j % 2 ? scale.y : scale.x,
                        j < 2 ? bias.x : bias.y);
          };
          if constexpr (kGated) {
            const GateFormula& gate = gemm_.epilogue.gate;
            matrices[i] = Pack(Activate(gate, at(0), at(2)), Activate(gate, at(1), at(3)));
          } else {
            matrices[2 * i] = Pack(at(0), at(1));
            matrices[2 * i + 1] = Pack(at(2), at(3));
          }
        }
        StoreMatricesTransposed(to + (token_tile - first) * 8 * kPitch, matrices);
      }
      Sync();
#pragma unroll
      for (int line = 0; line < 8 * min(kAtOnce, kUsed - first);
           line += kWarpgroupThreads / kChunks) {
        Values<uint32_t, 4> chunk;
        LoadShared<4>(chunk.items, lines + (first_line + line) * kPitch + thread % kChunks * 16);
        if (8 * first + line < lines_left)
          *reinterpret_cast<Values<uint32_t, 4>*>(y + (8 * first + line) * width) = chunk;
      }
      Sync();
    }
  }

  // A round puts the residual stream's lines where StoreLines would put its results, and replaces
  // them by the new values. The next round's lines are on their way meanwhile.
  template <int kUsed>
  __device__ __forceinline__ void AddLines(const float (&sums)[kUsed][4]) const {
    constexpr int kChunks = 8, kPitch = 16 * (kChunks + 1), kAtOnce = 8,
                  kStride = kWarpgroupThreads / kChunks;
    const int thread = this->thread(), lane = thread % 32;
    const uint32_t lines = SharedAddress(common_.transposed[group_]);
    const uint32_t square =
        lines + (lane / 16 * 8 + lane % 8) * kPitch + thread / 32 * 32 + lane / 8 % 2 * 16;
    const uint32_t own = lines + thread / kChunks * kPitch + thread % kChunks * 16;
    const int column = first_row() + thread % kChunks * 8;
    const int lines_left = column < gemm_.matrix.rows ? work_.tokens - thread / kChunks : 0;
    const ResidualChunks chunks(gemm_, work_.first_token + thread / kChunks,
                                min(column, gemm_.matrix.rows - 8));
    const auto* scales = reinterpret_cast<const float2*>(common_.work_scales[group_]) + lane % 4;
    const float2 bias = LoadBias();
    uint4 old[8 * kAtOnce / kStride];
    const auto for_each_line = [&](int first, auto body) {
#pragma unroll
      for (int i = 0; i < 8 * min(kAtOnce, kUsed - first) / kStride; ++i) {
        body(i, 8 * first + i * kStride, own + i * kStride * kPitch);
      }
    };
    const auto fetch = [&](int i, int line, uint32_t) {
      old[i] = line < lines_left ? chunks.Load(line) : uint4{};
    };
    for_each_line(0, fetch);
#pragma unroll
    for (int first = 0; first < kUsed; first += kAtOnce) {
      for_each_line(first, [&](int i, int, uint32_t address) { StoreShared(address, old[i]); });
      Sync();
      for_each_line(first + kAtOnce, fetch);
#pragma unroll
      for (int token_tile = first; token_tile < min(first + kAtOnce, kUsed); token_tile += 2) {
        uint32_t matrices[4];
        LoadMatricesTransposed(matrices, square + (token_tile - first) * 8 * kPitch);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float2 scale = scales[4 * (token_tile + i / 2)], before = Unpack(matrices[i]);
          const float* pair = &sums[token_tile + i / 2][i % 2 * 2];
          const float own_bias = i % 2 ? bias.y : bias.x;
          matrices[i] = Pack(before.x + fmaf(pair[0], scale.x, own_bias),
                             before.y + fmaf(pair[1], scale.y, own_bias));
        }
        StoreMatricesTransposed(square + (token_tile - first) * 8 * kPitch, matrices);
      }
      Sync();
      for_each_line(first, [&](int, int line, uint32_t address) {
        Values<uint32_t, 4> chunk;
        LoadShared<4>(chunk.items, address);
        chunks.StoreIf(line < lines_left, line, chunk);
      });
    }
  }

  // Each round transposes kTransposedTokens tokens. Then a thread takes the rows of a
  // RowEpilogue<kWidth>, for one token in each pass.
  template <int kWidth, int kUsed>
  __device__ __forceinline__ void FinishRows(const float (&sums)[kUsed][4]) const {
    using Rows = RowEpilogue<kWidth>;
    constexpr int kPasses = 8 / kWidth, kPassTokens = kTransposedTokens / kPasses;
#pragma unroll 1
    for (int first = 0; first < work_.tokens; first += kTransposedTokens) {
      const int tile = thread() / kPasses % 4, row = thread() % kPasses * kWidth;
      int token = first + thread() / (4 * kPasses);
      const Rows rows(gemm_, first_row() + tile * kTileRows + row, matrix());
      typename Rows::Operands operands[kPasses];
#pragma unroll
      for (int i = 0; i < kPasses; ++i) {
        operands[i] = rows.Fetch(work_.first_token + token + i * kPassTokens);
      }
      Transpose(first, sums);
      Sync();
#pragma unroll 1
      for (int pass = 0; pass < kPasses && first + pass * kPassTokens < work_.tokens;
           ++pass, token += kPassTokens) {
        const float* from = TransposedAt(token - first, tile) + row;
        typename Rows::Sums values;
        for (const int half : {0, 1}) {
          reinterpret_cast<Values<float, kWidth>&>(values[half * kWidth]) =
              *reinterpret_cast<const Values<float, kWidth>*>(from + 8 * half);
        }
        rows.FinishIf(token < work_.tokens, work_.first_token + token, values,
                      common_.work_scales[group_][token], operands[0]);
#pragma unroll
        for (int i = 1; i < kPasses; ++i) operands[i - 1] = operands[i];
      }
      Sync();
    }
  }

  // Writes one segment's sums of a split work tile to scratch memory, as [token tile][warp][t][g]
  // float4.
  template <int kUsed>
  __device__ void StoreSegment(int segment, const float (&sums)[kUsed][4]) const {
    // Rows g and g + 1 of a pair of tokens become neighbours, which Merge loads together.
    float4* to = Segment(segment) + thread() / 32 * 32 + thread() % 4 * 8 + thread() % 32 / 4;
#pragma unroll
    for (int i = 0; i < kUsed; ++i) {
      if (8 * i >= work_.tokens) break;
      to[i * kWarpgroupThreads] = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
    }
  }

  // The splits wait for each other, and then each adds up all the segments, from left to right, for
  // its share of the tokens, and finishes those. The plan makes sure that the GPU holds the whole
  // grid at once, so the wait ends.
  __device__ void Merge() const {
    const WgmmaPlan& plan = launch_.plan;
    const auto [first, end] = TokenTilesToFinish(plan, work_);
    const int within = thread() % 64, token_in_tile = within / 4 % 4 * 2;
    const FourRowEpilogue rows(gemm_, first_row() + within / 16 * kTileRows + within % 4 * 2);
    unsigned* counter = launch_.arrivals + work_.item / plan.splits * 2 + group_;
    Sync();
    // Uniform gives every lane the value of lane 0, so the consumer's whole first warp goes in.
    if (Uniform(thread()) == 0) MeetBlocks(counter, plan.splits);
    AwaitScales();
    Sync();
#pragma unroll 1
    for (int token_tile = first + Uniform(thread() / 64); token_tile < end; token_tile += 2) {
      const int token = 8 * token_tile + token_in_tile;
      const FourRowEpilogue::Operands operands[] = {rows.Fetch(work_.first_token + token),
                                                    rows.Fetch(work_.first_token + token + 1)};
      // `upper` is sums[n] of an even row g, as this file's opening draws it, and `lower` of g + 1.
      float4 upper{}, lower{};
#pragma unroll 4
      for (int segment = 0; segment < plan.segments; ++segment) {
        const float4* from = Segment(segment) + token_tile * kWarpgroupThreads + 2 * within;
        upper = AddWeighted(upper, 1, __ldcg(from));
        lower = AddWeighted(lower, 1, __ldcg(from + 1));
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        rows.FinishIf(token + i < work_.tokens, work_.first_token + token + i,
                      i == 0 ? FourRowEpilogue::Sums{upper.x, lower.x, upper.z, lower.z}
                             : FourRowEpilogue::Sums{upper.y, lower.y, upper.w, lower.w},
                      common_.work_scales[group_][token + i], operands[i]);
      }
    }
    Sync();
  }

 private:
  // These two are read anew each time. Otherwise what derives from them would hold registers all
  // through the inner loop.
  __device__ static int thread() { return Opaque(threadIdx.x) % kWarpgroupThreads; }
  __device__ int first_row() const {
    return Opaque(work_.first_supertile) * kSupertileRows + group_ * kWorkRows / 2;
  }
  __device__ int matrix() const { return gemm_.routes.routed == Routed::kGrouped ? work_.item : 0; }
  // Returns where the bias of this thread's row g is. Rows past the matrix get its last tile's.
  __device__ const float* UpperBias() const {
    const int tile_row =
        min(first_row() + thread() / 32 * kTileRows, gemm_.matrix.rows - kTileRows);
    return gemm_.epilogue.bias + matrix() * gemm_.matrix.rows + tile_row + thread() % 32 / 4;
  }
  // Returns the biases of rows g and g + 8, in a matrix of whole tiles.
  __device__ float2 LoadBias() const {
    if (gemm_.epilogue.bias == nullptr) return {};
    const float* upper = UpperBias();
    return {upper[0], upper[8]};
  }
  // This is a named barrier for one consumer's threads.
  __device__ void Sync() const {
    group_ == 0 ? SyncThreadsAt<1>(kWarpgroupThreads) : SyncThreadsAt<2>(kWarpgroupThreads);
  }
  // Completes this thread's part of work_scales. A Sync must follow.
  __device__ void AwaitScales() const {
    if (launch_.norm_scales != NormScales::kByProducer) return AwaitAllCopies();
    Mbarrier{SharedAddress(&common_.scales_are_ready)}.Wait(0);
    if (thread() < work_.tokens) {
      common_.work_scales[group_][thread()] = common_.launch_scales[work_.first_token + thread()];
    }
  }
  // Row tiles 2 and 3 are shifted, so that neither the writes nor the reads have bank conflicts.
  __device__ float* TransposedAt(int token, int tile) const {
    return common_.transposed[group_] + token * kTransposedPitch + 16 * tile + tile / 2 * 8;
  }
  // Writes the sums of kTransposedTokens tokens, from `first` on, to TransposedAt().
  template <int kUsed>
  __device__ __forceinline__ void Transpose(int first, const float (&sums)[kUsed][4]) const {
    const uint32_t to =
        SharedAddress(TransposedAt(thread() % 4 * 2, thread() / 32) + thread() % 32 / 4);
#pragma unroll
    for (int token_tile = 0; token_tile < kUsed; ++token_tile) {
      if (first != 8 * token_tile / kTransposedTokens * kTransposedTokens) continue;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int token = 8 * token_tile % kTransposedTokens + i % 2;
        StoreShared(to + 4 * (token * kTransposedPitch + i / 2 * 8), sums[token_tile][i]);
      }
    }
  }
  // Returns where this consumer's sums of one segment of the work tile lie in scratch memory.
  __device__ float4* Segment(int segment) const {
    const WgmmaPlan& plan = launch_.plan;
    const int index = (work_.item / plan.splits * 2 + group_) * plan.segments + segment;
    return launch_.split_sums + index * plan.token_tiles * kWarpgroupThreads;
  }

  const WgmmaLaunch& launch_;
  const Gemm& gemm_;
  WgmmaShared<kTokenTiles>& common_;
  const int group_;
  const WorkTile work_;
};

}  // namespace nibble::cuda
