#include "kernels/reference/linear.h"

#include "tests/kernels/support/buffer.h"
#include "tests/kernels/support/compare.h"
#include "tests/kernels/support/devices.h"
#include "tests/kernels/support/random.h"

namespace nibble::test {
namespace {

struct Call {
  int tokens;
  bool has_bias = false;
  FloatType output = FloatType::kBf16;
  Alignment alignment = Alignment::kWide;
};

// A random matrix on a device, and its weights by the reference.
class Subject {
 public:
  Subject(Device& device, const Storage& storage, int rows, int least_columns)
      : device_(device),
        rows_(rows),
        columns_(storage.FitColumns(least_columns)),
        name_(absl::StrCat(storage.name(), ", ", rows_, " x ", columns_)) {
    // The source ends here, as it may.
    const RandomMatrix stored(storage, rows_, columns_, random_);
    matrix_ = Must(device.Load(stored.source()));
    weights_ = reference::Weights(stored.source());
    EXPECT_TRUE(matrix_->shape() == stored.source().loaded_shape()) << name_;
  }

  const Matrix& matrix() const { return *matrix_; }

  void CheckLinear(const Call& call) { CheckLinear(call, random_.Bf16s(call.tokens * columns_)); }

  // Each token picks one column, so that no error can hide in a sum.
  void CheckEachWeight() {
    std::vector<Bf16> identity(columns_ * columns_);
    for (int i = 0; i < columns_; ++i) identity[i * columns_ + i] = ToBf16(1);
    CheckLinear({.tokens = columns_, .output = FloatType::kF32}, identity);
  }

  void CheckEmbedding(const std::vector<int32_t>& tokens, const std::vector<int32_t>& sampled,
                      Alignment alignment) {
    const auto spec = Must(EmbeddingSpec::Create(
        {static_cast<int>(tokens.size()), matrix_->shape(), static_cast<int>(sampled.size())}));
    const Buffer<int32_t> ids(device_, tokens, alignment), recent(device_, sampled, alignment);
    const Buffer<Bf16> y(device_, spec->output_elements(), alignment);
    Must(device_.Execute(spec, {ids, recent, matrix_.get(), y}));
    EXPECT_TRUE(
        Matches(y.Read(), reference::Embedding(columns_, tokens, sampled, weights_), columns_))
        << name_;
  }

  // Exactly: the weights are rounded to bf16 before they are scaled.
  void CheckScaledEmbedding(float scale) {
    const Buffer<int32_t> ids(device_, Random().Permutation(rows_));
    const auto embed = [&](float factor) {
      const auto spec = Must(EmbeddingSpec::Create({rows_, matrix_->shape(), 0, factor}));
      const Buffer<Bf16> y(device_, spec->output_elements());
      Must(device_.Execute(spec, {ids, {}, matrix_.get(), y}));
      return y.Read();
    };
    std::vector<Bf16> wanted = embed(1);
    for (Bf16& value : wanted) value = ToBf16(ToFloat(value) * scale);
    EXPECT_TRUE(SameBits(embed(scale), wanted, columns_)) << name_ << ", scale " << scale;
  }

 private:
  void CheckLinear(const Call& call, const std::vector<Bf16>& input) {
    SCOPED_TRACE(absl::StrCat(name_, ", ", call.tokens, " tokens", call.has_bias ? ", bias" : "",
                              call.output == FloatType::kF32 ? ", to f32" : "",
                              call.alignment == Alignment::kElement ? ", unaligned" : ""));
    const LinearPlan plan = device_.Compile(
        Must(LinearSpec::Create({call.tokens, matrix_->shape(), call.has_bias, call.output})));
    EXPECT_TRUE(plan.path == (call.tokens == 1 ? LinearPath::kGemv : LinearPath::kQmm));
    const std::vector<float> biases = random_.Floats(call.has_bias ? rows_ : 0, 10);
    const Buffer<Bf16> x(device_, input, call.alignment);
    const Buffer<float> bias(device_, biases, call.alignment);
    const auto check = [&](const auto& y) {
      Must(device_.Execute(plan, {x, matrix_.get(), bias, y.bytes()}));
      EXPECT_TRUE(Matches(y.Read(), reference::Linear(*plan.spec, input, weights_, biases), rows_));
    };
    if (call.output == FloatType::kF32) {
      check(Buffer<float>(device_, call.tokens * rows_, call.alignment));
    } else {
      check(Buffer<Bf16>(device_, call.tokens * rows_, call.alignment));
    }
  }

