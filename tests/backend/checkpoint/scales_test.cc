// The scales of FP8, int8 and NVFP4: the shapes that they come in, and their faults.
// weights_test.cc holds the unchanged checkpoints to their producers' values.
#include <cmath>
#include <limits>
#include <numeric>

#include "backend/checkpoint/formats.h"
#include "tests/backend/checkpoint/edited.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

using testing::AllOf;

const std::string kKey = "model.layers.1.self_attn.k_proj";  // It is 64 x 192 in qwen3-fp8.
const std::string kExpert = "model.layers.1.mlp.experts.1.down_proj";
const std::string kMlxExperts = "model.layers.1.experts.switch_glu.down_proj";

// A checkpoint of each producer, and one of its global scales.
const std::pair<const char*, std::string> kGlobalScales[] = {
    {"qwen3.5-moe-nvfp4", "lm_head.weight_scale_2"},
    {"qwen3-moe-nvfp4", kExpert + ".weight_global_scale"},
    {"gemma4-moe-nvfp4", kMlxExperts + ".global_scale"},
    {"gemma3-fp8", kKey + ".weight_scale"}};

Edited::Entry Floats(std::vector<int64_t> shape, const std::vector<float>& values) {
  return {"F32", std::move(shape), std::string(AsText(std::as_bytes(std::span(values))))};
}

// Returns the scales 1, 2, 3 and so on.
Edited::Entry Counting(const std::vector<int64_t>& shape) {
  std::vector<float> values(std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies()));
  std::iota(values.begin(), values.end(), 1);
  return Floats(shape, values);
}

TEST(Scales, AGridThatTheBlockSizeContradictsIsNamed) {
  const std::string name = kKey + ".weight_scale_inv";
  for (const std::vector<int64_t>& shape :
       {std::vector<int64_t>{2, 1}, {1, 1}, {1, 3}, {64, 1}, {0, 2}, {1, 1, 2}}) {
    EXPECT_THAT(Edited("qwen3-fp8").Set(name, Counting(shape)).Open(),
                AllOf(FailsWith("model.safetensors: tensor " + name),
                      FailsWith("each block of 128 x 128 in weights of shape [64, 192]")));
  }
  EXPECT_THAT(Edited("qwen3-fp8").InConfig("      128,\n", "      64,\n").Open(),
              FailsWith("each block of 64 x 128"));
  EXPECT_THAT(Edited("gemma3-fp8").InConfig("  16,\n", "  8,\n").Open(), FailsWith("8 x 32"));
  EXPECT_THAT(Edited("llama-fp8").InConfig("size\": 64", "size\": 32").Open(),
              FailsWith("32 x 32"));
}

TEST(Scales, ARowOfScalesIsNotTakenForAColumn) {
  EXPECT_THAT(Edited("mixtral-w8a8").Set(kKey + ".weight_scale", Counting({1, 64})).Open(),
              FailsWith("is F32 [1, 64], which is not a scale for each tensor, row or block"));
}

TEST(Scales, AMissingOneIsNamed) {
  for (const auto& [model, name] : kGlobalScales) {
    EXPECT_THAT(Edited(model).Remove(name).Open(), FailsWith(name));
  }
  EXPECT_THAT(Edited("qwen3-fp8").Remove(kKey + ".weight_scale_inv").Open(),
              FailsWith(kKey + ".weight_scale_inv"));
  EXPECT_THAT(Edited("qwen3-moe-nvfp4").Remove(kExpert + ".weight_scale").Open(),
              FailsWith(kExpert + ".weight_scale"));
}

