// What needs no device: the refusals of each Spec, and the arithmetic that both devices share.
#include <climits>
#include <cmath>
#include <numbers>

#include "kernels/reference/linear.h"
#include "kernels/spec/device.h"
#include "kernels/spec/quantize.h"
#include "tests/kernels/support/random.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

using Quantize = MatrixSource::Quantize;
using Scaling = RopeScaling::Kind;

// Applies a change to a copy `p` of valid parameters, and expects an error that has this text.
#define EXPECT_REFUSED(valid, text, ...)                                      \
  do {                                                                        \
    auto p = (valid);                                                         \
    EXPECT_OK(p.Validate());                                                  \
    __VA_ARGS__;                                                              \
    EXPECT_THAT(Validated<decltype(p)>::Create(p).status(), FailsWith(text)); \
  } while (false)

template <class Params>
void ExpectSizesChecked(const Params& valid, int Params::*rows, const std::string& rows_name) {
  EXPECT_REFUSED(valid, rows_name + " must be positive", p.*rows = 0);
  EXPECT_REFUSED(valid, rows_name + " must be positive", p.*rows = -1);
  EXPECT_REFUSED(valid, "columns must be positive", p.columns = 0);
  EXPECT_REFUSED(valid, "overflows", p.*rows = p.columns = INT_MAX);
}

TEST(SpecTest, RowKernelsRefuseZeroAndOverflowingSizes) {
  ExpectSizesChecked(RmsNormParams{3, 5, 0}, &RmsNormParams::rows, "rows");
  ExpectSizesChecked(GatedActivationParams{3, 5}, &GatedActivationParams::rows, "rows");
  ExpectSizesChecked(AddParams{3, 5}, &AddParams::rows, "rows");
  ExpectSizesChecked(SoftCapParams{3, 5, 30}, &SoftCapParams::rows, "rows");
  ExpectSizesChecked(BankShape{2, 3, 5}, &BankShape::rows, "rows");
  ExpectSizesChecked(GatherParams{3, 4, 5}, &GatherParams::input_rows, "input_rows");
  ExpectSizesChecked(GatherParams{3, 4, 5}, &GatherParams::output_rows, "output_rows");
  ExpectSizesChecked(MatrixShape{3, 5}, &MatrixShape::rows, "rows");
  const ConvertParams convert{7, FloatType::kF16, FloatType::kF32};
  EXPECT_REFUSED(convert, "elements must be positive", p.elements = 0);
  EXPECT_REFUSED(convert, "overflows", p.elements = INT64_MAX / 2);
}

TEST(SpecTest, SizesDoNotWrapAt32Bits) {
  constexpr int kSide = 1 << 17;
  constexpr size_t kSquare = size_t{1} << 34;
  const MatrixShape matrix{kSide, kSide, WeightFormat::Affine(3, 32)};
  const CacheShape cache{kSide, 16, 32, 256};
  EXPECT_EQ(matrix.data_bytes(), kSquare / 8 * 3);
  EXPECT_EQ(matrix.scale_count(), kSquare / 32);
  EXPECT_EQ((LinearParams{kSide, matrix, false, FloatType::kF32}.output_bytes()), kSquare * 4);
  EXPECT_EQ((EmbeddingParams{kSide, matrix}.output_elements()), kSquare);
  EXPECT_EQ((RmsNormParams{kSide, kSide}.output_elements()), kSquare);
  EXPECT_EQ((GatedActivationParams{kSide, kSide}.output_elements()), kSquare);
  EXPECT_EQ((AddParams{kSide, kSide}.output_elements()), kSquare);
  EXPECT_EQ((GatherParams{1, kSide, kSide}.output_elements()), kSquare);
  EXPECT_EQ((RopeParams{kSide, 512, {.head_dim = 256}}.output_elements()), kSquare);
  EXPECT_EQ((CacheAppendParams{1, cache}.output_bytes()), kSquare * 4);
  EXPECT_EQ((AttentionParams{kSide, 1, 0, 1, 512, cache}.output_elements()), kSquare);
  EXPECT_EQ((SoftCapParams{kSide, kSide}.output_elements()), kSquare);
  const BankProduct product{{kSide, 8, 2}, {8, kSide, kSide}};
  EXPECT_EQ(product.workspace_bytes(), kSquare * 12 + 256);
  EXPECT_EQ(SelectedGateUpParams{product}.output_elements(), kSquare * 2);
  EXPECT_EQ(SelectedReduceParams{product}.output_elements(), kSquare);
  EXPECT_EQ(GroupedLinearParams{product}.output_bytes(), kSquare * 8);
  EXPECT_EQ((ExpertCombineParams{product.routes, kSide}.output_elements()), kSquare);
}

