#include "kernels/cpu/k_blocks.h"

namespace nibble::cpu {
namespace {

// With the type as a constant, each weight's place is one too.
template <GgufType kType, int kBits>
void WriteBlocks(const std::byte* stored, int block_bytes, int blocks, uint32_t* to,
                 size_t stride) {
  constexpr KBlock kLayout{kBits};
  constexpr int kLow = kLayout.low_bits(), kGroups = kLayout.groups();
  for (int index = 0; index < blocks; ++index, stored += block_bytes) {
    const GgufBlock block(kType, stored, nullptr);
    uint32_t words[kLayout.words()] = {};
#pragma GCC unroll 128
    for (int pair = 0; pair < kKBlockColumns / 2; ++pair) {
      const uint32_t codes = block.Code(2 * pair) | block.Code(2 * pair + 1) << 16;
      const uint32_t low = codes & ((1u << kLow) - 1) * 0x10001;
      words[kLayout.PlaceOf(pair, false).word] |= low << kLayout.PlaceOf(pair, false).shift;
      if (kLayout.high_bits() == 0) continue;
      words[kLayout.PlaceOf(pair, true).word] |=
          (codes - low) >> kLow << kLayout.PlaceOf(pair, true).shift;
    }
#pragma GCC unroll 16
    for (int g = 0; g < kGroups; ++g) {
      const GgufGroup group = block.GroupOf(g * kKBlockColumns / kGroups);
      words[kLayout.scales_at() + g / 4] |= (group.scale & 255u) << g % 4 * 8;
      if (kLayout.has_mins()) words[kLayout.mins_at() + g / 4] |= (group.min & 255u) << g % 4 * 8;
    }
    const GgufGroup first = block.GroupOf(0);
    words[kLayout.floats_at()] = ToF16(first.d).bits | uint32_t{ToF16(first.m).bits} << 16;
    for (const uint32_t word : words) {
      *to = word;
      to += stride;
    }
  }
}

}  // namespace

bool HasKBlocks(const MatrixSource& source) {
  return source.layout == Layout::kGguf && source.gguf_type >= GgufType::kQ2K &&
         source.gguf_type <= GgufType::kQ6K && !source.stored_columns.moves();
}

void WriteKBlocks(const StoredMatrix& stored, int64_t row, uint32_t* words, size_t stride) {
  static constexpr decltype(&WriteBlocks<GgufType::kQ2K, 2>) kWriters[] = {
      WriteBlocks<GgufType::kQ2K, 2>, WriteBlocks<GgufType::kQ3K, 3>,
      WriteBlocks<GgufType::kQ4K, 4>, WriteBlocks<GgufType::kQ5K, 5>,
      WriteBlocks<GgufType::kQ6K, 6>};
  const int64_t first = stored.Place(row * stored.shape.columns) / kKBlockColumns;
  kWriters[stored.shape.format.bits - 2](stored.data + first * stored.block_bytes,
                                         stored.block_bytes, stored.shape.columns / kKBlockColumns,
                                         words, stride);
}

float KBlockWeight(KBlock layout, const uint32_t* words, size_t stride, int column) {
  const int i = column % kKBlockColumns, group = i * layout.groups() / kKBlockColumns;
  const auto word = [&](int at) {
    return words[(column / kKBlockColumns * layout.words() + at) * stride];
  };
  const auto plane = [&](bool high, int width) {
    const KBlock::Place place = layout.PlaceOf(i / 2, high);
    return static_cast<int>(word(place.word) >> (place.shift + i % 2 * 16) & ((1u << width) - 1));
  };
  const auto byte = [&](int at) {
    return static_cast<float>(static_cast<int8_t>(word(at + group / 4) >> group % 4 * 8));
  };
  const auto half = [&](int shift) {
    return ToFloat(F16{static_cast<uint16_t>(word(layout.floats_at()) >> shift)});
  };
  const int code = plane(false, layout.low_bits()) | plane(true, layout.high_bits())
                                                         << layout.low_bits();
  return half(0) * byte(layout.scales_at()) * static_cast<float>(code - layout.middle()) -
         (layout.has_mins() ? half(16) * byte(layout.mins_at()) : 0);
}

}  // namespace nibble::cpu
