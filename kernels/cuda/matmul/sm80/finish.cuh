// The end of a block of the mma.sync kernel: from its warps' sums to the epilogue.
//
// Under split-K, every split but the last posts its sums to mailboxes in global memory, and ends.
// The last one has the highest block index, so it can safely wait for them. It adds them up in
// order and runs the epilogue.
#pragma once

#include "kernels/cuda/arch/mailbox.cuh"
#include "kernels/cuda/matmul/epilogue.cuh"
#include "kernels/cuda/matmul/sm80/share.cuh"

namespace nibble::cuda {

// What a block keeps in shared memory beside its ring.
template <int kTokenTiles>
struct BlockNotes {
  BlockShare share;
  int x_rows[8 * kTokenTiles];
  float norm_scales[8 * kTokenTiles];
  float pick_weights[32];  // The token's routing weights, for kReduced.
};

// Adds up the sums of the column warps and then of the splits, each in a fixed order, and runs the
// epilogue. A thread has the four rows of a FourRowEpilogue, in every stride()th token from
// first().
template <int kTokenTiles>
class BlockFinisher {
 public:
  // Starts the loads that the epilogue needs first.
  __device__ BlockFinisher(const MmaLaunch& launch, const BlockNotes<kTokenTiles>& notes)
      : launch_(launch),
        plan_(launch.plan),
        notes_(notes),
        share_(notes.share),
        rows_(launch.gemm, share_.first_supertile * kSupertileRows + row(), share_.matrix),
        ahead_(rows_.Fetch(share_.first_token + first())) {}

  // `buffer` is [column warp][token][row]. This function waits for the block to have written it.
  __device__ __forceinline__ void Run(float* buffer) {
    for (int token = first() + stride(); token < share_.tokens; token += stride()) {
      FourRowEpilogue::PrefetchOperands(launch_.gemm,
                                        share_.first_supertile * kSupertileRows + row(),
                                        share_.first_token + token);
    }
    __syncthreads();
    buffer += row();
    int warps = plan_.column_warps;
    if (share_.split < plan_.splits - 1) {
      for (int token = first(); token < share_.tokens; token += stride()) {
        Post(Mailbox(share_.split, token), SumWarps(buffer, warps, token));
      }
      return;
    }
    if (plan_.splits > 1 || reduces()) {
      MergeSplits(buffer);
      warps = 1;
    }
#pragma unroll 1
    for (int token = first(); token < share_.tokens; token += stride()) {
      const FourRowEpilogue::Operands operands = ahead_;
      if (token + stride() < share_.tokens)
        ahead_ = rows_.Fetch(share_.first_token + token + stride());
      rows_.Finish(share_.first_token + token, AsSums(SumWarps(buffer, warps, token)),
                   launch_.gemm.norm.squares != nullptr ? notes_.norm_scales[token] : 1, operands);
    }
  }

 private:
  // The threads that cover the block's rows for one token.
  __device__ int token_threads() const { return plan_.row_warps * kSupertileRows / 4; }
  __device__ int first() const { return threadIdx.x / token_threads(); }
  __device__ int stride() const { return 4 * plan_.column_warps; }
  __device__ int row() const {
    const int index = threadIdx.x % token_threads();
    return index / 4 * kTileRows + index % 4 * 2;
  }
  __device__ bool reduces() const {
    return kTokenTiles == 1 && launch_.gemm.routes.routed == Routed::kReduced;
  }
  __device__ float4* Mailbox(int split, int token) const {
    return launch_.mailboxes +
           (((share_.work_tile * plan_.splits + split) * plan_.token_lines + token) *
                token_threads() +
            threadIdx.x % token_threads());
  }

  __device__ float4 SumWarps(const float* buffer, int warps, int token) const {
    float4 sum{};
#pragma unroll 4
    for (int warp = 0; warp < warps; ++warp) {
      const auto* from = reinterpret_cast<const float2*>(buffer + (warp * 8 * kTokenTiles + token) *
                                                                      plan_.sums_pitch());
      sum = AddWeighted(sum, 1, {from[0].x, from[0].y, from[4].x, from[4].y});
    }
    return sum;
  }

  __device__ float4 AddSplit(float4 sum, int split, float4 part) const {
    if (!reduces()) return AddWeighted(sum, 1, part);
    if (launch_.gemm.routes.rounds_parts) part = RoundedToBf16(part);
    return AddWeighted(sum, notes_.pick_weights[split], part);
  }

  // The last split calls this. It leaves the totals in the place of the first column warp's sums.
  __device__ __forceinline__ void MergeSplits(float* buffer) const {
    // The loads for this many tokens and splits are in flight together.
    constexpr int kTokens = kTokenTiles == 1 ? 1 : 4, kSplits = kTokenTiles == 1 ? 7 : 2;
    const int last = plan_.splits - 1;
    for (int token = first(); token < share_.tokens; token += kTokens * stride()) {
      float4 sums[kTokens] = {};
#pragma unroll 1
      for (int split = 0; split < last; split += kSplits) {
        const auto wanted = [&](int i) {
          return split + i / kTokens < last && token + i % kTokens * stride() < share_.tokens;
        };
        float4* const box = Mailbox(split, token);
        float4 mail[kSplits * kTokens];
        Collect(mail, wanted, [&](int i) {
          return box + (i / kTokens * plan_.token_lines + i % kTokens * stride()) * token_threads();
        });
#pragma unroll
        for (int i = 0; i < kSplits * kTokens; ++i) {
          if (wanted(i))
            sums[i % kTokens] = AddSplit(sums[i % kTokens], split + i / kTokens, mail[i]);
        }
      }
#pragma unroll
      for (int i = 0; i < kTokens; ++i) {
        const int mine = token + i * stride();
        if (mine >= share_.tokens) break;
        const float4 sum = AddSplit(sums[i], last, SumWarps(buffer, plan_.column_warps, mine));
        auto* to = reinterpret_cast<float2*>(buffer + mine * plan_.sums_pitch());
        to[0] = {sum.x, sum.y};
        to[4] = {sum.z, sum.w};
      }
    }
  }

  const MmaLaunch& launch_;
  const MmaPlan& plan_;
  const BlockNotes<kTokenTiles>& notes_;
  const BlockShare& share_;
  const FourRowEpilogue rows_;
  FourRowEpilogue::Operands ahead_;
};

}  // namespace nibble::cuda