TEST(SpecTest, RmsNormRefusesBadEps) {
  for (const float eps : {-1e-6f, INFINITY, NAN}) {
    EXPECT_REFUSED((RmsNormParams{3, 5, 0}), "eps", p.eps = eps);
  }
}

TEST(SpecTest, FactorsMustBeFinite) {
  for (const float bad : {INFINITY, -INFINITY, NAN}) {
    EXPECT_REFUSED((AddParams{3, 5}), "add: x_scale", p.x_scale = bad);
    EXPECT_REFUSED((AddParams{3, 5}), "add: scale", p.scale = bad);
    EXPECT_REFUSED((EmbeddingParams{2, {3, 5}}), "scale", p.scale = bad);
  }
  for (const float bad : {0.0f, -1.0f, INFINITY, NAN}) {
    EXPECT_REFUSED((SoftCapParams{3, 5, 30}), "cap must be", p.cap = bad);
  }
}

TEST(SpecTest, RopeRefusals) {
  const RopeParams valid{3, 2, {.head_dim = 64, .rotary_dim = 16, .pairing_dim = 32, .theta = 1e4}};
  EXPECT_REFUSED(valid, "tokens must be positive", p.tokens = 0);
  EXPECT_REFUSED(valid, "heads must be positive", p.heads = 0);
  EXPECT_REFUSED(valid, "overflows", p.tokens = p.heads = 1 << 20);
  EXPECT_REFUSED(valid, "0 < rotary_dim", p.rotation.rotary_dim = 0);
  EXPECT_REFUSED(valid, "rotary_dim <= pairing_dim", p.rotation.rotary_dim = 34);
  EXPECT_REFUSED(valid, "pairing_dim <= head_dim", p.rotation.pairing_dim = 66);
  EXPECT_REFUSED(valid, "rotary_dim must be even", p.rotation.rotary_dim = 15);
  EXPECT_REFUSED(valid, "pairing_dim must be even", p.rotation.pairing_dim = 31);
  for (const float bad : {0.0f, -1.0f, INFINITY, NAN}) {
    EXPECT_REFUSED(valid.rotation, "theta", p.theta = bad);
    EXPECT_REFUSED(valid.rotation, "magnitude", p.magnitude = bad);
    EXPECT_REFUSED(valid.rotation, "factor", p.scaling = {Scaling::kLinear, bad});
    EXPECT_REFUSED(valid.rotation, "original_context", p.scaling = {Scaling::kYarn, 2, bad});
    EXPECT_REFUSED(valid.rotation, "low_freq_factor", p.scaling = {Scaling::kLlama3, 2, 64, bad});
    EXPECT_REFUSED(valid.rotation, "beta_fast", p.scaling = {Scaling::kYarn, 2, 64, 1, 4, bad});
  }
  EXPECT_REFUSED(valid.rotation, "high_freq_factor", p.scaling = {Scaling::kLlama3, 2, 64, 4, 1});
  EXPECT_REFUSED(valid.rotation, "above 1", p.scaling = {Scaling::kYarn, 2, 64}, p.theta = 1);
  EXPECT_REFUSED(valid.rotation, "overflow", p.scaling = {Scaling::kLinear, 1e-320});
}