TEST(Scales, AFaultyGlobalScaleIsNamedUnlessOnlyHeadersAreRead) {
  for (const auto& [model, name] : kGlobalScales) {
    Edited checkpoint(model);
    const std::vector<int64_t> shape = checkpoint.Get(name).shape;
    for (const float faulty : {0.0f, std::numeric_limits<float>::infinity(), std::nanf("")}) {
      std::vector<float> values(shape.empty() ? 1 : shape[0], 1);
      values.back() = faulty;
      EXPECT_THAT(checkpoint.Set(name, Floats(shape, values)).Open(), FailsWith(name + " holds "));
    }
    const TempFolder folder;
    checkpoint.Write(folder);
    const FolderCheckpoint headers(folder.path(), /*headers_only=*/true);
    EXPECT_OK(headers.OpenWeights(LoadModelSpec(headers).value(), MatrixSource::Quantize::kNo));
    EXPECT_THAT(checkpoint.Set(name, Counting({3})).Open(), FailsWith(name + " is F32 [3]"));
  }
}

TEST(Scales, OneByteTensorsMustHaveAllTheirBytes) {
  for (const char* suffix : {".weight", ".weight_scale_inv"}) {
    Edited checkpoint("qwen3.5-moe-fp8");
    const std::string name = absl::StrCat("model.language_model.layers.1.self_attn.k_proj", suffix);
    Edited::Entry cut = checkpoint.Get(name);
    cut.bytes.pop_back();
    EXPECT_THAT(checkpoint.Set(name, cut).Open(), AllOf(FailsWith(name), FailsWith("not match")));
  }
}

TEST(Scales, ZeroPointsOfInt8MustBeZero) {
  const auto with_zero_points = [](char value) {
    const Edited::Entry zeros{"I8", {64, 1}, std::string(64, value)};
    return Edited("mixtral-w8a8").Set(kKey + ".weight_zero_point", zeros).Open();
  };
  EXPECT_OK(with_zero_points(0));
  EXPECT_THAT(with_zero_points(1), FailsWith("asymmetric W8A8"));
}

// Returns the first weight of each row of a fused bank whose codes are all 1, so that it is the
// row's scale. The bank has two experts, each with a gate and an up projection of 3 rows.
std::vector<float> RowScales(const std::vector<int64_t>& grid,
                             const Conventions& conventions = {}) {
  const TempFolder folder;
  Edited("llama-f16")
      .Set("bank", {"F8_E4M3", {2, 6, 32}, std::string(2 * 6 * 32, '\x38')})
      .Set("bank_scale_inv", Counting(grid))
      .Write(folder);
  const auto tensors = TensorTable::Open(folder.path(), {{"model.safetensors"}});
  DecodedScales decoded;
  const auto pieces = ReadStack(*tensors, conventions, "bank", {2, 3, 32, true}, 2, decoded);
  EXPECT_OK(pieces);
  std::vector<float> scales;
  for (const MatrixSource& piece : pieces.value_or(Pieces())) {
    for (int row = 0; row < 3; ++row) scales.push_back(Decode(piece)[row * 32]);
  }
  return scales;
}

TEST(Scales, AFusedBankHasThemByBankExpertHalfRowOrBlock) {
  using Scales = std::vector<float>;
  EXPECT_EQ(RowScales({}), Scales(12, 1));
  EXPECT_EQ(RowScales({2}), (Scales{1, 1, 1, 1, 1, 1, 2, 2, 2, 2, 2, 2}));
  EXPECT_EQ(RowScales({2, 2, 1}), (Scales{1, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4}));
  EXPECT_EQ(RowScales({2, 6, 1}), (Scales{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12}));
  const Conventions pairs{.blocks = {ScaleBlock{2, 32}}, .has_only_blocks = true};
  EXPECT_EQ(RowScales({2, 3, 1}, pairs), (Scales{1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6}));
  EXPECT_EQ(RowScales({2, 4, 1}, pairs), (Scales{1, 1, 2, 3, 3, 4, 5, 5, 6, 7, 7, 8}));
}

TEST(Scales, TwoBlockSizesThatBothFitAreRefused) {
  const auto tensors = TensorTable::Open(ModelFolder("qwen3-fp8"), {{"model.safetensors"}});
  const Conventions both{.blocks = {ScaleBlock{128, 96}, ScaleBlock{128, 128}}};
  EXPECT_THAT(ReadMatrix(*tensors, both, kKey + ".weight", {64, 192}), FailsWith("fits several"));
}

}  // namespace
}  // namespace nibble::test
