// Banks of experts, stored and random. weights_test.cc checks their values in every layout.
#include <cmath>
#include <map>
#include <numeric>
#include <set>
#include <string>
#include <utility>

#include "absl/strings/match.h"
#include "backend/checkpoint/folder_checkpoint.h"
#include "backend/checkpoint/weights.h"
#include "tests/backend/checkpoint/edited.h"
#include "tests/backend/checkpoint/load_config.h"
#include "tests/support/status.h"

namespace nibble {
namespace {

using test::Decode;
using test::Edited;
using test::FailsWith;
using test::ModelFolder;
using testing::AllOf;
using testing::Contains;
using testing::Each;
using testing::ElementsAre;
using Quantize = MatrixSource::Quantize;

const std::string kLayer = "model.layers.1.";
const std::string kBlob = kLayer + "mlp.experts.down_proj";
const std::string kBlobState = kBlob + ".quant_state.bitsandbytes__nf4";

// A checkpoint in each layout, and a tensor of its second layer's experts.
const std::pair<std::string, std::string> kLayouts[] = {
    {"qwen3-moe-bf16", "mlp.experts.0.gate_proj.weight"},
    {"qwen3-moe-nf4", "mlp.experts.7.down_proj.weight"},
    {"qwen3-moe-nf4-blob", "mlp.experts.gate_up_proj"},
    {"qwen3-moe-affine4", "mlp.switch_mlp.up_proj.weight"},
    {"mixtral-bf16", "mlp.experts.down_proj"},
    {"mixtral-nf4-mixed", "block_sparse_moe.experts.2.w3.weight"},
    {"granite-moe-bf16", "block_sparse_moe.input_linear.weight"},
    {"gemma4-moe-affine4", "experts.switch_glu.down_proj.weight"},
    {"qwen3.5-moe-nvfp4", "mlp.experts.3.up_proj.weight"},
    {"gemma4-moe-nvfp4", "experts.switch_glu.gate_proj.weight"},
    {"gpt-oss-mlx", "mlp.experts.up_proj.weight"},
};

std::set<std::string> Formats(const BankSource& bank) {
  std::set<std::string> formats;
  for (const MatrixSource& source : bank.experts) formats.insert(source.format_name());
  for (const MatrixSource& source : bank.up) formats.insert(source.format_name());
  return formats;
}

TEST(Banks, AMissingTensorIsNamedInEveryLayout) {
  for (const auto& [model, tensor] : kLayouts) {
    EXPECT_THAT(Edited(model).Remove(kLayer + tensor).Open(),
                FailsWith("has no tensor " + kLayer + tensor + ";"));
  }
  EXPECT_THAT(Edited("qwen3-moe-bf16").InNames(".experts.0.", ".experts.6.").Open(),
              FailsWith("has no tensor " + kLayer + "mlp.experts.0.gate_proj.weight"));
  EXPECT_THAT(Edited("qwen3-moe-bf16").InNames(".experts.", ".others.").Open(),
              FailsWith("has no tensor " + kLayer + "mlp.experts.gate_up_proj"));
}

TEST(Banks, AWrongTypeOrSizeIsNamedInEveryLayout) {
  for (const auto& [model, tensor] : kLayouts) {
    const std::string name = kLayer + tensor;
    EXPECT_THAT(Edited(model).Set(name, {"I64", {1}, "12345678"}).Open(),
                FailsWith("tensor " + name));
    Edited::Entry longer = Edited(model).Get(name);
    longer.shape[0] *= 2;
    longer.bytes += longer.bytes;
    EXPECT_THAT(Edited(model).Set(name, longer).Open(), FailsWith("tensor " + name));
  }
}

TEST(Banks, AsManyWeightsInAnotherShapeAreRefused) {
  const std::string name = kLayer + "mlp.experts.down_proj";
  Edited::Entry transposed = Edited("mixtral-bf16").Get(name);
  std::swap(transposed.shape[1], transposed.shape[2]);
  EXPECT_THAT(Edited("mixtral-bf16").Set(name, transposed).Open(),
              FailsWith(name + " has shape [4, 48, 64], but config.json implies [4, 64, 48]"));
  EXPECT_THAT(Edited("qwen3-moe-nf4-blob").InState(kBlobState, "[7, 64, 64]", "[448, 64]").Open(),
              FailsWith(kBlob + " has shape [448, 64], but config.json implies [7, 64, 64]"));
}

TEST(Banks, MoreExpertsThanAreStoredAreRefused) {
  EXPECT_THAT(
      Edited("granite-moe-bf16").InConfig("local_experts\": 5", "local_experts\": 6").Open(),
      AllOf(FailsWith("router.layer.weight"), FailsWith("config.json implies [6, 64]")));
}

// Makes a blob [7, rows, columns], where each weight is the number of its nested group.
void ResizeBlob(Edited& checkpoint, const std::string& name, int rows, int columns, int block) {
  const int weights = 7 * rows * columns, blocks = (weights + block - 1) / block;
  const std::string state =
      absl::StrCat(R"({"shape": [7, )", rows, ", ", columns, R"(], "blocksize": )", block,
                   R"(, "nested_blocksize": 256, "nested_offset": 0})");
  std::vector<float> groups((blocks + 255) / 256);
  for (size_t group = 0; group < groups.size(); ++group) groups[group] = static_cast<float>(group);
  checkpoint.Set(name, {"U8", {weights / 2, 1}, std::string(weights / 2, '\xff')})
      .Set(name + ".absmax", {"U8", {blocks}, std::string(blocks, '\xff')})
      .Set(name + ".nested_absmax",
           {"F32", {std::ssize(groups)}, std::string(AsText(std::as_bytes(std::span(groups))))})
      .Set(name + ".quant_state.bitsandbytes__nf4", {"U8", {std::ssize(state)}, state});
}

absl::StatusOr<std::unique_ptr<Weights>> OpenBlobs(int width, int block) {
  Edited checkpoint("qwen3-moe-nf4-blob");
  checkpoint.InConfig("moe_intermediate_size\": 64",
                      absl::StrCat("moe_intermediate_size\": ", width).c_str());
  ResizeBlob(checkpoint, kLayer + "mlp.experts.gate_up_proj", 2 * width, 64, block);
  ResizeBlob(checkpoint, kBlob, 64, width, block);
  return checkpoint.Open();
}

// As in published models, whose matrices are whole numbers of groups.
TEST(Banks, NestedGroupsWithinExpertsStayNested) {
  ASSERT_OK_AND_ASSIGN(const auto weights, OpenBlobs(/*width=*/256, /*block=*/64));
  ASSERT_OK_AND_ASSIGN(const BankSource bank,
                       weights->Bank({kLayer + "mlp.experts.gate_up_proj", {7, 256, 64, true}}));
  for (int expert = 0; expert < 7; ++expert) {
    EXPECT_TRUE(bank.up[expert].nested);
    EXPECT_THAT(Decode(bank.experts[expert]), Each(2 * expert));
    EXPECT_THAT(Decode(bank.up[expert]), Each(2 * expert + 1));
  }
}

TEST(Banks, BlocksThatSpanExpertsAreRefused) {
  EXPECT_THAT(OpenBlobs(/*width=*/32, /*block=*/4096),
              FailsWith("gate_up_proj has blocks of 4096 that span experts"));
}

TEST(Banks, OneLayersExpertsMayDifferInFormat) {
  ASSERT_OK_AND_ASSIGN(const ModelSpec model,
                       LoadModelSpec(FolderCheckpoint(ModelFolder("mixtral-nf4-mixed"))));
  ASSERT_OK_AND_ASSIGN(const auto weights, Edited("mixtral-nf4-mixed").Open(/*shards=*/3));
  EXPECT_THAT(Formats(weights->Bank(model.layers[0].mixture->down).value()),
              ElementsAre("bf16", "fp4", "nf4"));
}

TEST(Banks, QuantizePacksExpertsLeftInSixteenBitsButNoRouter) {
  const std::filesystem::path folder = ModelFolder("granite-moe-nf4");
  ASSERT_OK_AND_ASSIGN(const ModelSpec model, LoadModelSpec(FolderCheckpoint(folder)));
  for (const auto& [quantize, format] : {std::pair(Quantize::kNo, "bf16"),
                                         {Quantize::kNf4, "nf4"},
                                         {Quantize::kFp8, "fp8"},
                                         {Quantize::kNvfp4, "nvfp4"},
                                         {Quantize::kAffine4, "affine4-g64"}}) {
    for (const auto& weights : {FolderCheckpoint(folder).OpenWeights(model, quantize).value(),
                                RandomWeights(model, quantize)}) {
      for (const BankSpec& bank : model.Banks()) {
        EXPECT_THAT(Formats(weights->Bank(bank).value()), ElementsAre(format));
      }
      EXPECT_EQ(weights->Matrix(model.layers[0].mixture->router.weight).value().format_name(),
                "bf16");
    }
  }
}

TEST(Banks, AMissingOrMisshapenPartOfGptOssIsNamed) {
  const std::pair<const char*, std::string> parts[] = {
      {"gpt-oss-mxfp4", "mlp.experts.gate_up_proj_blocks"},
      {"gpt-oss-mxfp4", "mlp.experts.down_proj_scales"},
      {"gpt-oss-mxfp4", "mlp.experts.down_proj_bias"},
      {"gpt-oss-bf16", "mlp.experts.gate_up_proj"},
      {"gpt-oss-bf16", "mlp.router.bias"},
      {"gpt-oss-bf16", "self_attn.sinks"},
      {"gpt-oss-mlx", "mlp.experts.up_proj.bias"}};
  for (const auto& [model, part] : parts) {
    const std::string name = kLayer + part;
    EXPECT_THAT(Edited(model).Remove(name).Open(), FailsWith("has no tensor " + name));
    Edited::Entry entry = Edited(model).Get(name);
    entry.shape.push_back(1);
    EXPECT_THAT(Edited(model).Set(name, entry).Open(), FailsWith(name + " has shape"));
  }
}

// Read by row, a square expert that is stored by column would load, and be wrong.
TEST(Banks, InterleavedExpertsInAnotherQuantizationAreRefused) {
  const std::string name = kLayer + "mlp.experts.down_proj";
  Edited checkpoint("gpt-oss-bf16");
  Edited::Entry codes = checkpoint.Get(name);
  codes.dtype = "F8_E4M3";
  codes.bytes.resize(codes.bytes.size() / 2);
  checkpoint.Set(name, codes).Set(name + "_scale", {"F32", {}, std::string("\0\0\x80\x3f", 4)});
  EXPECT_THAT(checkpoint.Open(), FailsWith(name + " holds interleaved experts in another"));
}

TEST(Banks, GptOssLoadsWithATensorForEachExpert) {
  Edited checkpoint("gpt-oss-mlx");
  ASSERT_OK_AND_ASSIGN(const auto stacked, checkpoint.Open());
  for (const auto& [name, stack] : std::map(checkpoint.tensors())) {
    if (!absl::StrContains(name, ".experts.")) continue;
    checkpoint.Remove(name);
    const size_t bytes = stack.bytes.size() / stack.shape[0];
    for (int expert = 0; expert < stack.shape[0]; ++expert) {
      checkpoint.Set(
          absl::StrReplaceAll(name, {{".experts.", absl::StrCat(".experts.", expert, ".")}}),
          {stack.dtype,
           {stack.shape.begin() + 1, stack.shape.end()},
           stack.bytes.substr(expert * bytes, bytes)});
    }
  }
  ASSERT_OK_AND_ASSIGN(const auto apart, checkpoint.Open());
  for (const BankSpec& spec :
       LoadModelSpec(FolderCheckpoint(ModelFolder("gpt-oss-mlx")))->Banks()) {
    const BankSource wanted = stacked->Bank(spec).value(), got = apart->Bank(spec).value();
    EXPECT_EQ(got.biases, wanted.biases);
    EXPECT_EQ(Decode(got.experts.back()), Decode(wanted.experts.back()));
  }
}

TEST(RandomWeights, AConfigThatNamesMxfp4GivesThePublishedLayout) {
  for (const auto& [name, format] :
       {std::pair{"gpt-oss-mxfp4", "mxfp4"}, {"gpt-oss-bf16", "bf16"}}) {
    const FolderCheckpoint checkpoint(ModelFolder(name));
    ASSERT_OK_AND_ASSIGN(const ModelSpec model, LoadModelSpec(checkpoint));
    ASSERT_OK_AND_ASSIGN(const auto weights,
                         ChooseWeights(checkpoint, model, /*random=*/true, Quantize::kNo));
    for (const MatrixSpec& spec : model.Matrices()) {
      EXPECT_EQ(weights->Matrix(spec).value().format_name(), "bf16");
    }
    for (const BankSpec& spec : model.Banks()) {
      ASSERT_OK_AND_ASSIGN(const BankSource bank, weights->Bank(spec));
      ASSERT_OK(bank.Validate());
      EXPECT_EQ(bank.shape(), spec.shape);
      EXPECT_THAT(Formats(bank), ElementsAre(format));
    }
  }
}

TEST(RandomWeights, ExpertsInMxfp4DifferAndAreAsLargeAsDenseOnes) {
  ASSERT_OK_AND_ASSIGN(const ModelSpec model,
                       LoadModelSpec(FolderCheckpoint(ModelFolder("gpt-oss-mxfp4"))));
  const BankSpec spec = model.Banks().front();
  const float wanted =
      RandomWeights(model, Quantize::kNo)->Bank(spec)->experts[0].random->deviation;
  const auto weights = RandomWeights(model, Quantize::kNo, /*mxfp4_experts=*/true);
  ASSERT_OK_AND_ASSIGN(const BankSource bank, weights->Bank(spec));
  const std::vector<float> first = Decode(bank.experts[0]);
  EXPECT_NE(first, Decode(bank.experts[1]));
  const double squares = std::inner_product(first.begin(), first.end(), first.begin(), 0.0);
  EXPECT_NEAR(std::sqrt(squares / first.size()), wanted, wanted / 10);
}

TEST(RandomWeights, EveryExpertOfALargeMixtureDiffers) {
  ASSERT_OK_AND_ASSIGN(const ModelSpec model,
                       test::Load("qwen3_moe", R"(, "num_hidden_layers": 48)"));
  const auto weights = RandomWeights(model, Quantize::kAffine4);
  std::set<uint64_t> seeds;
  for (const BankSpec& spec : model.Banks()) {
    ASSERT_OK_AND_ASSIGN(const BankSource bank, weights->Bank(spec));
    ASSERT_OK(bank.Validate());
    EXPECT_EQ(bank.shape(), spec.shape);
    for (const MatrixSource& source : bank.experts) seeds.insert(source.random->seed);
    for (const MatrixSource& source : bank.up) seeds.insert(source.random->seed);
  }
  EXPECT_EQ(seeds.size(), 48 * 128 * 3);
}

TEST(RandomWeights, GemmasScalesNeitherDrownTheEmbeddingNorSaturateTheLogits) {
  ASSERT_OK_AND_ASSIGN(const ModelSpec model, test::Load("gemma4"));
  const auto weights = RandomWeights(model, Quantize::kNo);
  const float deviation = weights->Matrix(model.embedding).value().random->deviation;
  EXPECT_FLOAT_EQ(deviation * model.embedding_scale, 1);

  double added_variance = 0;
  for (const LayerSpec& layer : model.layers) {
    for (const NormSpec& norm :
         {*layer.attention().post_norm, *layer.feed_forward->post_norm, layer.input->post_norm}) {
      added_variance += std::pow(weights->Vector(norm.weight).value()[0], 2);
    }
  }
  EXPECT_LT(added_variance, 0.1);

  const std::vector<float> final_norm = weights->Vector(model.final_norm.weight).value();
  double logit_variance = 0;
  for (const float weight : final_norm) logit_variance += std::pow(weight * deviation, 2);
  EXPECT_NEAR(logit_variance, 1, 1e-3);
  EXPECT_THAT(final_norm, Contains(-final_norm[0]));
}

}  // namespace
}  // namespace nibble
