// Dequantization in registers, from a tile in shared memory to the A operands of mma.sync or wgmma.
// All three kernels use it, so they multiply the same bf16 weights.
//
// No conversion instruction is needed. In bf16, 128 has a last place of 1, so a code of up to 7
// bits that is masked into its mantissa gives exactly 128 + code. One LOP3 does that for two codes,
// which the tile keeps 16 bits apart, and the scheme's arithmetic is then on bf16 pairs. A table
// scheme looks up both codes of a byte at once instead.
#pragma once

#include "kernels/cuda/arch/fp8.cuh"
#include "kernels/cuda/weights/tiles.h"

namespace nibble::cuda {

// The whole block calls this to fill the table in shared memory. Entry e holds the values of the
// two codes in byte e. Lane l reads its own copy, at byte 128e + 4l, so lookups have no bank
// conflicts.
__device__ inline void BuildPairTable(const Bf16 (&values)[16], uint4* table) {
  for (int i = threadIdx.x; i < TileFormat::kTableBytes / 16; i += blockDim.x) {
    const uint32_t pair = values[i / 8 % 16].bits | uint32_t{values[i / 128].bits} << 16;
    table[i] = {pair, pair, pair, pair};
  }
}

// One lane's share of a tile, in registers. If kFixedGroups is false, a tile may have fewer than
// kMaxGroups scales in a row, as the matrix says at run time.
template <Scheme kScheme, int kBits, int kMaxGroups, bool kFixedGroups>
class Fragment {
 public:
  static constexpr TileFormat kWidest{kScheme, kBits, kMaxGroups};

  // Loads the codes and scales of the tile at this address in shared memory.
  __device__ Fragment(uint32_t tile, int groups) {
    const int lane = LaneIndex();
    if constexpr (kScheme == Scheme::kDense) {
      // Dense operands need no work, so each is loaded only when it is used.
      low_[0] = tile + 16 * lane;
    } else {
      LoadPlane<kLow>(low_, tile, lane);
    }
    if constexpr (kHigh > 0) LoadPlane<kHigh>(high_, tile + 128 * kLow, lane);
    if constexpr (Arithmetic::kHasByteScales) {
      LoadShared<2>(scales_[0], tile + 128 * kBits + lane / 4 * 8);
    } else if constexpr (kMaxGroups > 0) {
      const uint32_t scales = tile + 128 * kBits + lane / 4 * 4 * kScaleWords;
#pragma unroll
      for (int group = 0; group < kMaxGroups; ++group) {
        const int stored =
            kFixedGroups ? group : group * static_cast<unsigned>(groups) / kMaxGroups;
        LoadShared<kScaleWords>(scales_[group], scales + stored * kGroupBytes);
      }
    }
  }

  // Fills in the operand for columns 16j to 16j + 15. `table` is the address of this lane's copy
  // of the pair table.
  __device__ __forceinline__ void Dequantize(uint32_t (&a)[4], int j, uint32_t table) const {
    if constexpr (kScheme == Scheme::kDense) {
      LoadShared<4>(a, low_[0] + 512 * j);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) a[i] = AsWord(Arithmetic::Weights(CodePair{*this, j, i, table}));
    }
  }

  // What a scheme's Weights() can ask about the two weights in register i of operand j. Each result
  // has the first of them in its low half.
  struct CodePair {
    const Fragment& tile;
    int j, i;
    uint32_t table;

    __device__ static constexpr int bits() { return kBits; }
    __device__ __nv_bfloat162 scale() const { return Parameter(0); }
    __device__ __nv_bfloat162 offset() const { return Parameter(1); }

