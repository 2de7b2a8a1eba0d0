// A consumer warpgroup of the wgmma kernel, which multiplies 64 rows of each work tile.
#pragma once

#include "kernels/cuda/matmul/norm_scales.cuh"
#include "kernels/cuda/matmul/sm90/finish.cuh"

namespace nibble::cuda {

template <class Tiles, int kTokenTiles>
class Consumer {
 public:
  __device__ Consumer(const WgmmaLaunch& launch, WgmmaShared<kTokenTiles>& common,
                      std::byte* shared, int warp)
      : launch_(launch),
        common_(common),
        ring_(launch, shared),
        warp_(warp),
        group_(warp / 4),
        table_(SharedAddress(shared) + TableAt(kTokenTiles) + 4 * LaneIndex()) {}

  __device__ __forceinline__ void Run() {
    if (launch_.norm_scales == NormScales::kByConsumers) ComputeScales();
    while (true) {
      ring_.AwaitFull();
      // Only lane 0 will arrive at the empty mbarrier, so only its read is ordered before the
      // producer's next write.
      const WorkTile posted = LaneIndex() == 0 ? ring_.work() : WorkTile{};
      const WorkTile work{Uniform(posted.first_supertile), Uniform(posted.first_token),
                          Uniform(posted.tokens), Uniform(posted.item)};
      const int token_tiles = CeilDiv(work.tokens, 8);
      if (token_tiles == 0) return;
      StartWork(work);
      const Finisher finisher(launch_, common_, group_, work);
      RunWork<kStep>(token_tiles, SegmentRange(launch_.plan, work.item), finisher);
      if (launch_.plan.splits > 1) finisher.Merge();
    }
  }

 private:
  using Finisher = WorkFinisher<kTokenTiles>;

  static constexpr int kConsumersBarrier = 3;
  static constexpr int kStep = TokenTileStep(kTokenTiles);
  // This is the kWidth of the RowEpilogue. The half-SM kernel has registers only for the narrower.
  static constexpr int kRowsEach = kTokenTiles == kHalfSmTokenTiles ? 2 : 4;

  __device__ void ComputeScales() const {
    const Gemm& gemm = launch_.gemm;
    ComputeNormScales<kTokenTiles == kHalfSmTokenTiles ? 2 : 4>(
        gemm, gemm.x_rows(), [](int token) { return token; }, threadIdx.x, 2 * kWarpgroupThreads,
        common_.launch_scales);
    SyncThreadsAt<kConsumersBarrier>(2 * kWarpgroupThreads);
  }

  // Finds this warp's tile, and starts to fetch its factors. The four warps of a consumer must run
  // the same code, so in a crossed matrix one consumer takes the upper tiles and one the lower.
  __device__ __forceinline__ void StartWork(const WorkTile& work) {
    const TiledMatrix& matrix = launch_.gemm.matrix;
    const bool crossed = Tiles::IsCrossed(matrix);
    const int supertile = crossed ? warp_ % 4 : warp_ / 2, second = crossed ? group_ : warp_ % 2;
    tiles_ = Tiles::Row(matrix, work.first_supertile, second);
    tile_ = Tiles::kMixed ? supertile * tiles_.stride + second * (tiles_.stride - tiles_.bytes)
                          : warp_ * Tiles::kTileBytes;
    if constexpr (kHasFp8Inputs<Tiles>) tile_ += supertile * 2 * Tiles::kTileBytes;
    if (!Tiles::HasFactors(matrix) || LaneIndex() >= kTileRows) return;
    const int expert = launch_.gemm.routes.routed == Routed::kGrouped ? work.item : 0;
    const int row_tile =
        2 * min(work.first_supertile + supertile, matrix.row_supertiles() - 1) + second;
    CopyWordAsync(SharedAddress(&common_.factors[warp_][LaneIndex()]),
                  matrix.data + expert * matrix.bytes() + matrix.FactorOffset(row_tile, 0) +
                      LaneIndex() * sizeof(float));
  }

