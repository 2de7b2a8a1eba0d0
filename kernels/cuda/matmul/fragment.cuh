// Dequantization in registers: from a tile in shared memory to the A operands of mma.
#pragma once

#include "kernels/cuda/arch/ptx.cuh"
#include "kernels/cuda/matmul/gemm_plan.h"
#include "kernels/cuda/weights/tiles.h"

namespace nibble::cuda {

// Entry e holds the two values of code byte e. Lane l reads its own copy, at byte 128e + 4l, so
// lookups never meet in a bank.
__device__ inline void BuildPairTable(const Bf16 (&values)[16], uint4* table) {
  for (int i = threadIdx.x; i < kTableBytes / 16; i += blockDim.x) {
    const uint32_t pair = values[i / 8 % 16].bits | uint32_t{values[i / 128].bits} << 16;
    table[i] = {pair, pair, pair, pair};
  }
}

// One lane's share of a tile. With kFixedGroups false, a tile has one or kMaxGroups scales a row,
// as the matrix says: that halves the kernels of the rarer formats, for one more load.
template <Rule kRule, int kBits, int kMaxGroups, bool kFixedGroups = true>
class Fragment {
 public:
  static constexpr TileFormat kWidest{kRule, kBits, kMaxGroups};
  static constexpr bool kNeedsTable = kRule == Rule::kTable;
  static constexpr int kMaxUnitBytes = kWidest.unit_bytes();

  __host__ __device__ static TileFormat FormatOf(const TiledMatrix& matrix) {
    return {kRule, kBits, kFixedGroups ? kMaxGroups : matrix.format.groups};
  }

  __device__ Fragment(uint32_t tile, int groups) {
    const int lane = LaneIndex();
    if constexpr (kRule == Rule::kDense) {
      low_[0] = tile + 16 * lane;  // Its operands need no work, so each is loaded when it is used.
    } else {
      LoadPlane<kLow>(low_, tile, lane);
    }
    if constexpr (kHigh > 0) LoadPlane<kHigh>(high_, tile + 128 * kLow, lane);
    if constexpr (kMaxGroups > 0) {
      const uint32_t scales = tile + 128 * kBits + lane / 4 * 4 * kScaleWords;
#pragma unroll
      for (int group = 0; group < kMaxGroups; ++group) {
        LoadShared<kScaleWords>(scales_[group], scales + (groups > 1 ? group * kGroupBytes : 0));
      }
    }
  }

  // The operand for columns 16j to 16j + 15. `table` is the address of this lane's pair table.
  __device__ __forceinline__ void Dequantize(uint32_t (&a)[4], int j, uint32_t table) const {
    if constexpr (kRule == Rule::kDense) LoadShared<4>(a, low_[0] + 512 * j);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int pair = 4 * j + i;
      const uint32_t(&scales)[kScaleWords] = scales_[j * kMaxGroups / 4];
      const auto of_row = [i](uint32_t word) {
        return i % 2 ? __high2bfloat162(AsPair(word)) : __low2bfloat162(AsPair(word));
      };
      if constexpr (kRule == Rule::kTable) {
        // The dot product picks byte i, times 128, and adds the address: one instruction.
        uint32_t values;
        LoadShared<1>(&values, __dp4a(low_[j], 128u << 8 * i, table));
        a[i] = AsWord(__hmul2(AsPair(values), of_row(scales[0])));
      } else if constexpr (kRule == Rule::kAffine) {
        a[i] = AsWord(__hfma2(CentredCodes(pair), of_row(scales[0]), of_row(scales[1])));
      } else if constexpr (kRule == Rule::kZeroPoint) {
        const __nv_bfloat162 codes =
            kBits == 8 ? CentredCodes(pair) : AsPair(Insert<kLow, 0>(low_, pair, k128));
        a[i] = AsWord(__hmul2(__hsub2(codes, of_row(scales[1])), of_row(scales[0])));
      }
    }
  }

 private:
  static constexpr int kLow = kWidest.low_bits(), kHigh = kWidest.high_bits();
  static constexpr int kScaleWords = kWidest.scale_words(), kGroupBytes = kWidest.group_bytes();
  static constexpr uint32_t kBothHalves = 0x00010001;
  // In bf16, 128 has a last place of 1: with a code of up to 7 bits in its mantissa, it is exactly
  // 128 + code.
  static constexpr uint32_t k128 = 0x4300 * kBothHalves;

  template <int kWidth>
  __device__ static void LoadPlane(uint32_t* to, uint32_t plane, int lane) {
    constexpr int kRun = RunWords(kWidth);
#pragma unroll
    for (int word = 0; word < kWidth; word += kRun) {
      LoadShared<kRun>(to + word, plane + 4 * PlaneWordIndex(kWidth, lane, word));
    }
  }

  // `into`, with the pair's bits of one plane set from bit kAt of each half.
  template <int kWidth, int kAt>
  __device__ static uint32_t Insert(const uint32_t* plane, int pair, uint32_t into) {
    const BitPlace place = PlaceInPlane(kRule, kWidth, pair, 0);
    const uint32_t word = plane[place.word];
    const uint32_t moved =
        place.shift >= kAt ? word >> (place.shift - kAt) : word << (kAt - place.shift);
    return MaskAndSet(moved, (((1u << kWidth) - 1) << kAt) * kBothHalves, into);
  }

  // code - 2^(kBits - 1) for both weights of a pair, exactly.
  __device__ __nv_bfloat162 CentredCodes(int pair) const {
    uint32_t biased = Insert<kLow, 0>(low_, pair, k128);
    if constexpr (kBits == 8) {
      // 16 (128 + high) - 2304 = 16 high - 256, and adding 128 + low leaves code - 128.
      const __nv_bfloat162 high = AsPair(Insert<kHigh, 0>(high_, pair, k128));
      return __hadd2(__hfma2(high, __float2bfloat162_rn(16), __float2bfloat162_rn(-2304)),
                     AsPair(biased));
    } else {
      if constexpr (kHigh > 0) biased = Insert<kHigh, kLow>(high_, pair, biased);
      return __hsub2(AsPair(biased), AsPair(k128 + (kBothHalves << (kBits - 1))));
    }
  }

  uint32_t low_[kLow];
  uint32_t high_[kHigh > 0 ? kHigh : 1];
  uint32_t scales_[kMaxGroups > 0 ? kMaxGroups : 1][kScaleWords];
};

}  // namespace nibble::cuda