void ExpectFrequencies(const Rotation& rotation, const std::vector<double>& wanted) {
  const std::vector<double> got = rotation.Frequencies();
  ASSERT_EQ(got.size(), wanted.size());
  for (size_t i = 0; i < got.size(); ++i) EXPECT_NEAR(got[i] / wanted[i], 1, 2e-6) << "pair " << i;
}

TEST(SpecTest, FrequenciesFollowThePairingDim) {
  ExpectFrequencies({8, 8, 8, 1e4}, {1, 0.1, 0.01, 0.001});
  ExpectFrequencies({8, 4, 4, 1e4}, {1, 0.01});
  ExpectFrequencies({8, 4, 8, 1e4}, {1, 0.1});
}

// The numbers are those of ROPE_INIT_FUNCTIONS in transformers.
TEST(SpecTest, ScaledFrequenciesAreThoseOfTransformers) {
  ExpectFrequencies(
      {16, 16, 16, 1e4, {Scaling::kLinear, 4}},
      {0.25, 0.07905694, 0.025, 7.905695e-3, 2.5e-3, 7.905695e-4, 2.5e-4, 7.905695e-5});
  ExpectFrequencies(
      {16, 16, 16, 5e5, {Scaling::kLlama3, 8, 8192}},
      {1, 0.1939228, 0.03760603, 7.292665e-3, 5.24846e-4, 3.428102e-5, 6.64787e-6, 1.289173e-6});
  Rotation yarn{16, 16, 16, 1e6, {Scaling::kYarn, 4, 32768}};
  ExpectFrequencies(
      yarn, {1, 0.1778279, 0.03162278, 4.21756e-3, 5e-4, 4.445699e-5, 7.905694e-6, 1.405853e-6});
  yarn.scaling.truncate = false;
  ExpectFrequencies(yarn, {1, 0.1778279, 0.03162278, 5.51727e-3, 6.07408e-4, 4.445699e-5,
                           7.905694e-6, 1.405853e-6});
}

TEST(SpecTest, AnglesStayExactFarIntoTheContext) {
  // With a theta below 1, a pair can turn more than once a position.
  for (const double theta : {5e5, 0.01}) {
    const Rotation rotation{128, 128, 128, theta};
    const std::vector<double> frequencies = rotation.Frequencies();
    const std::vector<uint64_t> turns = rotation.Turns();
    for (const int position : {0, 1, 131072, 10'000'000}) {
      for (size_t pair = 0; pair < turns.size(); ++pair) {
        const double gap = RopeAngle(turns[pair], position) - position * frequencies[pair];
        EXPECT_NEAR(std::remainder(gap, 2 * std::numbers::pi), 0, 1e-6) << position << " " << pair;
      }
    }
  }
}

TEST(SpecTest, MatrixShapeRefusals) {
  const MatrixShape table{3, 80, WeightFormat::Table()};
  EXPECT_REFUSED(table, "multiple of 16 columns", p.columns = 72);
  EXPECT_REFUSED(table, "4 bits", p.format.bits = 8);
  for (const int block : {-64, 0, 16, 96, 8192}) {
    EXPECT_REFUSED(table, "power of two from 32 to 4096", p.format.group = block);
  }
  const MatrixShape affine{3, 192, WeightFormat::Affine()};
  EXPECT_REFUSED(affine, "does not divide", p.format.group = 128);
  for (const int bits : {0, 1, 7, 9}) EXPECT_REFUSED(affine, "bits", p.format.bits = bits);
  for (const int group : {0, 16, 96})
    EXPECT_REFUSED(affine, "32, 64 or 128", p.format.group = group);
}