  Device& device_;
  const int rows_, columns_;
  const std::string name_;
  Random random_;
  std::unique_ptr<Matrix> matrix_;
  reference::Values weights_;
};

class LinearTest : public DeviceTest {
 protected:
  // Each call also checks that Compile chooses GEMV for one token and QMM for more.
  void CheckGemvAndQmm(const std::vector<Storage>& storages, int rows, int columns) {
    for (const Storage& storage : storages) {
      Subject subject(device(), storage, rows, columns);
      subject.CheckLinear({.tokens = 1});
      subject.CheckLinear({.tokens = 9, .has_bias = true});
    }
  }

  void CheckTokenCounts(std::initializer_list<int> counts, int rows, int columns) {
    for (const Storage& storage : CommonStorages()) {
      Subject subject(device(), storage, rows, columns);
      for (const int tokens : counts) subject.CheckLinear({tokens});
    }
  }
};

TEST_P(LinearTest, DenseAsGemvAndQmm) {
  for (const auto& [rows, columns] : {std::pair{1, 1}, {3, 7}, {17, 65}, {64, 128}, {70, 200}}) {
    CheckGemvAndQmm(DenseStorages(), rows, columns);
  }
}

// Blocks of 32 and 64 number more than 256 here, and so have several nested scales.
TEST_P(LinearTest, BitsAndBytesAsGemvAndQmm) { CheckGemvAndQmm(TableStorages(), 67, 256); }

TEST_P(LinearTest, BlocksThatStraddleRowsAsGemvAndQmm) {
  for (const int columns : {16, 80, 96}) CheckGemvAndQmm(TableStorages(), 211, columns);
}

TEST_P(LinearTest, AffineAsGemvAndQmm) { CheckGemvAndQmm(AffineStorages(), 37, 288); }

TEST_P(LinearTest, ZeroPointsAsGemvAndQmm) { CheckGemvAndQmm(ZeroPointStorages(), 37, 288); }

TEST_P(LinearTest, Fp8Int8AndNvfp4AsGemvAndQmm) {
  for (const int columns : {16, 304}) CheckGemvAndQmm(ByteAndNvfp4Storages(), 150, columns);
}

TEST_P(LinearTest, GgufAsGemvAndQmm) { CheckGemvAndQmm(GgufStorages(), 37, 288); }

TEST_P(LinearTest, RowsAndColumnsThatAFileHasPermuted) {
  std::vector<Storage> storages = GgufStorages();
  storages.insert(storages.end(), {{}, {.quantize = MatrixSource::Quantize::kNvfp4}});
  for (Storage& storage : storages) {
    storage.stored_rows = {.first = 4, .outer = 2, .inner = 3, .run = 2};
    Subject(device(), storage, 28, 256).CheckEachWeight();
    storage.stored_columns = {.first = 64, .outer = 3, .inner = 2, .run = 32};
    Subject(device(), storage, 28, 256).CheckEachWeight();
  }
}

// Returns the products of some tokens with a source, in fp32.
std::vector<float> Products(Device& device, const MatrixSource& source,
                            const std::vector<Bf16>& input) {
  const auto matrix = Must(device.Load(source));
  const int tokens = static_cast<int>(input.size()) / source.shape.columns;
  const auto spec = Must(LinearSpec::Create({tokens, matrix->shape(), false, FloatType::kF32}));
  const Buffer<Bf16> x(device, input);
  const Buffer<float> y(device, static_cast<size_t>(tokens) * source.shape.rows);
  Must(device.Execute(device.Compile(spec), {x, matrix.get(), {}, y.bytes()}));
  return y.Read();
}

TEST_P(LinearTest, InterleavedRowsAndMatricesByColumn) {
  constexpr int kRows = 21, kColumns = 128;
  const Storage mxfp4{.format = WeightFormat::Table(32), .layout = Layout::kMxfp4};
  const Storage quantized{.quantize = MatrixSource::Quantize::kAffine4};
  Random random;
  const std::vector<Bf16> x = random.Bf16s(3 * kColumns);
  for (const auto& [storage, interleaving] : {std::pair{mxfp4, Interleaving{2, 0}},
                                              {mxfp4, {2, 1}},
                                              {{}, {2, 1}},
                                              {{}, {1, 0, true}},
                                              {{}, {2, 1, true}},
                                              {quantized, {2, 0, true}}}) {
    const RandomMatrix whole(storage, kRows * interleaving.parts, kColumns, random);
    MatrixSource source = whole.source();
    source.shape.rows = kRows;
    source.interleaving = interleaving;
    const LinearParams params{3, source.shape, false, FloatType::kF32};
    EXPECT_TRUE(Matches(Products(device(), source, x),
                        reference::Linear(params, x, reference::Weights(source), {}), kRows))
        << storage.name();
  }
}

TEST_P(LinearTest, ANanOfEightBitsSpoilsItsRowAlone) {
  Random random;
  for (const Storage& storage : {Storage::Bytes(WeightFormat::Fp8(0)),
                                 Storage::Bytes(WeightFormat::Fp8(128), 128), Storage::Nvfp4()}) {
    const RandomMatrix matrix(storage, 20, 256, random);
    MatrixSource source = matrix.source();
    auto& view = storage.layout == Layout::kNvfp4 ? source.scales : source.data;
    std::vector<std::byte> bytes(view.begin(), view.end());
    bytes[bytes.size() / 20 * 10 - 3] = std::byte{0xff};
    view = bytes;
    const std::vector<float> y = Products(device(), source, random.Bf16s(256));
    for (int row = 0; row < 20; ++row) EXPECT_EQ(std::isnan(y[row]), row == 9) << storage.name();
  }
}

// The CPU turns a K-quant's activations into integers, under one step for 256 of them.
TEST_P(LinearTest, KQuantsTakeActivationsOfAnySize) {
  Random random;
  const RandomMatrix matrix(Storage::Gguf(GgufType::kQ6K), 20, 256, random);
  std::vector<Bf16> x;
  for (const float size : {0.0f, 1e-20f, 1e20f, 1.0f}) {
    std::ranges::copy(random.Bf16s(256, size), std::back_inserter(x));
  }
  x.back() = ToBf16(3000);
  const LinearParams params{4, matrix.source().shape, false, FloatType::kF32};
  EXPECT_TRUE(Matches(Products(device(), matrix.source(), x),
                      reference::Linear(params, x, reference::Weights(matrix.source()), {}), 20));
  for (const float spoiled : {NAN, INFINITY}) {
    x[300] = ToBf16(spoiled);
    const std::vector<float> y = Products(device(), matrix.source(), x);
    for (int i = 0; i < 80; ++i) EXPECT_EQ(std::isfinite(y[i]), i / 20 != 1) << i;
  }
}

TEST_P(LinearTest, KQuantsTakeTheLargestCodesAndScalesWithEqualActivations) {
  std::vector<std::byte> block(TraitsOf(GgufType::kQ6K).block_bytes);
  std::fill_n(&block[192], 16, std::byte{0x80});
  block[209] = std::byte{0x3c};  // d is 1, so each weight is -128 * -32.
  const std::vector<float> y =
      Products(device(), GgufMatrix(GgufType::kQ6K, 1, 256, block), std::vector(256, ToBf16(255)));
  EXPECT_EQ(y[0], 256.0f * 4096 * 255);
}

TEST_P(LinearTest, ImportedFormatsAndShuffledColumnsInEveryKernel) {
  for (const auto list : {ImportedStorages, ShuffledStorages}) {
    for (const Storage& storage : list()) {
      Subject subject(device(), storage, 131, 288);
      for (const int tokens : {1, 3, 9, 33, 130}) subject.CheckLinear({tokens});
      subject.CheckLinear({.tokens = 5, .alignment = Alignment::kElement});
      Subject(device(), storage, 19, 160).CheckEachWeight();
      for (const int columns : {320, 14336, 16448}) {
        Subject wide(device(), storage, 40, columns);
        for (const int tokens : {1, 2}) wide.CheckLinear({tokens});
      }
    }
  }
}

// On CUDA, another kernel first pads or reorders these inputs.
TEST_P(LinearTest, RaggedAndShuffledColumnsAsGemvAndQmm) {
  CheckGemvAndQmm({{WeightFormat::Dense()}, ShuffledStorages().back()}, 37, 100);
}

TEST_P(LinearTest, QuantizedAtLoadAsGemvAndQmm) {
  CheckGemvAndQmm(QuantizedAtLoadStorages(), 70, 192);
}

TEST_P(LinearTest, EachWeightByItself) {
  for (const Storage& storage : AllStorages()) Subject(device(), storage, 19, 80).CheckEachWeight();
}

TEST_P(LinearTest, TokenCounts) { CheckTokenCounts({1, 2, 3, 4, 5, 8, 9, 17, 33, 65}, 131, 320); }

TEST_P(LinearTest, LargeTokenCounts) { CheckTokenCounts({64, 128, 130, 300, 530}, 145, 192); }

TEST_P(LinearTest, RowCounts) {
  for (const int rows : {1, 2, 15, 16, 17, 63, 64, 129}) CheckTokenCounts({1, 7, 40}, rows, 128);
}

TEST_P(LinearTest, LargeColumnCounts) {
  CheckTokenCounts({1, 8, 17, 65, 130}, 35, 4096);
  CheckTokenCounts({1, 9}, 17, 14336);
}

TEST_P(LinearTest, LargeRowCounts) { CheckTokenCounts({1, 8, 33, 130}, 5000, 128); }

TEST_P(LinearTest, LargeInBothDirections) { CheckTokenCounts({1, 9}, 1100, 1088); }

TEST_P(LinearTest, BiasOutputTypeAndAlignment) {
  for (const Storage& storage : CommonStorages()) {
    Subject subject(device(), storage, 40, 128);
    for (const int tokens : {1, 9, 70}) {
      for (const Alignment alignment : {Alignment::kWide, Alignment::kElement}) {
        subject.CheckLinear({tokens, true, FloatType::kBf16, alignment});
        subject.CheckLinear({tokens, true, FloatType::kF32, alignment});
        subject.CheckLinear({tokens, false, FloatType::kF32, alignment});
      }
    }
  }
}

TEST_P(LinearTest, WeightsStayQuantized) {
  for (const Storage& storage : CommonStorages()) {
    const MatrixShape shape{256, 512, storage.format};
    const size_t bytes = Subject(device(), storage, shape.rows, shape.columns).matrix().bytes();
    EXPECT_GE(bytes, shape.data_bytes()) << storage.name();
    EXPECT_LE(bytes, 1.1 * (shape.data_bytes() + 4 * shape.scale_count())) << storage.name();
  }
}

TEST_P(LinearTest, PopularFormatsTakeAtMostAnEighthMoreThanInTheirFiles) {
  Random random;
  for (const Storage& storage :
       {Storage::Bytes(WeightFormat::Fp8(0)), Storage::Bytes(WeightFormat::Fp8(128), 128),
        Storage::Nvfp4(), Storage::Gguf(GgufType::kQ4K), Storage::Gguf(GgufType::kQ5K),
        Storage::Gguf(GgufType::kQ6K), Storage::Gguf(GgufType::kQ80)}) {
    const RandomMatrix stored(storage, 64, 2048, random);
    const MatrixSource& source = stored.source();
    EXPECT_LE(Must(device().Load(source))->bytes(),
              1.12 * (source.data.size() + source.scales.size()))
        << storage.name();
  }
}

TEST_P(LinearTest, EmbeddingInEveryFormat) {
  const std::vector<int32_t> every_row = Random().Permutation(67);
  for (const Storage& storage : AllStorages()) {
    Subject subject(device(), storage, 67, 201);
    subject.CheckEmbedding(every_row, {}, Alignment::kWide);
    subject.CheckEmbedding({-3, 66, -1, 0, 66}, {5, 9, 64}, Alignment::kElement);
  }
}

TEST_P(LinearTest, ScaledEmbedding) {
  for (const Storage& storage : CommonStorages()) {
    Subject subject(device(), storage, 19, 201);
    for (const float scale : {12.0f, 33.941125f}) subject.CheckScaledEmbedding(scale);
  }
}

NIBBLE_TEST_ON_EVERY_DEVICE(LinearTest);

// The tolerances would be worthless if they let such slips through.
TEST(LinearToleranceTest, CatchesOneDroppedOrMisplacedTermInALongRow) {
  constexpr int kRows = 35, kColumns = 4096;
  Random random;
  for (const Storage& storage : CommonStorages()) {
    const RandomMatrix stored(storage, kRows, kColumns, random);
    const reference::Values weights = reference::Weights(stored.source());
    const LinearParams params{1, stored.source().shape};
    std::vector<Bf16> x = random.Bf16s(kColumns);
    x[100] = ToBf16(2);
    x[101] = ToBf16(0);
    const reference::Values wanted = reference::Linear(params, x, weights, {});
    const auto passes = [&] {
      std::vector<Bf16> got;
      for (const auto& y : reference::Linear(params, x, weights, {}))
        got.push_back(ToBf16(y.value));
      return Matches(got, wanted, kRows);
    };
    EXPECT_TRUE(passes()) << storage.name();
    std::swap(x[100], x[101]);
    EXPECT_FALSE(passes()) << storage.name();
    x[101] = ToBf16(0);
    EXPECT_FALSE(passes()) << storage.name();
  }
}

}  // namespace
}  // namespace nibble::test
