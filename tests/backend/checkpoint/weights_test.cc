// The checkpoints of tests/data/models, as they are and with one thing changed.
#include "backend/checkpoint/weights.h"

#include <chrono>
#include <cmath>
#include <csignal>
#include <fstream>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "backend/checkpoint/folder_checkpoint.h"
#include "backend/checkpoint/safetensors.h"
#include "base/json_file.h"
#include "tests/backend/checkpoint/edited.h"
#include "tests/backend/checkpoint/load_config.h"
#include "tests/support/checkpoints.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace nibble {
namespace {

namespace fs = std::filesystem;
using test::Decode;
using test::Edited;
using test::FailsWith;
using test::Fingerprint;
using test::ModelFolder;
using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using Quantize = MatrixSource::Quantize;

const std::string kKey = "model.layers.1.self_attn.k_proj";
const std::string kState = kKey + ".weight.quant_state.bitsandbytes__nf4";
const std::string kEmbedding = "model.embed_tokens.weight", kHead = "lm_head.weight";

void ExpectProducersWeights(const fs::path& folder) {
  const std::unique_ptr<Checkpoint> checkpoint = OpenCheckpoint(test::CheckpointIn(folder));
  ASSERT_OK_AND_ASSIGN(const ModelSpec model, LoadModelSpec(*checkpoint));
  ASSERT_OK_AND_ASSIGN(const auto weights, checkpoint->OpenWeights(model, Quantize::kNo));
  ASSERT_OK_AND_ASSIGN(const JsonNode expected, JsonNode::Read(folder / "expected.json"));
  std::map<std::string, double> fingerprints;
  std::set<std::string> formats;
  for (const MatrixSpec& spec : model.Matrices()) {
    if (spec.role == MatrixSpec::Role::kHead && weights->head_is_embedding()) continue;
    ASSERT_OK_AND_ASSIGN(const MatrixSource source, weights->Matrix(spec));
    weights->Release(source);  // Which must leave it readable.
    fingerprints[spec.name] = Fingerprint(Decode(source));
    formats.insert(source.format_name());
  }
  for (const BankSpec& spec : model.Banks()) {
    ASSERT_OK_AND_ASSIGN(const BankSource bank, weights->Bank(spec));
    std::vector<float> fused;
    const auto append = [&](const MatrixSource& source) {
      ASSERT_OK(source.Validate());
      weights->Release(source);
      for (const float weight : Decode(source)) fused.push_back(weight);
      formats.insert(source.format_name());
    };
    for (int expert = 0; expert < spec.shape.experts; ++expert) {
      append(bank.experts[expert]);
      if (spec.shape.gated) append(bank.up[expert]);
    }
    fingerprints[spec.name] = Fingerprint(fused);
    if (spec.shape.biased) fingerprints[spec.name + "_bias"] = Fingerprint(bank.biases);
  }
  for (const VectorSpec& spec : model.Vectors()) {
    ASSERT_OK_AND_ASSIGN(std::vector<float> values, weights->Vector(spec));
    if (spec.constant) continue;
    for (float& value : values) value = value / spec.factor - spec.offset;
    fingerprints[spec.name] = Fingerprint(values);
  }

  EXPECT_EQ(fingerprints.size(), expected["fingerprints"].size());
  for (const auto& [name, fingerprint] : fingerprints) {
    EXPECT_NEAR(fingerprint, expected["fingerprints"][name].Get<double>().value(), 1e-4) << name;
  }
  ASSERT_OK_AND_ASSIGN(const std::vector<JsonNode> names, expected["formats"].Items());
  std::set<std::string> expected_formats;
  for (const JsonNode& name : names) expected_formats.insert(name.Get<std::string>().value());
  EXPECT_EQ(formats, expected_formats);
}

TEST(Weights, EveryTensorDecodesToWhatItsProducerGives) {
  int models = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator(ModelFolder(""))) {
    if (test::CheckpointIn(entry.path()).empty()) continue;
    SCOPED_TRACE(entry.path());
    ExpectProducersWeights(entry.path());
    ++models;
  }
  EXPECT_GE(models, 35);
}

TEST(Weights, ScalesMayBeInAnotherShard) {
  for (const char* name : {"llama-nf4", "llama-affine4"}) {
    ASSERT_OK_AND_ASSIGN(const auto single, Edited(name).Open());
    ASSERT_OK_AND_ASSIGN(const auto sharded, Edited(name).Open(3));
    const MatrixSpec spec =
        LoadModelSpec(FolderCheckpoint(ModelFolder(name)))->layers[0].feed_forward->up.weight;
    EXPECT_EQ(Decode(sharded->Matrix(spec).value()), Decode(single->Matrix(spec).value()));
  }
}

