// The host's side of an epilogue.
#include "kernels/cuda/matmul/epilogue.h"

#include <gtest/gtest.h>

#include "kernels/cuda/matmul/sm90/plan.h"

namespace nibble::cuda {
namespace {

constexpr int kRows = 32;

class Epilogues : public testing::Test {
 protected:
  alignas(16) Bf16 values_[4 * kRows] = {};
  alignas(16) float floats_[4 * kRows] = {};
  int32_t integers_[8] = {};

  Epilogue Qkv() {
    return Epilogue::Qkv({.q = values_,
                          .query_heads = 2,
                          .cache = {values_, 1, 8},
                          .positions = integers_,
                          .places = integers_ + 4});
  }
};

TEST_F(Epilogues, TheFastFormsTakeOnlyPlainGatedAndResidualOutput) {
  using enum BlockSize;
  EXPECT_TRUE(CanStoreLines(Epilogue::Store(values_), kRows, kHalfSm));
  EXPECT_TRUE(CanStoreLines(Epilogue::Gated(values_, Activation::kSilu), kRows, kHalfSm));
  EXPECT_TRUE(CanStoreLines(Epilogue::Gated(values_, Activation::kGeluTanh), kRows, kHalfSm));
  EXPECT_TRUE(CanStoreLines(Epilogue::Residual(values_, {}), kRows, kWholeSm));
  EXPECT_FALSE(CanStoreLines(Epilogue::Residual(values_, {}), kRows, kHalfSm));

  Epilogue with_bias = Epilogue::Store(values_), with_addend = with_bias;
  with_bias.bias = floats_;
  with_addend.addend = values_;
  EXPECT_TRUE(CanStoreLines(with_bias, kRows, kHalfSm));
  for (const Epilogue& other :
       {with_addend, Epilogue::Store(values_ + 1), Epilogue::Store(floats_), Qkv()}) {
    EXPECT_FALSE(CanStoreLines(other, kRows, kWholeSm));
  }
  EXPECT_FALSE(CanStoreLines(Epilogue::Store(values_), kRows + 8, kWholeSm));
}

TEST_F(Epilogues, FromTokenMovesEveryArrayThatIsByToken) {
  EXPECT_EQ(Epilogue::Store(floats_).FromToken(3, kRows).y, floats_ + 3 * kRows);
  EXPECT_EQ(Epilogue::Gated(values_, Activation::kSilu).FromToken(3, kRows).y,
            values_ + 3 * kRows / 2);

  const Epilogue residual =
      Epilogue::Residual(values_, {floats_, values_, floats_}).FromToken(3, kRows);
  EXPECT_EQ(residual.y, values_ + 3 * kRows);
  EXPECT_EQ(residual.next_norm.weight, floats_);
  EXPECT_EQ(residual.next_norm.scaled, values_ + 3 * kRows);
  EXPECT_EQ(residual.next_norm.squares, floats_ + 3 * kRows / kColumnsPerSquare);
  EXPECT_EQ(residual.addend, nullptr);

  Epilogue qkv = Qkv();
  qkv.bias = floats_;
  qkv.addend = values_;
  qkv = qkv.FromToken(3, kRows);
  EXPECT_EQ(qkv.y, values_ + 3 * 2 * 8);
  EXPECT_EQ(qkv.positions, integers_ + 3);
  EXPECT_EQ(qkv.places, integers_ + 4 + 3);
  EXPECT_EQ(qkv.addend, values_ + 3 * kRows);
  EXPECT_EQ(qkv.bias, floats_);
  EXPECT_EQ(qkv.cache.data, values_);
}

}  // namespace
}  // namespace nibble::cuda