TEST(SpecTest, MatrixSourceRefusals) {
  Random random;
  const RandomMatrix nested({.format = WeightFormat::Table(), .nested = true}, 3, 80, random);
  const RandomMatrix affine({WeightFormat::Affine()}, 3, 64, random), dense({}, 3, 80, random);
  const auto shorten = [](std::span<const std::byte>& view) { view = view.subspan(1); };
  for (const RandomMatrix* matrix : {&nested, &affine, &dense}) {
    EXPECT_REFUSED(matrix->source(), "'data'", shorten(p.data));
    EXPECT_REFUSED(matrix->source(), "'scales'", p.scales = p.data);
    EXPECT_REFUSED(matrix->source(), "'biases'", p.biases = p.data);
    EXPECT_REFUSED(matrix->source(), "rows must be positive", p.shape.rows = 0);
  }
  EXPECT_REFUSED(nested.source(), "nested block must be 256", p.nested->block = 128);
  EXPECT_REFUSED(nested.source(), "'nested absmax'", shorten(p.nested->absmax));
  EXPECT_REFUSED(nested.source(), "'nested table'", shorten(p.nested->table));
  EXPECT_REFUSED(affine.source(), "can be nested", p.nested = nested.source().nested);
  EXPECT_REFUSED(affine.source(), "can be quantized", p.quantize = Quantize::kNf4);
  EXPECT_REFUSED(affine.source(), "can be random", p.random = {1, 1});
  EXPECT_REFUSED(dense.source(), "deviation", p.random = {1, NAN});
  EXPECT_REFUSED(dense.source(), "multiple of 64", p.quantize = Quantize::kAffine4);
}

TEST(SpecTest, FormatNames) {
  Random random;
  const auto name = [&](const Storage& storage) {
    return RandomMatrix(storage, 1, 128, random).source().format_name();
  };
  EXPECT_EQ(name({}), "bf16");
  EXPECT_EQ(name({WeightFormat::Dense(FloatType::kF16)}), "f16");
  EXPECT_EQ(name({WeightFormat::Dense(FloatType::kF32)}), "f32");
  EXPECT_EQ(name({WeightFormat::Table()}), "nf4");
  EXPECT_EQ(name({.format = WeightFormat::Table(), .fp4 = true}), "fp4");
  EXPECT_EQ(name({WeightFormat::Affine(3, 128)}), "affine3-g128");
  EXPECT_EQ(name({.quantize = Quantize::kNf4}), "nf4");
  EXPECT_EQ(name({.quantize = Quantize::kAffine4}), "affine4-g64");
  EXPECT_EQ(name({.quantize = Quantize::kFp8}), "fp8");
  EXPECT_EQ(name({.quantize = Quantize::kNvfp4}), "nvfp4");
  EXPECT_EQ(name(Storage::Bytes(WeightFormat::Symmetric(8, 0))), "int8");
  EXPECT_EQ(name(Storage::Gguf(GgufType::kQ80)), "q8_0");
}

TEST(SpecTest, RefusalsOfFp8Nvfp4AndGguf) {
  Random random;
  const RandomMatrix fp8(Storage::Bytes(WeightFormat::Fp8(128), 128), 130, 144, random);
  const RandomMatrix nvfp4(Storage::Nvfp4(), 4, 64, random);
  const RandomMatrix gguf(Storage::Gguf(GgufType::kIq3S), 4, 256, random);
  EXPECT_REFUSED(fp8.source(), "'scales'", p.scale_rows = 256);
  EXPECT_REFUSED(fp8.source(), "at least one row", p.scale_rows = 0);
  EXPECT_REFUSED(fp8.source(), "multiple of 32 columns", p.shape.format.group = 48);
  EXPECT_REFUSED(fp8.source(), "can be permuted", p.stored_rows = {0, 2, 5});
  EXPECT_REFUSED(nvfp4.source(), "global scale is inf", p.global_scale = INFINITY);
  EXPECT_REFUSED(nvfp4.source(), "multiple of 16 columns", p.shape.columns = 72);
  EXPECT_REFUSED(gguf.source(), "iq3_s needs a multiple of 256", p.shape.columns = 128);
  EXPECT_REFUSED(gguf.source(), "'data'", p.shape.rows = 5);
  EXPECT_REFUSED(gguf.source(), "'codebook'", p.codebook = {});
  EXPECT_REFUSED(gguf.source(), "layout", p.gguf_type = GgufType::kQ6K);
  EXPECT_REFUSED(gguf.source(), "whole heads", p.stored_rows = {0, 2, 3});
  EXPECT_REFUSED(gguf.source(), "groups of 32", p.stored_columns = {0, 2, 2, 16});
}