TEST(Weights, ATiedHeadIsTheEmbeddingUnlessBothAreStored) {
  ASSERT_OK_AND_ASSIGN(const ModelSpec model,
                       LoadModelSpec(FolderCheckpoint(ModelFolder("qwen2-nf4"))));
  Edited checkpoint("qwen2-nf4");
  ASSERT_OK_AND_ASSIGN(const auto tied, checkpoint.Open());
  EXPECT_TRUE(tied->head_is_embedding());

  Edited::Entry zeros = checkpoint.Get(kEmbedding);
  zeros.bytes.assign(zeros.bytes.size(), '\0');
  ASSERT_OK_AND_ASSIGN(const auto both, checkpoint.Set(kHead, zeros).Open());
  EXPECT_FALSE(both->head_is_embedding());
  EXPECT_EQ(Fingerprint(Decode(both->Matrix(model.head).value())), 0);
  EXPECT_NE(Fingerprint(Decode(both->Matrix(model.embedding).value())), 0);

  ASSERT_OK_AND_ASSIGN(const auto head_only, checkpoint.Remove(kEmbedding).Open());
  EXPECT_TRUE(head_only->head_is_embedding());
  EXPECT_EQ(Fingerprint(Decode(head_only->Matrix(model.embedding).value())), 0);
}

TEST(Weights, VectorsTakeTheirOffsetAndFactor) {
  ASSERT_OK_AND_ASSIGN(const auto weights, Edited("llama-f16").Open());
  VectorSpec spec{"model.norm.weight", 64};
  const float stored = weights->Vector(spec).value()[5];
  spec.offset = 1;
  spec.factor = 0.25;
  EXPECT_EQ(weights->Vector(spec).value()[5], (1 + stored) / 4);
}

TEST(Weights, ADecoderLoadsUnderEveryWrappersPrefix) {
  ASSERT_OK_AND_ASSIGN(const ModelSpec model,
                       LoadModelSpec(FolderCheckpoint(ModelFolder("llama-nf4"))));
  ASSERT_OK_AND_ASSIGN(const auto plain, Edited("llama-nf4").Open());
  for (const std::string prefix :
       {"model.language_model.", "language_model.model.", "language_model."}) {
    for (const char* head : {"lm_head.weight", "language_model.lm_head.weight"}) {
      Edited checkpoint("llama-nf4");
      const Edited::Entry stored_head = checkpoint.Get(kHead);
      checkpoint.InNames("model.", prefix).Remove(kHead).Set(head, stored_head);
      checkpoint.Set("vision_tower.layers.0.weight", {"F8_E4M3", {1}, "a"});
      ASSERT_OK_AND_ASSIGN(const auto wrapped, checkpoint.Open());
      for (const MatrixSpec& spec : {model.head, model.layers[1].attention().key.weight}) {
        EXPECT_EQ(Decode(wrapped->Matrix(spec).value()), Decode(plain->Matrix(spec).value()));
      }
      EXPECT_THAT(checkpoint.Remove(prefix + "norm.weight").Open(),
                  FailsWith("has no tensor " + prefix + "norm.weight"));
    }
  }
}

TEST(Weights, AConfigThatLeavesTensorsUnusedIsRefused) {
  for (const char* name : {"llama-f16", "llama-nf4", "llama-affine4", "llama-awq", "llama-w4a16"}) {
    EXPECT_THAT(
        Edited(name).InConfig(R"("num_hidden_layers": 2)", R"("num_hidden_layers": 1)").Open(),
        FailsWith("tensor model.layers.1.input_layernorm.weight has no place"))
        << name;
  }
  EXPECT_THAT(Edited("llama-f16")
                  .InConfig(R"("attention_bias": true)", R"("attention_bias": false)")
                  .Open(),
              FailsWith("tensor model.layers.0.self_attn.k_proj.bias has no place"));
  EXPECT_THAT(Edited("qwen2-nf4").InConfig(R"("qwen2")", R"("llama")").Open(),
              FailsWith("tensor model.layers.0.self_attn.k_proj.bias has no place"));
  EXPECT_THAT(Edited("qwen3-affine4").InConfig(R"("qwen3")", R"("llama")").Open(),
              FailsWith("tensor model.layers.0.self_attn.k_norm.weight has no place"));
}

