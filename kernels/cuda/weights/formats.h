// The weight formats of the GPU. This is the only CUDA file that a new one has to touch: dispatch,
// the compiled kernels, the repacking and the launch plans all follow from it.
//
// A scheme is the arithmetic that turns a code into a bf16 weight. A TileFormat is a scheme with a
// code width and a number of scales. kOwnKernelFormats lists those that have kernels of their own,
// and kMixedLoops the inner loops of the mixed kernels, which take all the others and any mix.
#pragma once

#include <cmath>
#include <cstdint>
#include <iterator>
#include <tuple>

#include "base/float16.h"
#include "kernels/spec/stored.h"

namespace nibble::cuda {

enum class Scheme { kDense, kTable, kAffine, kZeroPoint, kSymmetric, kFp8, kNvfp4 };

constexpr Scheme SchemeFor(WeightFormat::Kind kind) {
  switch (kind) {
    case WeightFormat::Kind::kDense:
      return Scheme::kDense;
    case WeightFormat::Kind::kTable:
      return Scheme::kTable;
    case WeightFormat::Kind::kAffine:
      return Scheme::kAffine;
    case WeightFormat::Kind::kZeroPoint:
      return Scheme::kZeroPoint;
    case WeightFormat::Kind::kSymmetric:
      return Scheme::kSymmetric;
    case WeightFormat::Kind::kFp8:
      return Scheme::kFp8;
    case WeightFormat::Kind::kNvfp4:
      return Scheme::kNvfp4;
  }
  __builtin_unreachable();
}

// Where the bits of a pair's two codes lie in a word. tiles.h has the arithmetic.
enum class Packing {
  kHalves,      // One in each half, so that a shift and a mask take both.
  kNeighbours,  // Side by side, so that a pair is one byte or two.
  kByRow,       // Likewise, and a word has two pairs of one row, as an FP8 wgmma's operand does.
  kE2M1,        // Scattered, so that a rotation and a mask put them where bf16 has such bits.
};

// One weight as a tile holds it.
struct CodedWeight {
  int bits;
  uint32_t code;
  float scale, offset;  // The offset is 0 in a scheme that has none.
  const Bf16* table;
};

// Each scheme is a struct that derives from this one, replaces what differs, and adds two forms of
// its formula. Weight() takes one CodedWeight. Weights() takes two neighbours in the tensor cores'
// operand, as a Fragment::CodePair, and is what the matrix products run.
struct SchemeDefaults {
  // Whether each group has a second parameter beside its scale, such as a bias or a zero point.
  static constexpr bool kHasOffsets = false;
  // Whether a code is an index into TiledMatrix::table, which kernels keep in shared memory.
  static constexpr bool kUsesTable = false;
  // Whether the GEMV contains the code that applies a MatrixSource::ColumnOrder to its input.
  static constexpr bool kGemvReorders = false;
  // Whether each row has an fp32 factor, by which a kernel multiplies the sum of each segment.
  static constexpr bool kHasFactors = false;
  // Whether a scale takes one byte, as NarrowScale() makes it, and not a bf16.
  static constexpr bool kHasByteScales = false;
  static constexpr Packing kPacking = Packing::kHalves;

  // These two return what a tile stores for weight `index`, and as the scale of its group.
  NIBBLE_HD static uint32_t Code(const StoredMatrix& stored, int64_t index) {
    return stored.Code(index);
  }
  NIBBLE_HD static float Scale(const StoredMatrix& stored, int64_t index) {
    return stored.Scale(index);
  }
  NIBBLE_HD static float Factor(const StoredMatrix&, int64_t /*row*/) { return 1; }
  // Returns what the tile stores as the offset of the group that holds weight `index`.
  NIBBLE_HD static float Offset(const StoredMatrix&, int64_t /*index*/, int /*bits*/) { return 0; }
};

// The code is the bf16 weight itself, so Fragment loads it straight into the operand.
struct DenseScheme : SchemeDefaults {
  static constexpr Scheme kScheme = Scheme::kDense;

  NIBBLE_HD static uint32_t Code(const StoredMatrix& stored, int64_t index) {
    return ToBf16(stored.Dense(index)).bits;
  }
  NIBBLE_HD static float Weight(const CodedWeight& w) {
    return ToFloat(Bf16{static_cast<uint16_t>(w.code)});
  }
};

// A weight is table[code] * scale.
struct TableScheme : SchemeDefaults {
  static constexpr Scheme kScheme = Scheme::kTable;
  static constexpr bool kUsesTable = true;
  static constexpr Packing kPacking = Packing::kNeighbours;