  // Sums an item's segments, with the narrowest wgmma that holds its tokens. Each width has its own
  // accumulators from start to end, because ptxas serializes wgmmas of several widths that share
  // registers.
  template <int kUsed>
  __device__ __forceinline__ void RunWork(int token_tiles, int2 segments,
                                          const Finisher& finisher) {
    if constexpr (kUsed < kTokenTiles) {
      if (token_tiles > kUsed) return RunWork<kUsed + kStep>(token_tiles, segments, finisher);
    }
    if constexpr (kHasFp8Inputs<Tiles>) {
      // Each item of such a plan has one segment.
      float sums[kUsed][4] = {};
      SumSegment(segments.x, sums);
      launch_.plan.splits > 1 ? finisher.StoreSegment(segments.x, sums)
                              : finisher.template Finish<kRowsEach>(sums);
    } else if constexpr (kUsed > kSegmentedTokenTiles) {
      // A plan that is this wide has only one segment.
      float sums[kUsed][4] = {};
      SumSegment(0, sums);
      finisher.template Finish<kRowsEach>(sums);
    } else if constexpr (Tiles::kMixed && kTokenTiles == kHalfSmTokenTiles &&
                         kUsed > kMixedTotalTokenTiles) {
      float sums[kUsed][4] = {};
      SumSegment(segments.x, sums);
      if (RunsBesideAdapters<kTokenTiles>(launch_)) PdlWait();
      launch_.plan.splits > 1 ? finisher.StoreSegment(segments.x, sums)
                              : finisher.template Finish<kRowsEach>(sums);
    } else {
      const bool split = launch_.plan.splits > 1;
      float totals[kUsed][4] = {};
#pragma unroll 1
      do {
        float sums[kUsed][4] = {};
        SumSegment(segments.x, sums);
        if (RunsBesideAdapters<kTokenTiles>(launch_)) PdlWait();
        if (split) {
          finisher.StoreSegment(segments.x, sums);
        } else {
#pragma unroll
          for (int i = 0; i < 4 * kUsed; ++i) totals[i / 4][i % 4] += sums[i / 4][i % 4];
        }
      } while (++segments.x < segments.y);
      if (!split) finisher.template Finish<kRowsEach>(totals);
    }
  }

  template <int kUsed>
  __device__ __forceinline__ void SumSegment(int segment, float (&sums)[kUsed][4]) {
    if constexpr (kHasFp8Inputs<Tiles>) {
      MultiplyInFp8(segment, sums);
    } else {
      Tiles::Choose(tiles_.loop, [&](auto fragment) {
        Multiply<typename decltype(fragment)::type>(segment, sums);
      });
    }
    if (Tiles::HasFactors(launch_.gemm.matrix)) {
      AwaitAllCopies();
      __syncwarp();
      const auto factors = reinterpret_cast<const float2*>(common_.factors[warp_])[LaneIndex() / 4];
#pragma unroll
      for (int i = 0; i < kUsed; ++i) ApplyFactors(factors, sums[i]);
    }
    if (Tiles::IsCrossed(launch_.gemm.matrix)) Uncross(sums);
  }

  // The two consumers trade sums through both their buffers, so that warp w has the rows of the
  // epilogue's tile w. A round takes kAtOnce token tiles, as [token tile][tile][half][lane].
  template <int kUsed>
  __device__ __forceinline__ void Uncross(float (&sums)[kUsed][4]) const {
    constexpr int kAtOnce = 4, kHalf = 32, kTile = 2 * kHalf, kTokenTile = 8 * kTile;
    static_assert(kAtOnce * kTokenTile * sizeof(float2) <= sizeof common_.transposed);
    float2* const buffer = reinterpret_cast<float2*>(common_.transposed) + Opaque(LaneIndex());
    float2* const to = buffer + warp_ % 4 * 2 * kTile + group_ * kHalf;
    const float2* const from = buffer + warp_ * kTile;
    SyncThreadsAt<kConsumersBarrier>(2 * kWarpgroupThreads);
#pragma unroll
    for (int first = 0; first < kUsed; first += kAtOnce) {
#pragma unroll
      for (int i = 0; i < 2 * min(kAtOnce, kUsed - first); ++i) {
        const float* pair = &sums[first + i / 2][i % 2 * 2];
        to[i / 2 * kTokenTile + i % 2 * kTile] = {pair[0], pair[1]};
      }
      SyncThreadsAt<kConsumersBarrier>(2 * kWarpgroupThreads);
#pragma unroll
      for (int i = 0; i < 2 * min(kAtOnce, kUsed - first); ++i) {
        const float2 pair = from[i / 2 * kTokenTile + i % 2 * kHalf];
        sums[first + i / 2][i % 2 * 2] = pair.x;
        sums[first + i / 2][i % 2 * 2 + 1] = pair.y;
      }
      SyncThreadsAt<kConsumersBarrier>(2 * kWarpgroupThreads);
    }
  }

  // Waits for the current stage, and loads this warp's tile from it.
  template <class Fragment>
  __device__ __forceinline__ Fragment AwaitTile() const {
    ring_.AwaitFull();
    return Fragment(ring_.weights() + tile_, tiles_.groups);
  }

