// The GPU's index maps, run on the CPU.
#include "kernels/cuda/weights/packing.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "kernels/reference/linear.h"
#include "kernels/spec/quantize.h"
#include "tests/kernels/support/compare.h"
#include "tests/kernels/support/random.h"

namespace nibble::cuda {
namespace {

using test::Random;
using test::RandomMatrix;
using test::Storage;

// Packs the sources, and reads back `rows` x `columns` weights, which may reach into the padding.
std::vector<Bf16> RoundTrip(const std::vector<MatrixSource>& sources, RowOrder order, int rows,
                            int columns) {
  Packer packer = PackerFor(sources, order);
  std::ranges::transform(sources, packer.parts, StoredMatrix::Of);
  std::vector<uint32_t> words(packer.target.bytes() / 4);
  for (size_t i = 0; i < packer.target.factors_at / 4; ++i) words[i] = packer.Word(i);
  for (int row = 0; packer.target.has_factors() && row < RoundUp(rows, kSupertileRows); ++row) {
    words[packer.FactorOffset(row) / 4] = BitCast<uint32_t>(packer.Factor(row, 0, 1));
  }
  packer.target.data = reinterpret_cast<const std::byte*>(words.data());
  std::vector<Bf16> weights;
  for (int i = 0; i < rows * columns; ++i) {
    weights.push_back(packer.target.At(i / columns, i % columns));
  }
  return weights;
}

TEST(Packing, KeepsEveryWeightOfEveryFormatAndPadsWithZeros) {
  Random random;
  for (const Storage& storage : test::AllStorages()) {
    if (storage.generated || storage.quantize != MatrixSource::Quantize::kNo) continue;
    for (const int least_columns : {80, 128}) {
      const int rows = 37, columns = storage.FitColumns(least_columns),
                pitch = RoundUp(columns, 64);
      const RandomMatrix matrix(storage, rows, columns, random);
      const reference::Values stored = reference::Weights(matrix.source());
      reference::Values padded(64 * pitch);
      for (int i = 0; i < rows * columns; ++i)
        padded[i / columns * pitch + i % columns] = stored[i];
      EXPECT_TRUE(test::Matches(RoundTrip({matrix.source()}, {}, 64, pitch), padded, pitch))
          << storage.name() << " with " << columns << " columns";
    }
  }
}

// The rows of a gate and an up alternate in the file, and each row has a range of its own.
TEST(Packing, KeepsMxfp4ScalesOverTwentyNineOctavesOfARow) {
  constexpr int kRows = 16, kGroups = 30, kColumns = 32 * kGroups;
  Random random;
  const RandomMatrix whole({.format = WeightFormat::Table(32), .layout = Layout::kMxfp4}, 2 * kRows,
                           kColumns, random);
  std::vector<std::byte> scales;
  for (int i = 0; i < 2 * kRows * kGroups; ++i) {
    scales.push_back(static_cast<std::byte>(40 + 5 * (i / kGroups) + 7 * i % kGroups));
  }
  MatrixSource source = whole.source();
  source.scales = scales;
  const reference::Values stored = reference::Weights(source);
  source.shape.rows = kRows;
  for (const int part : {0, 1}) {
    source.interleaving = {2, part};
    reference::Values expected;
    for (int i = 0; i < kRows * kColumns; ++i) {
      expected.push_back({stored[(i / kColumns * 2 + part) * kColumns + i % kColumns].value});
    }
    EXPECT_TRUE(test::Matches(RoundTrip({source}, {}, kRows, kColumns), expected, kColumns));
  }
}

TEST(Packing, EveryFormatHasExactlyOneMixedLoop) {
  Random random;
  for (const Storage& storage : test::AllStorages()) {
    for (const int least_columns : {80, 96, 128}) {
      const RandomMatrix matrix(storage, 1, storage.FitColumns(least_columns), random);
      const TileFormat format = TileFormatFor(matrix.source().loaded_shape());
      const auto takes = [&](const MixedLoop& loop) { return loop.Takes(format); };
      EXPECT_EQ(std::ranges::count_if(kMixedLoops, takes), 1) << storage.name();
    }
  }
}

TEST(Packing, KeepsEachPartOfAMixedStackAsItIsAlone) {
  Random random;
  const RandomMatrix fp8(Storage::Bytes(WeightFormat::Fp8(0)), 128, 256, random),
      table(Storage::Gguf(GgufType::kIq4Xs), 128, 256, random),
      nvfp4(Storage::Nvfp4(), 64, 256, random);
  const auto check = [&](const std::vector<MatrixSource>& sources, RowOrder order) {
    std::vector<Bf16> joined, wanted;
    for (const MatrixSource& source : sources) {
      std::ranges::copy(RoundTrip({source}, {}, source.shape.rows, 256),
                        std::back_inserter(joined));
    }
    const int rows = static_cast<int>(joined.size() / 256);
    for (int row = 0; row < rows; ++row) {
      std::copy_n(&joined[order.Source(row, rows) * 256], 256, std::back_inserter(wanted));
    }
    EXPECT_EQ(RoundTrip(sources, order, rows, 256), wanted);
  };
  check({fp8.source(), table.source(), nvfp4.source()}, {});
  check({table.source(), fp8.source(), nvfp4.source()}, {RowOrder::Kind::kPairedHalves, 64});
  check({table.source(), fp8.source()}, {RowOrder::Kind::kPairedParts});
}

TEST(Packing, StacksPartsInTheGivenOrder) {
  Random random;
  const Storage storage{WeightFormat::Affine()};
  const RandomMatrix first(storage, 32, 64, random), second(storage, 32, 64, random);
  const std::vector<MatrixSource> sources = {first.source(), second.source()};
  std::vector<Bf16> joined = RoundTrip({sources[0]}, {}, 32, 64);
  std::ranges::copy(RoundTrip({sources[1]}, {}, 32, 64), std::back_inserter(joined));

  const auto in_eights = [&](const std::vector<int>& first_rows) {
    std::vector<Bf16> weights;
    for (const int row : first_rows) {
      weights.insert(weights.end(), joined.begin() + row * 64, joined.begin() + (row + 8) * 64);
    }
    return weights;
  };
  EXPECT_EQ(RoundTrip(sources, {RowOrder::Kind::kJoined}, 64, 64), joined);
  EXPECT_EQ(RoundTrip(sources, {RowOrder::Kind::kPairedParts}, 64, 64),
            in_eights({0, 32, 8, 40, 16, 48, 24, 56}));
  EXPECT_EQ(RoundTrip(sources, {RowOrder::Kind::kPairedHalves, 32}, 64, 64),
            in_eights({0, 16, 8, 24, 32, 48, 40, 56}));
}

TEST(Packing, TargetUndoesSource) {
  for (const RowOrder order :
       {RowOrder{}, {RowOrder::Kind::kPairedParts}, {RowOrder::Kind::kPairedHalves, 48}}) {
    for (int row = 0; row < 96; ++row) EXPECT_EQ(order.Target(order.Source(row, 96), 96), row);
  }
}

TEST(Packing, StacksFormatsThatDifferOnlyWhereATileOrBandEnds) {
  Random random;
  const auto stacks = [&](const Storage& a, const Storage& b, int rows = 16, RowOrder order = {}) {
    const RandomMatrix first(a, rows, 128, random), second(b, rows, 128, random);
    return CanStack(std::vector{first.source(), second.source()}, order);
  };
  const Storage nf4{WeightFormat::Table()}, affine4{WeightFormat::Affine()};
  EXPECT_TRUE(stacks(nf4, {.format = WeightFormat::Table(128), .nested = true}));
  EXPECT_TRUE(stacks(affine4, {WeightFormat::Affine(4, 128, FloatType::kF16)}));
  EXPECT_FALSE(stacks(nf4, {.format = WeightFormat::Table(), .fp4 = true}));
  const std::vector<Storage> shuffled = test::ShuffledStorages();
  EXPECT_FALSE(stacks(shuffled[0], shuffled[0]));
  EXPECT_TRUE(stacks(shuffled[1], shuffled[1]));
  EXPECT_FALSE(stacks(nf4, {WeightFormat::Dense()}));
  EXPECT_FALSE(stacks(affine4, {WeightFormat::Affine(6)}));
  EXPECT_TRUE(stacks(affine4, nf4, kBandRows));
  EXPECT_FALSE(stacks(nf4, {.format = WeightFormat::Table(), .fp4 = true}, kBandRows));
  EXPECT_TRUE(stacks(affine4, nf4, 16, {RowOrder::Kind::kPairedParts}));
  EXPECT_FALSE(stacks(affine4, nf4, 24, {RowOrder::Kind::kPairedParts}));
}

TEST(Packing, RoundsTheNf4TableBetterThanPlainRounding) {
  std::array<float, 16> table;
  for (int code = 0; code < 16; ++code) table[code] = Nf4Value(code);
  const RoundedTable rounded = RoundTable(table);
  double plain = 0, scaled = 0;
  for (int code = 0; code < 16; ++code) {
    plain += std::pow(ToFloat(ToBf16(table[code])) - table[code], 2);
    scaled += std::pow(ToFloat(rounded.values[code]) / rounded.factor - table[code], 2);
  }
  EXPECT_LT(scaled, plain / 2);
}

}  // namespace
}  // namespace nibble::cuda