TEST(Weights, AnyStrayTensorOfTheDecoderIsRefused) {
  const Edited::Entry one{"F16", {1}, "ab"};
  for (const std::string& name :
       {kKey + ".scales", kKey + ".lora_A.weight", std::string("model.layers.0.self_attn.sinks"),
        std::string("lm_head.bias"), std::string("score.weight")}) {
    EXPECT_THAT(Edited("llama-f16").Set(name, one).Open(), FailsWith(name + " has no place"));
    EXPECT_THAT(
        Edited("llama-f16").InNames("model.", "model.language_model.").Set(name, one).Open(),
        FailsWith(name + " has no place"));
  }
  EXPECT_THAT(Edited("llama-awq").Set(kKey + ".weight", one).Open(), FailsWith("has no place"));
  EXPECT_THAT(Edited("llama-gptq").Set(kKey + ".bias", one).Open(), FailsWith("has no place"));
}

TEST(Weights, HarmlessTensorsAreSkipped) {
  for (const char* name :
       {"model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.0.self_attn.k_scale",
        "mtp.layers.0.mlp.up_proj.weight", "model.visual.merger.norm.weight",
        "model.layers.0.self_attn.k_proj.k_bias", "model.layers.0.mlp.up_proj.activation_scale",
        "vision_tower.head.probe", "v_head.summary.weight"}) {
    EXPECT_OK(Edited("llama-f16").Set(name, {"F16", {1}, "ab"}).Open()) << name;
  }
  EXPECT_OK(Edited("llama-gptq").Set(kKey + ".bias", {"F16", {2}, std::string(4, 0)}).Open());
}

TEST(Weights, AConvolutionHasOneOfTwoShapes) {
  const std::string name = "model.layers.0.linear_attn.conv1d.weight";
  Edited checkpoint("qwen3.5-bf16");
  Edited::Entry convolution = checkpoint.Get(name);
  convolution.shape = {96, 2, 4};
  EXPECT_THAT(checkpoint.Set(name, convolution).Open(),
              FailsWith(name + " has shape [96, 2, 4], but config.json implies [192, 1, 4]"));
  EXPECT_THAT(checkpoint.Remove(name).Open(), FailsWith("has no tensor " + name));
}

TEST(Weights, AMissingTensorIsNamed) {
  for (const std::string& name :
       {kHead, std::string("model.norm.weight"), kKey + ".weight", kKey + ".weight.absmax",
        kKey + ".weight.quant_map", kKey + ".weight.nested_absmax"}) {
    EXPECT_THAT(Edited("llama-nf4").Remove(name).Open(),
                FailsWith("model.safetensors has no tensor " + name + ";"));
  }
  for (const char* suffix : {".scales", ".biases"}) {
    EXPECT_THAT(Edited("llama-affine4").Remove(kKey + suffix).Open(), FailsWith(kKey + suffix));
  }
  EXPECT_THAT(Edited("qwen2-nf4").Remove(kKey + ".bias").Open(), FailsWith(kKey + ".bias"));
  EXPECT_THAT(Edited("llama-nf4").Remove(kState).Open(), FailsWith("no quant_state"));
}

TEST(Weights, AWrongShapeIsNamedInEveryFormat) {
  for (const char* name : {"llama-f16", "llama-nf4", "llama-affine4"}) {
    EXPECT_THAT(
        Edited(name).InConfig(R"("intermediate_size": )", R"("intermediate_size": 1)").Open(),
        AllOf(FailsWith("model.safetensors: tensor model.layers.0.mlp.gate_proj.weight"),
              FailsWith("config.json implies")));
  }
  EXPECT_THAT(Edited("llama-f16").Set("model.norm.weight", {"F16", {1}, "ab"}).Open(),
              FailsWith("model.norm.weight has shape [1], but config.json implies [64]"));
}