// Between two neighbouring values of a small float, a tie goes to the even code.
TEST(SpecTest, SmallFloatsRoundToNearestEven) {
  const auto check = [](auto narrow, auto widen, uint32_t largest, uint32_t sign) {
    for (uint32_t code = 0; code < largest; ++code) {
      const float tie = (widen(code) + widen(code + 1)) / 2;
      EXPECT_EQ(narrow(widen(code)), code);
      EXPECT_EQ(narrow(std::nextafter(tie, 0.0f)), code);
      EXPECT_EQ(narrow(tie), code + code % 2);
      EXPECT_EQ(narrow(-std::nextafter(tie, INFINITY)), sign + code + 1);
    }
    EXPECT_EQ(narrow(1e9f), largest);
  };
  check(ToE4M3, FromE4M3, 0x7e, 0x80);
  check(ToE2M1, FromE2M1, 7, 8);
  EXPECT_EQ(FromE4M3(1), 0x1p-9f);
  EXPECT_EQ(FromE4M3(0xfe), -448);
  for (int code = 0; code < 16; ++code) EXPECT_EQ(FromE2M1(code), kE2M1[code]);
}

TEST(SpecTest, Nf4TakesTheNearestCodeAndTheLowerInATie) {
  float weights[kQuantizeGroup] = {};
  for (int code = 0; code < 15; ++code) {
    const float midpoint = Nf4Value(code) + Nf4Value(code + 1);  // At an absmax of 2.
    weights[2 * code] = midpoint;
    weights[2 * code + 1] = std::nextafter(midpoint, 2.0f);
  }
  weights[30] = 2;
  weights[31] = -2;
  std::byte codes[kQuantizeGroup / 2];
  EXPECT_EQ(QuantizeNf4(weights, codes), 2);
  for (int code = 0; code < 15; ++code) {
    EXPECT_EQ(static_cast<int>(codes[code]), code << 4 | (code + 1));
  }
  EXPECT_EQ(static_cast<int>(codes[15]), 0xf0);
  EXPECT_EQ(static_cast<int>(codes[31]), 0x77);
}

// Four bits in groups of 64 cost Gaussian weights about 9% in each format, and FP8 under 3%.
TEST(SpecTest, QuantizedWeightsStayNearTheOriginals) {
  MatrixSource source{.shape = {64, 256}, .random = MatrixSource::Random{7, 0.02f}};
  const reference::Values original = reference::Weights(source);
  for (const Quantize quantize :
       {Quantize::kNf4, Quantize::kAffine4, Quantize::kNvfp4, Quantize::kFp8}) {
    source.quantize = quantize;
    const reference::Values quantized = reference::Weights(source);
    double squares = 0, errors = 0;
    for (size_t i = 0; i < original.size(); ++i) {
      squares += std::pow(original[i].value, 2);
      errors += std::pow(original[i].value - quantized[i].value, 2);
    }
    EXPECT_NEAR(std::sqrt(squares / original.size()), 0.02, 0.001);
    EXPECT_NEAR(std::sqrt(errors / squares), quantize == Quantize::kFp8 ? 0.02 : 0.09, 0.01);
  }
}