    // Returns `into`, with the codes in the low bits of its halves.
    __device__ uint32_t Codes(uint32_t into) const {
      into = Insert<kLow, 0>(tile.low_, 4 * j + i, into);
      if constexpr (kHigh > 0) into = Insert<kHigh, kLow>(tile.high_, 4 * j + i, into);
      return into;
    }
    // Returns 128 + code exactly, for codes of up to 7 bits.
    __device__ __nv_bfloat162 Plus128() const { return AsPair(Codes(k128)); }
    // Returns code - 2^(bits - 1) exactly.
    __device__ __nv_bfloat162 Centred() const {
      if constexpr (kBits == 8) {
        // 16 (128 + high) - 2304 = 16 high - 256, and adding 128 + low leaves code - 128.
        const __nv_bfloat162 low = AsPair(Insert<kLow, 0>(tile.low_, 4 * j + i, k128));
        const __nv_bfloat162 high = AsPair(Insert<kHigh, 0>(tile.high_, 4 * j + i, k128));
        return __hadd2(__hfma2(high, __float2bfloat162_rn(16), __float2bfloat162_rn(-2304)), low);
      } else {
        return __hsub2(Plus128(), AsPair(k128 + (kBothHalves << (kBits - 1))));
      }
    }
    // Returns table[code]. One dot product selects byte i, multiplies it by 128 and adds the
    // address.
    __device__ __nv_bfloat162 LookUp() const {
      uint32_t values;
      LoadShared<1>(&values, __dp4a(tile.low_[j], 128u << 8 * i, table));
      return AsPair(values);
    }
    // Returns E4M3(code) * 2^-120.
    __device__ __nv_bfloat162 E4M3() const {
      return AsPair(TinyE4M3Pair(tile.low_[2 * j + i % 2], i / 2 * 2, i / 2 * 2 + 1));
    }
    // Returns E2M1(code) * 2^-126: see E2M1Place.
    __device__ __nv_bfloat162 E2M1() const {
      const uint32_t word = tile.low_[j];
      const uint32_t moved = i < 3 ? __funnelshift_r(word, word, 3 * i)
                                   : (word & 0x1b * kBothHalves) * (1 << 3 | 1 << 8 | 1 << 14);
      return AsPair(moved & 0x81c0 * kBothHalves);
    }

   private:
    __device__ uint32_t ParameterWord(int which) const {
      if constexpr (Arithmetic::kHasByteScales) {
        const uint32_t word = tile.scales_[0][j / 2];
        return MaskAndSet(__funnelshift_r(word, word, j % 2 * 8), 0x0ff0 * kBothHalves,
                          kByteScaleBits * kBothHalves);
      } else if constexpr (kMaxGroups == 0) {
        return AsWord(__float2bfloat162_rn(Arithmetic::kUnitScale));
      } else {
        return tile.scales_[j * kMaxGroups / 4][which];
      }
    }
    // Odd registers belong to row g + 8, whose parameters are the high halves of their words.
    __device__ __nv_bfloat162 Parameter(int which) const {
      const __nv_bfloat162 both_rows = AsPair(ParameterWord(which));
      return i % 2 ? __high2bfloat162(both_rows) : __low2bfloat162(both_rows);
    }
  };

 private:
  using Arithmetic = SchemeStruct<kScheme>;
  static constexpr int kLow = kWidest.low_bits(), kHigh = kWidest.high_bits();
  static constexpr int kScaleWords = kWidest.scale_words(), kGroupBytes = kWidest.group_bytes();
  static constexpr uint32_t kBothHalves = 0x00010001;
  static constexpr uint32_t k128 = 0x4300 * kBothHalves;  // This is 128.0 in both halves.

  template <int kWidth>
  __device__ static void LoadPlane(uint32_t* to, uint32_t plane, int lane) {
    constexpr int kRun = RunWords(kWidth);
#pragma unroll
    for (int word = 0; word < kWidth; word += kRun) {
      LoadShared<kRun>(to + word, plane + 4 * PlaneWordIndex(kWidth, lane, word));
    }
  }

  // Returns `into`, with the pair's bits of one plane set from bit kAt of each half.
  template <int kWidth, int kAt>
  __device__ static uint32_t Insert(const uint32_t* plane, int pair, uint32_t into) {
    const BitPlace place = PlaceInPlane(Arithmetic::kPacking, kWidth, pair, 0);
    const uint32_t word = plane[place.word];
    const uint32_t moved =
        place.shift >= kAt ? word >> (place.shift - kAt) : word << (kAt - place.shift);
    return MaskAndSet(moved, (((1u << kWidth) - 1) << kAt) * kBothHalves, into);
  }

  uint32_t low_[kLow];
  uint32_t high_[kHigh > 0 ? kHigh : 1];
  uint32_t scales_[kMaxGroups > 0 ? kMaxGroups : 1][2];
};

}  // namespace nibble::cuda
