// The end of a piece of the wgmma kernel: from a warpgroup's sums to the epilogue.
#pragma once

#include "kernels/cuda/matmul/gemm_epilogue.cuh"
#include "kernels/cuda/matmul/sm90/qmm_ring.cuh"

namespace nibble::cuda {

// One warpgroup's 64 rows of a piece. The two groups of a block never wait for each other, so one
// multiplies while the other is here.
class PieceFinisher {
 public:
  // `scales` has the norm's, for each row of x, if this block has worked them out.
  __device__ PieceFinisher(const QmmLaunch& launch, QmmShared& common, int group,
                           const Piece& piece, const float* scales)
      : launch_(launch), gemm_(launch.gemm), common_(common), group_(group), piece_(piece) {
    const bool gathers = gemm_.routes.routed == Routed::kGrouped && gemm_.routes.x_by_token;
    constexpr int kEach = 8 * kWideOctets / kWarpgroupThreads;
    int rows[kEach];
#pragma unroll
    for (int n = 0; n < kEach; ++n) {
      const int i = thread() + n * kWarpgroupThreads, token = piece.first_token + i;
      rows[n] = gathers && i < piece.tokens ? __ldcg(gemm_.routes.sources + token) : token;
    }
#pragma unroll
    for (int n = 0; n < kEach; ++n) {
      const int i = thread() + n * kWarpgroupThreads;
      if (i >= piece.tokens) break;
      RowQuartet::PrefetchOperands(gemm_, first_row(), piece.first_token + i);
      float* scale = &common.piece_scales[group][i];
      if (launch.norm_scales != nullptr) {  // The products need not wait for these.
        CopyWordAsync(SharedAddress(scale), launch.norm_scales + rows[n]);
      } else {
        *scale = scales == nullptr ? 1 : scales[rows[n]];
      }
    }
  }

  // For a piece that is not split.
  template <int kWidth, int kOctets>
  __device__ __forceinline__ void Finish(const float (&sums)[kOctets][4]) const {
    AwaitScales();
    if (!launch_.stores_lines) return FinishRows<kWidth>(sums);
    gemm_.epilogue.kind == Epilogue::Kind::kGated ? StoreLines<true>(sums)
                                                  : StoreLines<false>(sums);
  }

  // What FinishRows would store as bf16 or gated by SiLU, several times faster. The values are
  // worked out where the sums are, and only then turned into a line for each token.
  template <bool kGated, int kOctets>
  __device__ __forceinline__ void StoreLines(const float (&sums)[kOctets][4]) const {
    constexpr int kChunks = kGated ? 4 : 8, kPitch = 16 * (kChunks + 1), kAtOnce = 8;
    constexpr int kEach = kGated ? 4 : 2;  // Octets in a store of four matrices.
    const int thread = this->thread(), lane = thread % 32;
    const uint32_t lines = SharedAddress(common_.turned[group_]);
    const uint32_t to =
        kGated ? lines + lane * kPitch + thread / 32 * 16
               : lines + (lane / 16 * 8 + lane % 8) * kPitch + thread / 32 * 32 + lane / 8 % 2 * 16;
    const int width = gemm_.matrix.rows >> kGated,
              column = (first_row() >> kGated) + thread % kChunks * 8;
    const int first_line = thread / kChunks,
              lines_left = column < width ? piece_.tokens - first_line : 0;
    Bf16* y = static_cast<Bf16*>(gemm_.epilogue.y) +
              static_cast<size_t>(piece_.first_token + first_line) * width + column;
    const auto* scales = reinterpret_cast<const float2*>(common_.piece_scales[group_]) + lane % 4;
    Sync();
#pragma unroll
    for (int first = 0; first < kOctets; first += kAtOnce) {
#pragma unroll
      for (int octet = first; octet < min(first + kAtOnce, kOctets); octet += kEach) {
        uint32_t matrices[4] = {};
#pragma unroll
        for (int i = 0; i < min(kEach, kOctets - octet); ++i) {
          const float2 scale = scales[4 * (octet + i)];
          const auto at = [&](int j) {
            return fmaf(sums[octet + i][j], j % 2 ? scale.y : scale.x, 0);
          };
          if constexpr (kGated) {
            matrices[i] = Pack(Silu(at(0)) * at(2), Silu(at(1)) * at(3));
          } else {
            matrices[2 * i] = Pack(at(0), at(1));
            matrices[2 * i + 1] = Pack(at(2), at(3));
          }
        }
        StoreMatricesTransposed(to + (octet - first) * 8 * kPitch, matrices);
      }
      Sync();
#pragma unroll
      for (int line = 0; line < 8 * min(kAtOnce, kOctets - first);
           line += kWarpgroupThreads / kChunks) {
        Values<uint32_t, 4> chunk;
        LoadShared<4>(chunk.items, lines + (first_line + line) * kPitch + thread % kChunks * 16);
        if (8 * first + line < lines_left)
          *reinterpret_cast<Values<uint32_t, 4>*>(y + (8 * first + line) * width) = chunk;
      }
      Sync();
    }
  }