TEST(SpecTest, LinearAndEmbeddingRefusals) {
  const LinearParams linear{2, {3, 5}};
  EXPECT_REFUSED(linear, "tokens must be positive", p.tokens = 0);
  EXPECT_REFUSED(linear, "does not divide", p.matrix.format = WeightFormat::Affine());
  EXPECT_REFUSED(linear, "overflows", p.tokens = p.matrix.rows = INT_MAX);
  EXPECT_REFUSED(linear, "overflows", p.tokens = p.matrix.columns = INT_MAX);
  EXPECT_REFUSED(linear, "bf16 or f32", p.output = FloatType::kF16);
  const EmbeddingParams embedding{2, {3, 5}};
  EXPECT_REFUSED(embedding, "tokens must be positive", p.tokens = 0);
  EXPECT_REFUSED(embedding, "rows must be positive", p.matrix.rows = 0);
  EXPECT_REFUSED(embedding, "overflows", p.tokens = p.matrix.columns = INT_MAX);
  EXPECT_REFUSED(embedding, "recent_count", p.recent_count = -1);
}

TEST(SpecTest, CacheAndAttentionRefusals) {
  const CacheAppendParams append{3, {.pages = 4, .page_tokens = 16, .kv_heads = 2, .head_dim = 64}};
  EXPECT_REFUSED(append, "tokens must be positive", p.tokens = 0);
  EXPECT_REFUSED(append, "pages must be positive", p.cache.pages = 0);
  EXPECT_REFUSED(append, "page_tokens must be positive", p.cache.page_tokens = 0);
  EXPECT_REFUSED(append, "kv_heads must be positive", p.cache.kv_heads = 0);
  EXPECT_REFUSED(append, "overflows", p.cache.pages = INT_MAX / 8);
  for (const int size : {0, 20, 520}) EXPECT_REFUSED(append, "head_dim", p.cache.head_dim = size);

  const AttentionParams valid{.tokens = 5,
                              .rows = 3,
                              .page_entries = 4,
                              .query_heads = 6,
                              .cache = append.cache,
                              .scale = 1};
  EXPECT_REFUSED(valid, "tokens must be positive", p.tokens = 0);
  EXPECT_REFUSED(valid, "rows must be positive", p.rows = 0);
  EXPECT_REFUSED(valid, "page_entries must be positive", p.page_entries = 0);
  EXPECT_REFUSED(valid, "query_heads must be positive", p.query_heads = 0);
  EXPECT_REFUSED(valid, "kv_heads must be positive", p.cache.kv_heads = 0);
  EXPECT_REFUSED(valid, "multiple of kv_heads", p.query_heads = 5);
  EXPECT_REFUSED(valid, "overflows", p.tokens = INT_MAX);
  EXPECT_REFUSED(valid, "decode_rows", p.decode_rows = -1);
  EXPECT_REFUSED(valid, "decode_rows", p.decode_rows = 4);
  EXPECT_REFUSED(valid, "decode_rows", p.decode_rows = 3, p.tokens = 2);
  EXPECT_REFUSED(valid, "window", p.window = -1);
  for (const float bad : {0.0f, INFINITY, NAN}) EXPECT_REFUSED(valid, "scale", p.scale = bad);
}

TEST(SpecTest, SampleAndScoreRefusals) {
  const SampleParams sample{.rows = 2, .vocabulary = 10, .sampleable = 9, .slots = 3};
  EXPECT_REFUSED(sample, "rows must be positive", p.rows = 0);
  EXPECT_REFUSED(sample, "vocabulary must be positive", p.vocabulary = 0);
  EXPECT_REFUSED(sample, "slots must be positive", p.slots = 0);
  EXPECT_REFUSED(sample, "sampleable", p.sampleable = 0);
  EXPECT_REFUSED(sample, "sampleable", p.sampleable = 11);
  EXPECT_REFUSED(sample, "overflows", p.slots = p.vocabulary = INT_MAX);
  const ScoreParams score{2, 10};
  EXPECT_REFUSED(score, "rows must be positive", p.rows = 0);
  EXPECT_REFUSED(score, "vocabulary must be positive", p.vocabulary = 0);
  EXPECT_REFUSED(score, "overflows", p.rows = p.vocabulary = INT_MAX);
}

