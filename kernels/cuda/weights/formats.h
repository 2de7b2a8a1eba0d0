// The weight formats of the GPU. This is the only CUDA file that a new one has to touch: dispatch,
// the compiled kernels, the repacking and the launch plans all follow from it.
//
// A scheme is the arithmetic that turns a code into a bf16 weight. A TileFormat is a scheme with a
// code width and a number of scales. kKernelFormats lists those for which kernels are compiled.
#pragma once

#include <cmath>
#include <cstdint>
#include <iterator>
#include <tuple>

#include "base/check.h"
#include "base/float16.h"
#include "kernels/spec/stored.h"

namespace nibble::cuda {

enum class Scheme { kDense, kTable, kAffine, kZeroPoint };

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
  }
  __builtin_unreachable();
}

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

  // Returns what the tile stores as the offset of the group that holds weight `index`.
  NIBBLE_HD static float Offset(const StoredMatrix&, int64_t /*index*/, int /*bits*/) { return 0; }
};

// The code is the bf16 weight itself, so Fragment loads it straight into the operand.
struct DenseScheme : SchemeDefaults {
  static constexpr Scheme kScheme = Scheme::kDense;

  NIBBLE_HD static float Weight(const CodedWeight& w) {
    return ToFloat(Bf16{static_cast<uint16_t>(w.code)});
  }
};

// A weight is table[code] * scale.
struct TableScheme : SchemeDefaults {
  static constexpr Scheme kScheme = Scheme::kTable;
  static constexpr bool kUsesTable = true;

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

// The structs, in the order of enum Scheme.
using Schemes = std::tuple<DenseScheme, TableScheme, AffineScheme, ZeroPointScheme>;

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
  int groups;  // The number of scales in each row of a tile: 1, 2 or 4, and 0 for dense weights.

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

  // A code is cut into a low and a high bit plane whose widths divide 16, so that one shift and one
  // mask take a pair of codes out of each plane.
  NIBBLE_HD constexpr int low_bits() const { return bits == 16 ? 16 : bits >= 4 ? 4 : 2; }
  NIBBLE_HD constexpr int high_bits() const { return bits - low_bits(); }
  NIBBLE_HD constexpr int code_bytes() const { return 128 * bits; }
  // In each group, rows g and g + 8 share a word of scales, which a word of offsets may follow.
  NIBBLE_HD constexpr int scale_words() const { return has_offsets() ? 2 : 1; }
  NIBBLE_HD constexpr int group_bytes() const { return 8 * 4 * scale_words(); }
  NIBBLE_HD constexpr int tile_bytes() const { return code_bytes() + groups * group_bytes(); }
  NIBBLE_HD constexpr int supertile_bytes() const { return 2 * tile_bytes(); }
  // The shared memory that a block needs for the scheme's table. See BuildPairTable.
  NIBBLE_HD constexpr int table_bytes() const { return uses_table() ? kTableBytes : 0; }
  friend bool operator==(const TileFormat&, const TileFormat&) = default;

  // The table has the two values of each byte of codes, once for each of the 32 banks.
  static constexpr int kTableBytes = 256 * 32 * 4;
};

// How much build time and code a format is worth.
enum class KernelTier {
  // The format has every kernel, the GEMV and the half-SM wgmma kernel included.
  kFast,
  // The format has the mma.sync kernel and the whole-SM wgmma kernel, which can run any product.
  kGeneral,
  // As kGeneral, but the same kernels also take tiles with one scale in a row. That halves their
  // number, at the price of a load.
  kGeneralOrOneGroup,
};

struct KernelFormat {
  TileFormat widest;
  KernelTier tier;

  constexpr bool Takes(TileFormat format) const {
    if (tier == KernelTier::kGeneralOrOneGroup && format.groups == 1) format.groups = widest.groups;
    return format == widest;
  }
};

inline constexpr KernelFormat kKernelFormats[] = {
    {{Scheme::kDense, 16, 0}, KernelTier::kFast},
    {{Scheme::kTable, 4, 1}, KernelTier::kFast},
    {{Scheme::kTable, 4, 2}, KernelTier::kFast},
    {{Scheme::kTable, 4, 4}, KernelTier::kGeneral},
    {{Scheme::kAffine, 4, 1}, KernelTier::kFast},
    {{Scheme::kAffine, 4, 2}, KernelTier::kGeneral},
    {{Scheme::kAffine, 2, 2}, KernelTier::kGeneralOrOneGroup},
    {{Scheme::kAffine, 3, 2}, KernelTier::kGeneralOrOneGroup},
    {{Scheme::kZeroPoint, 4, 1}, KernelTier::kFast},
    {{Scheme::kZeroPoint, 4, 2}, KernelTier::kGeneral},
    {{Scheme::kAffine, 5, 2}, KernelTier::kGeneralOrOneGroup},
    {{Scheme::kAffine, 6, 2}, KernelTier::kGeneralOrOneGroup},
    {{Scheme::kAffine, 8, 2}, KernelTier::kGeneralOrOneGroup},
    {{Scheme::kZeroPoint, 8, 2}, KernelTier::kGeneralOrOneGroup},
};
inline constexpr int kKernelFormatCount = std::size(kKernelFormats);

// Returns the row of kKernelFormats that takes the format. Every valid MatrixShape has one.
constexpr int KernelFormatIndex(TileFormat format) {
  int index = 0;
  while (index < kKernelFormatCount && !kKernelFormats[index].Takes(format)) ++index;
  NIBBLE_CHECK(index < kKernelFormatCount);
  return index;
}

constexpr bool HasFastKernels(TileFormat format) {
  return kKernelFormats[KernelFormatIndex(format)].tier == KernelTier::kFast;
}

}  // namespace nibble::cuda
