#include "backend/checkpoint/gathered_rows.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <numeric>

#include "backend/checkpoint/stacks.h"
#include "base/math.h"

namespace nibble {
namespace {

using Bytes = std::span<const std::byte>;
using Memory = std::list<std::vector<std::byte>>;

// Takes `rows` of an array that is [outer][all_rows][any number of bytes].
Bytes Gather(Bytes array, size_t outer, size_t all_rows, std::span<const int> rows,
             Memory& memory) {
  if (array.empty()) return {};
  const size_t width = array.size() / outer / all_rows;
  std::vector<std::byte>& copy = memory.emplace_back();
  copy.reserve(outer * rows.size() * width);
  for (size_t slab = 0; slab < outer; ++slab) {
    for (const int row : rows) {
      const Bytes next = array.subspan((slab * all_rows + row) * width, width);
      copy.insert(copy.end(), next.begin(), next.end());
    }
  }
  return copy;
}

// The same for an array of words, [outer][words][inner], each of which packs consecutive rows of
// `source`. Each word is stored less `excess`.
Bytes GatherPacked(const MatrixSource& source, Bytes array, int64_t outer, uint32_t excess,
                   std::span<const int> rows, Memory& memory) {
  if (array.empty()) return {};
  const int bits = source.shape.format.bits, fields = 32 / bits;
  const int count = static_cast<int>(rows.size());
  const int64_t all_words = CeilDiv(source.shape.rows, fields), words = CeilDiv(count, fields);
  const int64_t inner = std::ssize(array) / 4 / outer / all_words;
  const auto shift = [&](int row) {
    const int field = row % fields;  // AWQ has the even rows of a word before the odd ones.
    return bits * (source.layout == Layout::kAwq ? field / 2 + field % 2 * 4 : field);
  };
  std::vector<uint32_t> packed(outer * words * inner, 0 - excess);
  for (int64_t slab = 0; slab < outer; ++slab) {
    for (int row = 0; row < count; ++row) {
      const int64_t from = (slab * all_words + rows[row] / fields) * inner;
      const int64_t to = (slab * words + row / fields) * inner;
      for (int64_t i = 0; i < inner; ++i) {
        uint32_t word = 0;
        std::memcpy(&word, &array[(from + i) * sizeof word], sizeof word);
        packed[to + i] += ((word + excess) >> shift(rows[row]) & ((1u << bits) - 1)) << shift(row);
      }
    }
  }
  const Bytes bytes = std::as_bytes(std::span(packed));
  return memory.emplace_back(bytes.begin(), bytes.end());
}

Bytes GatherCodes(const MatrixSource& source, std::span<const int> rows, Memory& memory) {
  const MatrixShape& shape = source.shape;
  if (source.layout == Layout::kAwq) {
    return GatherPacked(source, source.data, shape.columns, 0, rows, memory);
  }
  const bool is_gptq = source.layout == Layout::kGptq || source.layout == Layout::kGptqV2;
  const int outer = is_gptq ? shape.columns / (32 / shape.format.bits) : 1;
  return Gather(source.data, outer, shape.rows, rows, memory);
}

size_t CodeBytes(const MatrixSource& source, int rows) {
  const int unit = source.layout == Layout::kAwq ? 8 : 1;  // AWQ packs rows into words.
  return source.data.size() / CeilDiv(source.shape.rows, unit) * CeilDiv(rows, unit);
}

// A grid of scales keeps its height if whole blocks move. Otherwise its blocks become lower.
void GatherGrid(const MatrixSource& source, std::span<const int> rows, Memory& memory,
                MatrixSource& part) {
  const int block = source.scale_rows;
  int height = block;
  for (int row = 1; row < part.shape.rows; ++row) {
    if (rows[row] / block != rows[row - 1] / block) height = std::gcd(height, row);
  }
  std::vector<int> blocks;
  for (int row = 0; row < part.shape.rows; row += height) blocks.push_back(rows[row] / block);
  part.scale_rows = std::min(height, part.shape.rows);
  part.scales = Gather(source.scales, 1, CeilDiv(source.shape.rows, block), blocks, memory);
}

void GatherGroups(const MatrixSource& source, std::span<const int> rows, Memory& memory,
                  MatrixSource& part) {
  const MatrixShape& shape = source.shape;
  // AWQ and GPTQ have all the rows of one group before the next group.
  const bool by_group =
      shape.format.kind == WeightFormat::Kind::kZeroPoint && source.layout != Layout::kCompressed;
  const int outer = by_group ? shape.columns / shape.format.group : 1;
  const uint32_t ones = shape.format.bits == 4 ? 0x11111111 : 0x01010101;
  part.scales = Gather(source.scales, outer, shape.rows, rows, memory);
  part.biases = Gather(source.biases, outer, shape.rows, rows, memory);
  part.zeros = GatherPacked(source, source.zeros, outer, source.layout == Layout::kGptq ? ones : 0,
                            rows, memory);
}

}  // namespace

absl::StatusOr<MatrixSource> GatherRows(MatrixSource source, std::span<const int> rows,
                                        bool headers_only, Memory& memory) {
  const MatrixShape shape = source.shape;
  if (shape.format.kind == WeightFormat::Kind::kTable && shape.columns % shape.format.group != 0) {
    return Invalid("has blocks of ", shape.format.group, " that span its rows of ", shape.columns,
                   " weights, so its projections cannot be separated; quantize the model with "
                   "smaller blocks");
  }
  if (source.nested) source = WithDecodedScales(source, memory);
  MatrixSource part = source;
  part.shape.rows = static_cast<int>(rows.size());
  part.data = headers_only ? source.data.first(CodeBytes(source, part.shape.rows))
                           : GatherCodes(source, rows, memory);
  if (source.layout == Layout::kBytes || source.layout == Layout::kBytesE8m0) {
    GatherGrid(source, rows, memory, part);
  } else {
    GatherGroups(source, rows, memory, part);
  }
  RETURN_IF_ERROR(part.Validate());
  return part;
}

}  // namespace nibble