template <class Params>
void ExpectRoutesChecked(const Params& valid) {
  EXPECT_REFUSED(valid, "tokens must be positive", p.routes.tokens = 0);
  EXPECT_REFUSED(valid, "experts must be positive", p.routes.experts = 0);
  EXPECT_REFUSED(valid, "top_k must be positive", p.routes.top_k = 0);
  EXPECT_REFUSED(valid, "top_k (5) must not be above experts (4)", p.routes.top_k = 5);
  EXPECT_REFUSED(valid, "experts must be at most 1024", p.routes.experts = kMaxExperts + 1);
  EXPECT_REFUSED(valid, "top_k must be at most 32", p.routes = {3, 64, kMaxTopK + 1});
  EXPECT_REFUSED(valid, "overflows", p.routes.tokens = INT_MAX);
}

template <class Params>
void ExpectProductChecked(const Params& valid) {
  ExpectRoutesChecked(valid);
  EXPECT_REFUSED(valid, "it has 5 experts", p.bank.experts = 5);
  EXPECT_REFUSED(valid, "rows must be positive", p.bank.rows = 0);
  EXPECT_REFUSED(valid, "columns must be positive", p.bank.columns = 0);
  EXPECT_REFUSED(valid, "overflows", p.routes.tokens = p.bank.rows = 1 << 29);
  EXPECT_REFUSED(valid, "overflows", p.routes.tokens = p.bank.columns = 1 << 29);
}

TEST(SpecTest, ExpertKernelRefusals) {
  const Routes routes{3, 4, 2};
  ExpectRoutesChecked(RouterParams{routes});
  ExpectRoutesChecked(RoutePatternParams{routes, RoutePattern::kBalanced});
  ExpectRoutesChecked(ExpertSortParams{routes});
  const ExpertCombineParams combine{routes, 5};
  ExpectRoutesChecked(combine);
  EXPECT_REFUSED(combine, "columns must be positive", p.columns = 0);
  EXPECT_REFUSED(combine, "overflows", p.routes.tokens = p.columns = 1 << 29);

  const BankProduct gated{routes, {4, 5, 6, true}}, plain{routes, {4, 5, 6, false}};
  ExpectProductChecked(SelectedGateUpParams{gated});
  ExpectProductChecked(SelectedReduceParams{plain});
  ExpectProductChecked(GroupedLinearParams{gated});
  EXPECT_REFUSED(SelectedGateUpParams{gated}, "must be gated", p.bank.gated = false);
  EXPECT_REFUSED(SelectedReduceParams{plain}, "must not be gated", p.bank.gated = true);
}

TEST(SpecTest, BankSourceRefusals) {
  const MatrixSource matrix{.shape = {3, 80}, .random = MatrixSource::Random{1, 1}};
  const BankSource valid{std::vector(4, matrix), std::vector(4, matrix)};
  EXPECT_REFUSED(valid, "experts must be positive", p.experts.clear());
  EXPECT_REFUSED(valid, "at most 1024", p = {std::vector(kMaxExperts + 1, matrix)});
  EXPECT_REFUSED(valid, "'up' has 3 matrices, but there are 4", p.up.pop_back());
  EXPECT_REFUSED(valid, "experts[2] is 4 x 80", p.experts[2].shape.rows = 4);
  EXPECT_REFUSED(valid, "up[0] is 3 x 64", p.up[0].shape.columns = 64);
  EXPECT_REFUSED(valid, "experts[1]: matrix: buffer 'data'", p.experts[1].random.reset());
  EXPECT_REFUSED(valid, "up[3]: matrix: quantizing", p.up[3].quantize = Quantize::kNf4);
}

}  // namespace
}  // namespace nibble::test
