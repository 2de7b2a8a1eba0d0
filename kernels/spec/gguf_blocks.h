// The quantized tensor types of GGUF. A row is a sequence of blocks, each with its own scales, and
// every type is one of the kinds of WeightFormat in groups of 16 or 32.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/float16.h"
#include "kernels/spec/small_floats.h"
#include "kernels/spec/weights.h"

namespace nibble {

// The values are the types' ids in a file.
enum class GgufType : int {
  kQ40 = 2,
  kQ41 = 3,
  kQ50 = 6,
  kQ51 = 7,
  kQ80 = 8,
  kQ2K = 10,
  kQ3K = 11,
  kQ4K = 12,
  kQ5K = 13,
  kQ6K = 14,
  kIq3Xxs = 18,
  kIq4Nl = 20,
  kIq3S = 21,
  kIq4Xs = 23,
  kMxfp4 = 39,
};

struct GgufTraits {
  GgufType type;
  const char* name;
  int block_weights, block_bytes;
  WeightFormat format;  // Its `type` is one that holds each scale and bias exactly.
};

std::span<const GgufTraits> GgufTypes();
// Returns null for a type that is not among GgufTypes().
const GgufTraits* FindGgufType(int id);
const GgufTraits& TraitsOf(GgufType type);

// Returns a source that views `blocks`. It is not yet validated.
MatrixSource GgufMatrix(GgufType type, int rows, int columns, std::span<const std::byte> blocks);

// The scale of a group is d * scale, and its bias -m * min. The K-quants store d and m once for a
// block, and the two integers for each group.
struct GgufGroup {
  float d;
  int scale = 1;
  float m = 0;
  int min = 0;
};

// A view of one block, in which `i` is a weight's index.
class GgufBlock {
 public:
  NIBBLE_HD GgufBlock(GgufType type, const std::byte* bytes, const std::byte* codebook)
      : type_(type), bytes_(bytes), codebook_(codebook) {}

  // Returns the code as the type's WeightFormat takes it.
  NIBBLE_HD uint32_t Code(int i) const {
    switch (type_) {
      case GgufType::kQ40:
      case GgufType::kIq4Nl:
        return Nibble(2, i, 16);
      case GgufType::kQ41:
        return Nibble(4, i, 16);
      case GgufType::kQ50:
        return Nibble(6, i, 16) | Bit(2, i) << 4;
      case GgufType::kQ51:
        return Nibble(8, i, 16) | Bit(4, i) << 4;
      case GgufType::kQ80:
        return Byte(2 + i) ^ 128;
      case GgufType::kQ2K:
        return TwoBits(16, i);
      case GgufType::kQ3K:
        return TwoBits(32, i) | HighBit(0, i) << 2;
      case GgufType::kQ4K:
        return Nibble(16, i, 32);
      case GgufType::kQ5K:
        return Nibble(48, i, 32) | HighBit(16, i) << 4;
      case GgufType::kQ6K:
        return Nibble(0, i, 64) | TwoBits(128, i) << 4;
      case GgufType::kIq3Xxs:
        return Magnitude(Byte(2 + i / 4), i) | EvenSign(i) << 3;
      case GgufType::kIq3S: {
        // The magnitudes are 1, 3 ... 15, so with their signs they are 2 * code - 15.
        const uint32_t magnitude = Magnitude(Byte(2 + i / 4) | Bit(66, i / 4) << 8, i);
        return Bit(74, i) != 0 ? 7 - magnitude : 8 + magnitude;
      }
      case GgufType::kIq4Xs:
        return Nibble(8, i, 16);
      case GgufType::kMxfp4:
        return Nibble(1, i, 16);
    }
    return 0;
  }

  NIBBLE_HD GgufGroup GroupOf(int i) const {
    const int j = i / 32, k = i / 16;
    switch (type_) {
      case GgufType::kQ40:
        return {Half(0), 1, Half(0), 8};
      case GgufType::kQ50:
        return {Half(0), 1, Half(0), 16};
      case GgufType::kQ41:
      case GgufType::kQ51:
        return {Half(0), 1, Half(2), -1};
      case GgufType::kQ80:
      case GgufType::kIq4Nl:
        return {Half(0)};
      case GgufType::kQ2K:
        return {Half(80), Byte(k) & 15, Half(82), Byte(k) >> 4};
      case GgufType::kQ3K:
        return {Half(108), (Nibble(96, k, 8) | (Byte(104 + k % 4) >> k / 4 * 2 & 3) << 4) - 32};
      case GgufType::kQ4K:
      case GgufType::kQ5K:
        if (j < 4) return {Half(0), Byte(4 + j) & 63, Half(2), Byte(8 + j) & 63};
        return {Half(0), (Byte(8 + j) & 15) | Byte(j) >> 6 << 4, Half(2),
                Byte(8 + j) >> 4 | Byte(4 + j) >> 6 << 4};
      case GgufType::kQ6K:
        return {Half(208), (Byte(192 + k) ^ 128) - 128};
      case GgufType::kIq3Xxs:
        return {Half(0) / 4, 1 + 2 * (Byte(69 + 4 * j) >> 4)};
      case GgufType::kIq3S: {
        const int odd = 1 + 2 * Nibble(106, j, 1);
        return {Half(0), 2 * odd, Half(0), 15 * odd};
      }
      case GgufType::kIq4Xs:
        return {Half(0), (Nibble(4, j, 1) | (Byte(2 + j / 4) >> j % 4 * 2 & 3) << 4) - 32};
      case GgufType::kMxfp4:
        return {FromE8M0(Byte(0))};
    }
    return {0};
  }

 private:
  // Each of these reads a field that starts at byte `at` of the block.
  NIBBLE_HD int Byte(int at) const { return static_cast<int>(bytes_[at]); }
  NIBBLE_HD float Half(int at) const {
    return ToFloat(F16{static_cast<uint16_t>(Byte(at) | Byte(at + 1) << 8)});
  }
  NIBBLE_HD int Bit(int at, int i) const { return Byte(at + i / 8) >> i % 8 & 1; }
  // A stretch of `run` bytes has `run` values in its low nibbles, and the next in its high ones.
  NIBBLE_HD int Nibble(int at, int i, int run) const {
    return Byte(at + i / (2 * run) * run + i % run) >> i / run % 2 * 4 & 15;
  }
  // Likewise, 32 bytes have four runs of two bits, or eight runs of one.
  NIBBLE_HD int TwoBits(int at, int i) const {
    return Byte(at + i / 128 * 32 + i % 32) >> i / 32 % 4 * 2 & 3;
  }
  NIBBLE_HD int HighBit(int at, int i) const { return Byte(at + i % 32) >> i / 32 & 1; }

  // An entry of the codebook has 16 bits, of which four weights take three each.
  NIBBLE_HD int Magnitude(int entry, int i) const {
    uint16_t magnitudes;
    memcpy(&magnitudes, codebook_ + 2 * entry, 2);
    return magnitudes >> i % 4 * 3 & 7;
  }
  // IQ3_XXS stores seven signs for eight weights. The eighth makes the negative ones even in
  // number.
  NIBBLE_HD int EvenSign(int i) const {
    const int at = 66 + i / 32 * 4, first = i / 8 % 4 * 7;
    if (i % 8 < 7) return Bit(at, first + i % 8);
    int parity = 0;
    for (int other = 0; other < 7; ++other) parity ^= Bit(at, first + other);
    return parity;
  }

  GgufType type_;
  const std::byte *bytes_, *codebook_;
};

}  // namespace nibble