  NIBBLE_HD static float Weight(const CodedWeight& w) { return ToFloat(w.table[w.code]) * w.scale; }
#ifdef __CUDACC__
  __device__ static auto Weights(const auto& pair) {
    const auto values = pair.LookUp();
    return __hmul2(values, pair.scale());
  }
#endif
};

// A weight is (code - 2^(bits - 1)) * scale + offset. Codes count from the middle of their range,
// where the bias is near zero and so loses almost nothing when it is rounded to bf16.
struct AffineScheme : SchemeDefaults {
  static constexpr Scheme kScheme = Scheme::kAffine;
  static constexpr bool kHasOffsets = true;

  NIBBLE_HD static float Offset(const StoredMatrix& stored, int64_t index, int bits) {
    return fmaf(stored.Scale(index), 1 << (bits - 1), stored.Bias(index));
  }
  NIBBLE_HD static float Weight(const CodedWeight& w) {
    const int centred = static_cast<int>(w.code) - (1 << (w.bits - 1));
    return fmaf(static_cast<float>(centred), w.scale, w.offset);
  }
#ifdef __CUDACC__
  __device__ static auto Weights(const auto& pair) {
    return __hfma2(pair.Centred(), pair.scale(), pair.offset());
  }
#endif
};

// A weight is (code - zero point) * scale, and the subtraction is exact. The kernels get a code
// most cheaply as code + Shift(bits), so the offset is the zero point shifted alike.
struct ZeroPointScheme : SchemeDefaults {
  static constexpr Scheme kScheme = Scheme::kZeroPoint;
  static constexpr bool kHasOffsets = true, kGemvReorders = true;

  NIBBLE_HD static constexpr int Shift(int bits) { return bits == 8 ? -128 : 128; }
  NIBBLE_HD static float Offset(const StoredMatrix& stored, int64_t index, int bits) {
    return static_cast<float>(static_cast<int>(stored.Zero(index)) + Shift(bits));
  }
  NIBBLE_HD static float Weight(const CodedWeight& w) {
    return (static_cast<float>(static_cast<int>(w.code) + Shift(w.bits)) - w.offset) * w.scale;
  }
#ifdef __CUDACC__
  __device__ static auto Weights(const auto& pair) {
    const auto shifted = pair.bits() == 8 ? pair.Centred() : pair.Plus128();
    return __hmul2(__hsub2(shifted, pair.offset()), pair.scale());
  }
#endif
};

// A weight is (code - 2^(bits - 1)) * scale.
struct SymmetricScheme : SchemeDefaults {
  static constexpr Scheme kScheme = Scheme::kSymmetric;

  NIBBLE_HD static float Weight(const CodedWeight& w) {
    return static_cast<float>(static_cast<int>(w.code) - (1 << (w.bits - 1))) * w.scale;
  }
#ifdef __CUDACC__
  __device__ static auto Weights(const auto& pair) { return __hmul2(pair.Centred(), pair.scale()); }
#endif
};

// The exponent and mantissa of an E4M3 or E2M1 code, set into the low end of bf16's exponent and
// the high end of its mantissa, give the code's value times 2^-120 or 2^-126, subnormals included.
// One multiplication undoes that. A scale times so much could overflow, so the tiles leave some of
// the power of two to the row's factor.

// A weight is E4M3(code) * scale. A row with one scale has it as its factor, and is then exact.
struct Fp8Scheme : SchemeDefaults {
  static constexpr Scheme kScheme = Scheme::kFp8;
  static constexpr bool kHasFactors = true;
  static constexpr Packing kPacking = Packing::kByRow;
  static constexpr float kUnitScale = 0x1p112f;  // A tile without scales takes this for them.