  // The inner loop. A step dequantizes a tile, issues its four wgmmas, and loads the next tile's
  // codes while they run. It then waits for them and frees their stage. So one consumer dequantizes
  // while the tensor cores work for the other. No wgmma is in flight at the end of a step, or ptxas
  // would set registers aside for it throughout the kernel.
  template <class Fragment, int kUsed>
  __device__ __forceinline__ void Multiply(int segment, float (&sums)[kUsed][4]) {
    Fragment tile = AwaitTile<Fragment>();
    // `left` counts the matrix's column tiles from the current one on, in all segments.
    int left = launch_.gemm.matrix.column_tiles() - segment;
#pragma unroll 1
    do {
      uint32_t a[4][4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        tile.Dequantize(a[j], j, table_);
        Pin<4>(a[j]);
      }
      // A descriptor counts in units of 16 bytes, so the 16 columns of operand j start at 2 * j.
      BeginWgmmas();
#pragma unroll
      for (int j = 0; j < 4; ++j)
        Wgmma<kUsed>(sums, a[j], WgmmaDescriptor(ring_.lines() / 16 + 2 * j), true);
      CommitWgmmas();
      const Mbarrier used = ring_.empty();
      left -= launch_.plan.segments;
      ring_.Advance(left > 0);  // The last step loads its own tile again, which saves a branch.
      tile = AwaitTile<Fragment>();
      AwaitWgmmasBut<0>();
      ring_.Release(used);
    } while (left > 0);
    ring_.Advance();
    Pin<kUsed>(sums);
  }

  // The inner loop for FP8 inputs. The tiles' bytes are the operands as they are. The tensor cores
  // sum a stage from zero, for a part of the tokens at a time, and that is added to `sums` in fp32
  // while they work on the next part, or for the other consumer.
  template <int kUsed>
  __device__ __forceinline__ void MultiplyInFp8(int segment, float (&sums)[kUsed][4]) {
    // A part has an even number of token tiles. With up to 8, there are registers for two parts.
    constexpr int kParts = kUsed > 16 && kUsed % 8 == 0 ? 4 : 2, kEach = kUsed / kParts;
    constexpr int kAhead = kEach <= 8;
    int left = launch_.x_pitch / kTileColumns - segment;
#pragma unroll 1
    do {
      ring_.AwaitFull();
      uint32_t a[4][4], scales = 0;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        LoadShared<4>(a[j], ring_.weights() + tile_ + 16 * LaneIndex() +
                                j / 2 * 2 * Tiles::kTileBytes + j % 2 * 512);
      }
      if constexpr (Tiles::kGroups > 0)
        LoadShared<1>(&scales,
                      ring_.weights() + tile_ + Tiles::kFormat.code_bytes() + LaneIndex() / 4 * 4);
      scales = ScaledPair(scales, 1 / Fp8Scheme::kUnitScale);
      const float2 scale = Tiles::kGroups > 0 ? Unpack(scales) : float2{1, 1};
      float parts[1 + kAhead][kEach][4];
#pragma unroll
      for (int part = -kAhead; part < kParts; ++part) {
        if (const int next = part + kAhead; next < kParts) {
          BeginWgmmas();
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            Fp8Wgmma<kEach>(
                parts[next & kAhead], a[j],
                WgmmaDescriptor(ring_.lines() / 16 + next * kEach * 8 * 128 / 16 + 2 * j), j > 0);
          }
          CommitWgmmas();
        }
        if (part < 0) continue;
        part + 1 < kParts ? AwaitWgmmasBut<kAhead>() : AwaitWgmmasBut<0>();
        Pin<kEach>(parts[part & kAhead]);
        if (part + 1 == kParts) ring_.Release(ring_.empty());
#pragma unroll
        for (int i = 0; i < 4 * kEach; ++i) {
          float& sum = sums[part * kEach + i / 4][i % 4];
          sum = fmaf(parts[part & kAhead][i / 4][i % 4], i % 4 < 2 ? scale.x : scale.y, sum);
        }
        Pin<kEach>(sums + part * kEach);
      }
      ring_.Advance();
      left -= launch_.plan.segments;
    } while (left > 0);
  }

  const WgmmaLaunch& launch_;
  WgmmaShared<kTokenTiles>& common_;
  StageRing<Tiles, kTokenTiles> ring_;
  const int warp_;
  const int group_;  // This consumer is warpgroup 0 or 1.
  const uint32_t table_;
  TileRow tiles_{};    // This warp's, in the current work tile.
  uint32_t tile_ = 0;  // Their offset within a stage.
};

}  // namespace nibble::cuda