  // A thread takes TileRows<kWidth> of one token at a time.
  template <int kWidth, int kOctets>
  __device__ __forceinline__ void FinishRows(const float (&sums)[kOctets][4]) const {
    using Rows = TileRows<kWidth>;
    constexpr int kPasses = 8 / kWidth, kPassTokens = kTurnedTokens / kPasses;
#pragma unroll 1
    for (int first = 0; first < piece_.tokens; first += kTurnedTokens) {
      const int tile = thread() / kPasses % 4, row = thread() % kPasses * kWidth;
      int token = first + thread() / (4 * kPasses);
      const Rows rows(gemm_, first_row() + tile * kTileRows + row);
      typename Rows::Operands operands[kPasses];
#pragma unroll
      for (int i = 0; i < kPasses; ++i) {
        operands[i] = rows.Fetch(piece_.first_token + token + i * kPassTokens);
      }
      Turn(first, sums);
      Sync();
#pragma unroll 1
      for (int pass = 0; pass < kPasses && first + pass * kPassTokens < piece_.tokens;
           ++pass, token += kPassTokens) {
        const float* from = Turned(token - first, tile) + row;
        typename Rows::Sums values;
        for (const int half : {0, 1}) {
          reinterpret_cast<Values<float, kWidth>&>(values[half * kWidth]) =
              *reinterpret_cast<const Values<float, kWidth>*>(from + 8 * half);
        }
        rows.FinishIf(token < piece_.tokens, piece_.first_token + token, values,
                      common_.piece_scales[group_][token], operands[0]);
#pragma unroll
        for (int i = 1; i < kPasses; ++i) operands[i - 1] = operands[i];
      }
      Sync();
    }
  }

  // For a piece that is: each segment's sums go to scratch memory.
  template <int kOctets>
  __device__ void StoreSegment(int segment, const float (&sums)[kOctets][4]) const {
    // Rows g and g + 1 of a pair of tokens become neighbours.
    float4* to = Segment(segment) + thread() / 32 * 32 + thread() % 4 * 8 + thread() % 32 / 4;
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      if (8 * i >= piece_.tokens) break;
      to[i * kWarpgroupThreads] = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
    }
  }

  // The splits wait for each other, and then each adds up and finishes its share of the tokens.
  // They are neighbours in a grid that the GPU holds all at once, so each of them gets to run.
  __device__ void Merge() const {
    const GemmPlan& plan = launch_.plan;
    const auto [first, end] = OctetsToFinish(plan, piece_);
    const int within = thread() % 64, token_in_octet = within / 4 % 4 * 2;
    const RowQuartet rows(gemm_, first_row() + within / 16 * kTileRows + within % 4 * 2);
    unsigned* counter = launch_.arrivals + piece_.item / plan.splits * 2 + group_;
    Sync();
    if (Uniform(thread()) == 0) MeetBlocks(counter, plan.splits);
    AwaitScales();
    Sync();
#pragma unroll 1
    for (int octet = first + Uniform(thread() / 64); octet < end; octet += 2) {
      const int token = 8 * octet + token_in_octet;
      const RowQuartet::Operands operands[] = {rows.Fetch(piece_.first_token + token),
                                               rows.Fetch(piece_.first_token + token + 1)};
      float4 upper{}, lower{};
#pragma unroll 4
      for (int segment = 0; segment < plan.segments; ++segment) {
        const float4* from = Segment(segment) + octet * kWarpgroupThreads + 2 * within;
        upper = AddWeighted(upper, 1, __ldcg(from));
        lower = AddWeighted(lower, 1, __ldcg(from + 1));
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        rows.FinishIf(token + i < piece_.tokens, piece_.first_token + token + i,
                      i == 0 ? RowQuartet::Sums{upper.x, lower.x, upper.z, lower.z}
                             : RowQuartet::Sums{upper.y, lower.y, upper.w, lower.w},
                      common_.piece_scales[group_][token + i], operands[i]);
      }
    }
    Sync();
  }

 private:
  // Read anew each time, or what derives from it would hold registers all through the products.
  __device__ static int thread() { return Opaque(threadIdx.x) % kWarpgroupThreads; }
  __device__ int first_row() const {
    return Opaque(piece_.first_unit) * kUnitRows + group_ * kQmmRows / 2;
  }
  __device__ void Sync() const {
    group_ == 0 ? SyncThreadsAt<1>(kWarpgroupThreads) : SyncThreadsAt<2>(kWarpgroupThreads);
  }
  __device__ void AwaitScales() const {
    if (!launch_.scales_come_late) return AwaitAllCopies();
    Mbarrier{SharedAddress(&common_.scales_are_ready)}.Wait(0);
    if (thread() < piece_.tokens) {
      common_.piece_scales[group_][thread()] = common_.launch_scales[piece_.first_token + thread()];
    }
  }
  // Tiles 2 and 3 are shifted, so that neither the writes nor the reads meet in a bank.
  __device__ float* Turned(int token, int tile) const {
    return common_.turned[group_] + token * kTurnedPitch + 16 * tile + tile / 2 * 8;
  }
  // Writes the sums of kTurnedTokens from `first` there.
  template <int kOctets>
  __device__ __forceinline__ void Turn(int first, const float (&sums)[kOctets][4]) const {
    const uint32_t to = SharedAddress(Turned(thread() % 4 * 2, thread() / 32) + thread() % 32 / 4);
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      if (first != 8 * octet / kTurnedTokens * kTurnedTokens) continue;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int token = 8 * octet % kTurnedTokens + i % 2;
        StoreShared(to + 4 * (token * kTurnedPitch + i / 2 * 8), sums[octet][i]);
      }
    }
  }
  __device__ float4* Segment(int segment) const {
    const GemmPlan& plan = launch_.plan;
    const int index = (piece_.item / plan.splits * 2 + group_) * plan.segments + segment;
    return launch_.split_sums + index * plan.octets * kWarpgroupThreads;
  }

  const QmmLaunch& launch_;
  const Gemm& gemm_;
  QmmShared& common_;
  const int group_;
  const Piece piece_;
};

}  // namespace nibble::cuda