  NIBBLE_HD static float Scale(const StoredMatrix& stored, int64_t index) {
    return stored.Scale(index) * kUnitScale;
  }
  NIBBLE_HD static float Factor(const StoredMatrix& stored, int64_t row) {
    const int columns = stored.shape.columns;
    return 0x1p8f * (stored.shape.format.group >= columns ? stored.Scale(row * columns) : 1);
  }
  NIBBLE_HD static float Weight(const CodedWeight& w) {
    return FromE4M3(w.code) * 0x1p-8f * (w.scale / kUnitScale);
  }
#ifdef __CUDACC__
  __device__ static auto Weights(const auto& pair) { return __hmul2(pair.E4M3(), pair.scale()); }
#endif
};

// A weight is E2M1(code) * scale, which is exact in bf16, and the global scale is the factor. A
// byte scale has no sign and no zero, so the codes take those over.
//
// MXFP4 takes this scheme too, since it is faster than a table. A row's factor is then its largest
// scale. Any scale below 2^-29 of that is raised to it, which is far less than a sum's rounding.
struct Nvfp4Scheme : SchemeDefaults {
  static constexpr Scheme kScheme = Scheme::kNvfp4;
  static constexpr bool kHasFactors = true, kHasByteScales = true;
  static constexpr Packing kPacking = Packing::kE2M1;

  NIBBLE_HD static bool IsMxfp4(const StoredMatrix& stored) {
    return stored.layout != Layout::kNvfp4;
  }
  NIBBLE_HD static uint32_t Code(const StoredMatrix& stored, int64_t index) {
    if (IsMxfp4(stored)) return stored.Code(index);
    const float scale = stored.Scale(index);
    return scale == 0 ? 0 : stored.Code(index) ^ (scale < 0 ? 8 : 0);
  }
  NIBBLE_HD static float Scale(const StoredMatrix& stored, int64_t index) {
    if (!IsMxfp4(stored)) return stored.Scale(index) * 0x1p118f;
    return fmaxf(stored.Scale(index) / Factor(stored, index / stored.shape.columns), 0x1p-29f) *
           0x1p126f;
  }
  NIBBLE_HD static float Factor(const StoredMatrix& stored, int64_t row) {
    return IsMxfp4(stored) ? FromE8M0(stored.LargestScaleByte(row))
                           : 0x1p8f * stored.GlobalScale(row);
  }
  NIBBLE_HD static float Weight(const CodedWeight& w) {
    return FromE2M1(w.code) * 0x1p-8f * (w.scale * 0x1p-118f);
  }
#ifdef __CUDACC__
  __device__ static auto Weights(const auto& pair) { return __hmul2(pair.E2M1(), pair.scale()); }
#endif
};

// A byte scale is bits 4 to 11 of a bf16 whose other bits are these. It spans 2^97 to NaN.
inline constexpr uint32_t kByteScaleBits = 0x7000;
NIBBLE_HD uint32_t NarrowScale(float scale) { return ToBf16(scale).bits >> 4 & 255; }

// The structs, in the order of enum Scheme.
using Schemes = std::tuple<DenseScheme, TableScheme, AffineScheme, ZeroPointScheme, SymmetricScheme,
                           Fp8Scheme, Nvfp4Scheme>;

template <Scheme kScheme>
using SchemeStruct = std::tuple_element_t<static_cast<size_t>(kScheme), Schemes>;

// Calls `visit` with the scheme's struct.
template <size_t kIndex = 0, class Visit>
NIBBLE_HD constexpr auto VisitScheme(Scheme scheme, Visit visit) {
  using Struct = std::tuple_element_t<kIndex, Schemes>;
  static_assert(Struct::kScheme == Scheme{kIndex});
  if constexpr (kIndex + 1 < std::tuple_size_v<Schemes>) {
    if (scheme != Struct::kScheme) return VisitScheme<kIndex + 1>(scheme, visit);
  }
  return visit(Struct{});
}

// Whether `trait` holds for the scheme's struct. This compiles to a few comparisons.
template <class Trait, class... Structs>
NIBBLE_HD constexpr bool SchemeHas(Scheme scheme, Trait trait, std::tuple<Structs...>) {
  return ((trait(Structs{}) && scheme == Structs::kScheme) || ...);
}

// tiles.h draws the layout that these sizes describe.
struct TileFormat {
  Scheme scheme;
  int bits;    // The width of a code.
  int groups;  // The number of scales in each row of a tile: 0, 1, 2 or 4.

