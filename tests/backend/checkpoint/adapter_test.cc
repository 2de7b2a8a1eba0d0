// The adapters of tests/data/adapters, as they are and with one thing changed.
#include "backend/checkpoint/adapter.h"

#include "backend/checkpoint/adapter_config.h"
#include "backend/checkpoint/folder_checkpoint.h"
#include "tests/backend/checkpoint/edited.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

const std::string kLayer = "base_model.model.model.layers.1.", kQuery = kLayer + "self_attn.q_proj";

Edited All() { return Edited::Adapter("llama-nf4-all"); }

absl::StatusOr<Adapter> Open(const Edited& adapter, const std::string& base = "llama-nf4") {
  const TempFolder folder;
  adapter.Write(folder);
  return Adapter::Open(folder.path(), LoadModelSpec(FolderCheckpoint(ModelFolder(base))).value());
}

absl::StatusOr<AdapterConfig> ConfigOf(const std::string& keys) {
  return AdapterConfig::Parse(R"({"peft_type": "LORA", )" + keys + "}", "a");
}

auto RefusedFor(const std::string& cause) {
  return AllOf(FailsWith(cause), FailsWith("merge the adapter"), FailsWith("--quantize"));
}

TEST(Adapter, MatchesUnderEveryWrappersPrefix) {
  for (const char* prefix :
       {"model.language_model.layers.", "language_model.model.layers.", "language_model.layers.",
        "layers.", "base_model.model.model.layers.", "_orig_mod.model.layers."}) {
    ASSERT_OK_AND_ASSIGN(const Adapter adapter, Open(All().InNames("model.layers.", prefix)));
    EXPECT_EQ(adapter.low_ranks().size(), 14) << prefix;
    EXPECT_EQ(adapter.warning(), "");
  }
}

TEST(Adapter, SkipsTowersWithAWarningUnlessThereIsNothingElse) {
  ASSERT_OK_AND_ASSIGN(const Adapter adapter,
                       Open(All().InNames("layers.1.", "audio_tower.layers.1.")));
  EXPECT_EQ(adapter.low_ranks().size(), 7);
  EXPECT_THAT(adapter.warning(), AllOf(HasSubstr("14 tensors"), HasSubstr("audio_tower")));
  EXPECT_THAT(Open(All().InNames("layers.", "vision_tower.layers.")).status(),
              FailsWith("would change nothing"));
}

TEST(Adapter, AnyOtherUnusedTensorIsAnError) {
  const std::pair<std::string, const char*> cases[] = {
      {kQuery + ".lora_magnitude_vector", "DoRA"},
      {kQuery + ".base_layer.bias", "has no place"},
      {kQuery + ".lora_B.bias", "has no place"},
      {kLayer + "input_layernorm.weight", "has no place"},
      {kLayer + "mlp.experts.0.up_proj.lora_A.weight", "experts"},
      {"base_model.model.model.layers.2.mlp.up_proj.lora_A.weight", "has no place"},
      {"base_model.model.lm_head.lora_A.weight", "the head"},
      {"base_model.model.model.embed_tokens.lora_embedding_A", "an embedding"},
      {"base_model.model.lm_head.weight", "added tokens"},
  };
  for (const auto& [name, cause] : cases) {
    EXPECT_THAT(Open(All().Set(name, {"F16", {1}, "ab"})).status(),
                AllOf(FailsWith(name), RefusedFor(cause)));
  }
  for (const char* factor : {".lora_A.weight", ".lora_B.weight"}) {
    EXPECT_THAT(Open(All().Remove(kQuery + factor)).status(), FailsWith("its other factor"));
  }
}

TEST(Adapter, OtherShapesAreRefused) {
  EXPECT_THAT(Open(All(), "llama-bf16").status(), RefusedFor("another base"));
  EXPECT_THAT(Open(All().InConfig("\"r\": 16", "\"r\": 8")).status(), FailsWith("imply [8, "));
  EXPECT_THAT(Open(All().InConfig("\"r\": 16", "\"r\": 256")).status(), RefusedFor("rank of 256"));
}

TEST(AdapterConfig, VariantsAreRefusedByName) {
  const std::pair<const char*, const char*> cases[] = {
      {R"("use_dora": true)", "DoRA"},
      {R"("target_parameters": ["mlp.experts.down_proj"])", "experts"},
      {R"("alora_invocation_tokens": [1])", "activated LoRA"},
      {R"("init_lora_weights": "pissa_niter_4")", "pissa"},
      {R"("peft_type": "IA3")", "IA3"},
  };
  for (const auto& [keys, cause] : cases) EXPECT_THAT(ConfigOf(keys).status(), RefusedFor(cause));
  EXPECT_OK(
      ConfigOf(R"("use_dora": false, "target_parameters": [], "init_lora_weights": "gaussian")")
          .status());
  EXPECT_THAT(ConfigOf(R"("rank_pattern": {"(": 1})").status(), FailsWith("regular expression"));
}

TEST(AdapterConfig, PatternsMatchWholeEndsOfPaths) {
  ASSERT_OK_AND_ASSIGN(
      const AdapterConfig config,
      ConfigOf(
          R"("r": 4, "lora_alpha": 8.0, "use_rslora": true, "rank_pattern": {"proj": 1, "v_proj": 16, ".*v_proj": 9},
                  "alpha_pattern": {"^model.layers.[01].*": 2})"));
  EXPECT_EQ(config.Of("model.layers.2.q_proj").scale, 4);
  EXPECT_EQ(config.Of("model.layers.2.v_proj").rank, 16);
  EXPECT_EQ(config.Of("model.layers.1.v_proj").scale, 0.5);
  EXPECT_EQ(config.Of("other.model.layers.1.v_proj").scale, 2);
}

TEST(AdapterConfig, APatternThatWouldBacktrackForEverIsMatched) {
  ASSERT_OK_AND_ASSIGN(
      const AdapterConfig config,
      ConfigOf(R"json("rank_pattern": {"(.*)*q_proj": 16, "(?!k)._proj": 4})json"));
  EXPECT_EQ(config.Of("model.language_model.layers.12.self_attn.q_proj").rank, 16);
  EXPECT_EQ(config.Of("model.language_model.layers.12.self_attn.v_proj").rank, 4);
  EXPECT_EQ(config.Of("model.language_model.layers.12.self_attn.k_proj").rank, 8);
}

TEST(AdapterConfig, ARevisionIsTheBasesUnlessItIsUnslothsMark) {
  const std::string keys = R"("base_model_name_or_path": "a/b", "revision": )";
  EXPECT_EQ(ConfigOf(keys + R"("v2")")->Base().value(), "a/b@v2");
  EXPECT_EQ(ConfigOf(keys + R"("unsloth")")->Base().value(), "a/b");
}

TEST(AdapterFiles, AWholeModelBesideAnAdapterWins) {
  using Files = std::vector<std::string>;
  EXPECT_TRUE(HoldsOnlyAnAdapter(Files{kAdapterConfigFile, kAdapterWeightsFile, "config.json"}));
  EXPECT_FALSE(HoldsOnlyAnAdapter(Files{kAdapterConfigFile, "config.json", "model.safetensors"}));
  EXPECT_THAT(CheckAdapterFiles(Files{kAdapterConfigFile, "adapter_model.bin"}),
              FailsWith("pickle"));
}

}  // namespace
}  // namespace nibble::test