TEST(Weights, FaultySideTensorsAreRefused) {
  const auto nf4 = [] { return Edited("llama-nf4"); };
  const auto named = FailsWith("tensor " + kKey);
  EXPECT_THAT(nf4().InState(kState, "\"blocksize\": 64", "\"blocksize\": 0").Open(), named);
  EXPECT_THAT(nf4().InState(kState, "\"blocksize\": 64", "\"blocksize\": 32").Open(), named);
  EXPECT_THAT(nf4().InState(kState, "blocksize\": 256", "blocksize\": 0").Open(), named);
  EXPECT_THAT(nf4().InState(kState, "nested_offset", "other").Open(), named);
  EXPECT_THAT(nf4().InState(kState, "}", "").Open(), named);
  for (const char* suffix : {"", ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map"}) {
    const std::string name = kKey + ".weight" + suffix;
    EXPECT_THAT(nf4().Set(name, {nf4().Get(name).dtype, {0}, ""}).Open(), named) << name;
  }

  const auto mlx = [] { return Edited("llama-affine4"); };  // The key projection is 64 x 128.
  const Edited::Entry seven_bits{"U32", {64, 28}, std::string(64 * 28 * 4, 0)};
  EXPECT_THAT(mlx().Set(kKey + ".weight", seven_bits).Open(), AllOf(named, FailsWith("are 7")));
  EXPECT_THAT(mlx().Set(kKey + ".scales", {"BF16", {64, 0}, ""}).Open(), named);
  EXPECT_THAT(mlx().Set(kKey + ".biases", {"BF16", {1}, "ab"}).Open(), named);

  const Edited::Entry nans{"F16", {64}, std::string(128, '\x7f')};
  EXPECT_THAT(Edited("llama-f16").Set(kKey + ".bias", nans).Open(),
              AllOf(named, FailsWith("holds nan")));
}

// Of the embedding, the first layer's query, key and down projections, and the head.
std::vector<std::string> Formats(const std::string& name, Quantize quantize, bool random = false) {
  const ModelSpec model = LoadModelSpec(FolderCheckpoint(ModelFolder(name))).value();
  const auto weights =
      random ? RandomWeights(model, quantize)
             : FolderCheckpoint(ModelFolder(name)).OpenWeights(model, quantize).value();
  const AttentionLayerSpec& attention = model.layers[0].attention();
  std::vector<std::string> formats;
  for (const MatrixSpec& spec : {model.embedding, attention.query.weight, attention.key.weight,
                                 model.layers[0].feed_forward->down.weight, model.head}) {
    formats.push_back(weights->Matrix(spec).value().format_name());
  }
  return formats;
}

TEST(Weights, QuantizePacksOnlyDenseMatricesThatFit) {
  const std::string affine = "affine4-g64";
  EXPECT_THAT(Formats("llama-bf16", Quantize::kAffine4), Each(affine));
  // Its down projection has 96 columns.
  EXPECT_THAT(Formats("llama-f16", Quantize::kNf4), ElementsAre("f16", "nf4", "nf4", "f16", "f16"));
  EXPECT_THAT(Formats("qwen3-fp4-mixed", Quantize::kAffine4),
              ElementsAre(affine, "fp4", affine, "fp4", affine));
  EXPECT_THAT(Formats("llama-affine4", Quantize::kNf4), Each(affine));
}

TEST(Weights, QuantizeToFloatsLeavesTheEmbeddingAndTheHead) {
  for (const bool random : {false, true}) {
    EXPECT_THAT(Formats("llama-bf16", Quantize::kFp8, random),
                ElementsAre("bf16", "fp8", "fp8", "fp8", "bf16"));
    EXPECT_THAT(Formats("llama-bf16", Quantize::kNvfp4, random),
                ElementsAre("bf16", "nvfp4", "nvfp4", "nvfp4", "bf16"));
  }
}

TEST(Weights, QuantizeLeavesTheGateOfASharedExpert) {
  const fs::path folder = ModelFolder("qwen3.5-moe-bf16");
  ASSERT_OK_AND_ASSIGN(const ModelSpec model, LoadModelSpec(FolderCheckpoint(folder)));
  ASSERT_OK_AND_ASSIGN(const auto weights,
                       FolderCheckpoint(folder).OpenWeights(model, Quantize::kNf4));
  const LayerSpec& layer = model.layers[0];
  EXPECT_EQ(weights->Matrix(layer.feed_forward->output_gate->weight)->format_name(), "bf16");
  EXPECT_EQ(weights->Matrix(layer.feed_forward->up.weight)->format_name(), "nf4");
  EXPECT_EQ(weights->Matrix(layer.recurrence().decay.weight)->format_name(), "nf4");
}

TEST(RandomWeights, RecurrentHeadsRememberForUnlikeTimes) {
  ASSERT_OK_AND_ASSIGN(const ModelSpec model, test::Load("qwen3_5"));
  const auto weights = RandomWeights(model, Quantize::kNo);
  const RecurrenceLayerSpec& recurrence = model.layers[0].recurrence();
  const std::vector<float> logs = weights->Vector(recurrence.decay_log).value();
  const std::vector<float> biases = weights->Vector(recurrence.decay_bias).value();
  std::set<float> tokens;
  for (size_t head = 0; head < logs.size(); ++head) {
    tokens.insert(1 / (std::exp(logs[head]) * std::log1p(std::exp(biases[head]))));
  }
  EXPECT_LT(*tokens.begin(), 5);
  EXPECT_GT(*tokens.rbegin(), 100);
}

TEST(RandomWeights, TakeTheirFormatFromTheFlagAlone) {
  EXPECT_THAT(Formats("llama-nf4", Quantize::kNo, true), Each("bf16"));
  EXPECT_THAT(Formats("llama-nf4", Quantize::kAffine4, true), Each("affine4-g64"));
  EXPECT_THAT(Formats("llama-affine4", Quantize::kNf4, true),
              ElementsAre("bf16", "nf4", "nf4", "nf4", "bf16"));
}

TEST(RandomWeights, DifferByTensorAndLetTheEmbeddingDominate) {
  ASSERT_OK_AND_ASSIGN(const ModelSpec model,
                       LoadModelSpec(FolderCheckpoint(ModelFolder("qwen2-nf4"))));
  const auto weights = RandomWeights(model, Quantize::kNo);
  EXPECT_TRUE(weights->head_is_embedding());
  std::set<uint64_t> seeds;
  for (const MatrixSpec& spec : model.Matrices()) {
    const MatrixSource::Random random = weights->Matrix(spec).value().random.value();
    EXPECT_TRUE(seeds.insert(random.seed).second);
    if (spec.role == MatrixSpec::Role::kEmbedding) {
      EXPECT_EQ(random.deviation, 1);
    } else {
      EXPECT_LT(random.deviation * std::sqrt(spec.columns), 1.001);
    }
  }
  EXPECT_THAT(weights->Vector(model.layers[0].attention().norm.weight).value(), Each(1));
  EXPECT_THAT(weights->Vector(*model.layers[0].attention().key.bias).value(), Each(0));
}

// Of the mapping that starts at `address`.
int ResidentKilobytes(const void* address) {
  const std::string start = absl::StrCat(absl::Hex(reinterpret_cast<uintptr_t>(address)), "-");
  std::ifstream maps("/proc/self/smaps");
  std::string word;
  while (maps >> word && !word.starts_with(start)) continue;
  while (maps >> word && word != "Rss:") continue;
  int kilobytes = -1;
  maps >> kilobytes;
  return kilobytes;
}

class MappedFileChanges : public testing::Test {
 protected:
  MappedFile Map() const {
    test::WriteFile(path_, std::string(1 << 20, 'x'));
    fs::last_write_time(path_, fs::last_write_time(path_) - std::chrono::hours(1));
    return MappedFile::Open(path_).value();
  }

  const test::TempFolder folder_;
  const fs::path path_ = folder_.path() / "file";
};

TEST_F(MappedFileChanges, TruncationIsAnErrorAndNoSignal) {
  const MappedFile file = Map();
  fs::resize_file(path_, 100);
  EXPECT_EQ(file.bytes().back(), std::byte{0});
  EXPECT_THAT(file.CheckUnchanged(), FailsWith(path_.string() + " was truncated during the load"));
  fs::remove(path_);
  EXPECT_THAT(file.CheckUnchanged(), FailsWith("was truncated"));
}

TEST_F(MappedFileChanges, SoIsOverwritingItInPlace) {
  const MappedFile file = Map();
  test::WriteFile(path_, std::string(1 << 20, 'y'));
  EXPECT_THAT(file.CheckUnchanged(), FailsWith("was written to"));
}

TEST_F(MappedFileChanges, ReplacingItLeavesTheMappingWhole) {
  const MappedFile file = Map();
  fs::remove(path_);
  test::WriteFile(path_, "y");
  EXPECT_EQ(file.bytes().back(), std::byte{'x'});
  EXPECT_OK(file.CheckUnchanged());
}

TEST_F(MappedFileChanges, AnyOtherSigbusStillEndsTheProcess) {
  const MappedFile file = Map();
  EXPECT_DEATH(raise(SIGBUS), "");
}

TEST(MappedFile, EvictGivesPagesBack) {
  const test::TempFolder folder;
  const std::string content(4 << 20, 'x');
  test::WriteFile(folder.path() / "file", content);
  ASSERT_OK_AND_ASSIGN(const MappedFile file, MappedFile::Open(folder.path() / "file"));
  EXPECT_TRUE(AsText(file.bytes()) == content);
  file.Evict(std::as_bytes(std::span(content)));  // Not its own, so it must be left alone.
  file.Evict(file.bytes().subspan(3));
  EXPECT_EQ(ResidentKilobytes(file.bytes().data()), 0);
  EXPECT_TRUE(AsText(file.bytes()) == content);
}

}  // namespace
}  // namespace nibble