  NIBBLE_HD constexpr bool has_offsets() const {
    return SchemeHas(
        scheme, [](auto each) { return each.kHasOffsets; }, Schemes());
  }
  NIBBLE_HD constexpr bool uses_table() const {
    return SchemeHas(
        scheme, [](auto each) { return each.kUsesTable; }, Schemes());
  }
  NIBBLE_HD constexpr bool gemv_reorders() const {
    return SchemeHas(
        scheme, [](auto each) { return each.kGemvReorders; }, Schemes());
  }
  NIBBLE_HD constexpr bool has_factors() const {
    return SchemeHas(
        scheme, [](auto each) { return each.kHasFactors; }, Schemes());
  }
  NIBBLE_HD constexpr bool has_byte_scales() const {
    return SchemeHas(
        scheme, [](auto each) { return each.kHasByteScales; }, Schemes());
  }
  NIBBLE_HD constexpr Packing packing() const {
    return VisitScheme(scheme, [](auto each) { return each.kPacking; });
  }

  // A code is cut into a low and a high bit plane whose widths divide 16, so that one shift and one
  // mask take a pair of codes out of each plane.
  NIBBLE_HD constexpr int low_bits() const {
    return bits == 16 || packing() != Packing::kHalves ? bits : bits >= 4 ? 4 : 2;
  }
  NIBBLE_HD constexpr int high_bits() const { return bits - low_bits(); }
  NIBBLE_HD constexpr int code_bytes() const { return 128 * bits; }
  // In each group, rows g and g + 8 share a word of scales, which a word of offsets may follow.
  NIBBLE_HD constexpr int scale_words() const { return has_offsets() ? 2 : 1; }
  NIBBLE_HD constexpr int group_bytes() const {
    return has_byte_scales() ? 16 : 8 * 4 * scale_words();
  }
  NIBBLE_HD constexpr int tile_bytes() const { return code_bytes() + groups * group_bytes(); }
  NIBBLE_HD constexpr int supertile_bytes() const { return 2 * tile_bytes(); }
  // The shared memory that a block needs for the scheme's table. See BuildPairTable.
  NIBBLE_HD constexpr int table_bytes() const { return uses_table() ? kTableBytes : 0; }
  friend bool operator==(const TileFormat&, const TileFormat&) = default;

  // The table has the two values of each byte of codes, once for each of the 32 banks.
  static constexpr int kTableBytes = 256 * 32 * 4;
};

// Each of these has every kernel compiled for it alone.
inline constexpr TileFormat kOwnKernelFormats[] = {
    {Scheme::kDense, 16, 0},    {Scheme::kTable, 4, 1},  {Scheme::kTable, 4, 2},
    {Scheme::kAffine, 4, 1},    {Scheme::kAffine, 4, 2}, {Scheme::kZeroPoint, 4, 1},
    {Scheme::kSymmetric, 6, 4}, {Scheme::kFp8, 8, 0},    {Scheme::kFp8, 8, 1},
    {Scheme::kNvfp4, 4, 4},
};
// The sets of kernels are numbered as that list is, and the mixed kernels come last.
inline constexpr int kMixedKernels = std::size(kOwnKernelFormats);

// An inner loop of the mixed kernels. It takes tiles with from `least_groups` scales in a row to as
// many as `widest` has, at the price of loading some scales twice.
struct MixedLoop {
  TileFormat widest;
  int least_groups;

  constexpr bool Takes(TileFormat format) const {
    return format.scheme == widest.scheme && format.bits == widest.bits &&
           format.groups >= least_groups && format.groups <= widest.groups;
  }
};

inline constexpr MixedLoop kMixedLoops[] = {
    {{Scheme::kDense, 16, 0}, 0},    {{Scheme::kTable, 4, 4}, 1},
    {{Scheme::kAffine, 2, 2}, 1},    {{Scheme::kAffine, 2, 4}, 4},
    {{Scheme::kAffine, 3, 2}, 1},    {{Scheme::kAffine, 4, 2}, 1},
    {{Scheme::kAffine, 5, 2}, 1},    {{Scheme::kAffine, 6, 2}, 1},
    {{Scheme::kAffine, 8, 2}, 1},    {{Scheme::kZeroPoint, 4, 2}, 1},
    {{Scheme::kZeroPoint, 8, 2}, 1}, {{Scheme::kSymmetric, 3, 4}, 4},
    {{Scheme::kSymmetric, 6, 4}, 4}, {{Scheme::kSymmetric, 8, 2}, 1},
    {{Scheme::kFp8, 8, 0}, 0},       {{Scheme::kFp8, 8, 2}, 1},
    {{Scheme::kNvfp4, 4, 4}, 4},
};
inline constexpr int kMixedLoopCount = std::size(kMixedLoops);

}  // namespace nibble::cuda
