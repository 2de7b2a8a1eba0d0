// config.json and generation_config.json.
#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "backend/checkpoint/folder_checkpoint.h"
#include "backend/checkpoint/generation_config.h"
#include "backend/model/model_spec.h"
#include "tests/backend/checkpoint/load_config.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace nibble {
namespace {

using test::FailsWith;
using test::Load;
using test::TempFolder;
using test::WriteFile;
using testing::AllOf;
using testing::Each;
using testing::ElementsAre;

std::vector<int> Windows(const std::string& type, const std::string& keys) {
  const absl::StatusOr<ModelSpec> model = Load(type, R"(, "num_hidden_layers": 3)" + keys);
  EXPECT_OK(model);
  std::vector<int> windows;
  for (const LayerSpec& layer : model.value().layers) windows.push_back(layer.attention().window);
  return windows;
}

Rotation RotationOf(const std::string& keys) {
  return Load("llama", keys).value().layers[0].attention().rotation;
}

TEST(ModelSpec, MissingKeysTakeTheFamilysDefaults) {
  const struct {
    const char* type;
    int vocabulary, width, context, kv_heads, window;
    bool qkv_bias, norms;
  } families[] = {
      {"llama", 32000, 11008, 2048, 32, 0, false, false},
      {"mistral", 32000, 14336, 131072, 8, 4096, false, false},
      {"qwen2", 151936, 22016, 32768, 32, 0, true, false},
      {"qwen3", 151936, 22016, 32768, 32, 0, false, true},
  };
  for (const auto& family : families) {
    SCOPED_TRACE(family.type);
    ASSERT_OK_AND_ASSIGN(const ModelSpec model, Load(family.type));
    EXPECT_EQ(model.architecture, family.type);
    EXPECT_EQ(model.hidden_size, 4096);
    EXPECT_EQ(model.vocabulary_size, family.vocabulary);
    EXPECT_EQ(model.max_context, family.context);
    EXPECT_FALSE(model.tied_head);
    ASSERT_EQ(model.layers.size(), 32);
    const AttentionLayerSpec& attention = model.layers[31].attention();
    EXPECT_EQ(model.layers[31].feed_forward->width, family.width);
    EXPECT_EQ(attention.kv_heads, family.kv_heads);
    EXPECT_EQ(attention.window, family.window);
    EXPECT_EQ(attention.key.bias.has_value(), family.qkv_bias);
    EXPECT_FALSE(attention.output.bias);
    EXPECT_EQ(attention.key_norm.has_value(), family.norms);
    EXPECT_EQ(attention.norm.eps, 1e-6f);
    EXPECT_EQ(attention.rotation.theta, 10000);
    EXPECT_FLOAT_EQ(attention.scale, 1 / std::sqrt(128.0f));
  }
}

TEST(ModelSpec, HeadSizeNeedNotFollowFromTheHiddenSize) {
  const std::string sizes = R"(, "hidden_size": 1024, "num_attention_heads": 16,
                               "num_key_value_heads": 8)";
  ASSERT_OK_AND_ASSIGN(const ModelSpec qwen3, Load("qwen3", sizes));
  const AttentionLayerSpec& attention = qwen3.layers[1].attention();
  EXPECT_EQ(attention.query.weight.name, "model.layers.1.self_attn.q_proj.weight");
  EXPECT_EQ(attention.query.weight.rows, 2048);
  EXPECT_EQ(attention.value.weight.rows, 1024);
  EXPECT_EQ(attention.output.weight.columns, 2048);
  EXPECT_EQ(attention.query_norm->weight.size, 128);
  ASSERT_OK_AND_ASSIGN(const ModelSpec mistral, Load("mistral", sizes + R"(, "head_dim": null)"));
  EXPECT_EQ(mistral.layers[0].attention().head_dim, 64);
}

TEST(ModelSpec, NullKvHeadsAreAsManyAsQueryHeads) {
  ASSERT_OK_AND_ASSIGN(const ModelSpec model, Load("mistral", R"(, "num_key_value_heads": null)"));
  EXPECT_EQ(model.layers[0].attention().kv_heads, 32);
}

TEST(ModelSpec, Activation) {
  const auto activation = [](const char* keys) {
    return Load("llama", keys).value().layers[0].feed_forward->activation;
  };
  EXPECT_EQ(activation(""), Activation::kSilu);
  EXPECT_EQ(activation(R"(, "hidden_act": "gelu_pytorch_tanh")"), Activation::kGeluTanh);
}

TEST(ModelSpec, Windows) {
  const std::string size = R"(, "sliding_window": 9)", use = R"(, "use_sliding_window": true)";
  const std::string types =
      R"(, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"])";
  const std::string from_second = R"(, "max_window_layers": 1)";
  EXPECT_THAT(Windows("llama", size), Each(0));
  EXPECT_THAT(Windows("mistral", size), Each(9));
  EXPECT_THAT(Windows("mistral", R"(, "sliding_window": null)"), Each(0));
  EXPECT_THAT(Windows("mistral", size + types), ElementsAre(9, 0, 9));
  EXPECT_THAT(Windows("ministral", size + types), ElementsAre(9, 0, 9));
  EXPECT_THAT(Windows("qwen2", size + from_second), Each(0));
  EXPECT_THAT(Windows("qwen2", size + from_second + use), ElementsAre(0, 9, 9));
  EXPECT_THAT(Windows("qwen3", size + from_second + use + types), ElementsAre(9, 0, 9));
}

TEST(Rope, BothSpellingsAgree) {
  const std::string scaling = R"("factor": 8, "low_freq_factor": 2, "high_freq_factor": 5,
                                 "original_max_position_embeddings": 512})";
  const Rotation expected{128, 128, 128, 5e5, {RopeScaling::Kind::kLlama3, 8, 512, 2, 5}};
  EXPECT_EQ(RotationOf(R"(, "rope_theta": 500000, "rope_scaling": {"type": "llama3", )" + scaling),
            expected);
  EXPECT_EQ(RotationOf(R"(, "rope_scaling": null,
                          "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, )" +
                       scaling),
            expected);
}

TEST(Rope, AScalingAddedToANewerConfigWinsAndKeepsItsTheta) {
  const Rotation rotation = RotationOf(R"(,
      "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
      "rope_scaling": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64},
      "original_max_position_embeddings": 32)");
  EXPECT_EQ(rotation.theta, 1e6);
  EXPECT_EQ(rotation.scaling.kind, RopeScaling::Kind::kYarn);
  EXPECT_EQ(rotation.scaling.original_context, 32);
}

TEST(Rope, YarnMagnitude) {
  const auto magnitude = [](const std::string& keys) {
    return RotationOf(R"(, "rope_scaling": {"type": "yarn", "factor": 4)" + keys + "}").magnitude;
  };
  EXPECT_NEAR(magnitude(""), 1.138629, 1e-6);
  EXPECT_NEAR(magnitude(R"(, "mscale": 2)"), 1.138629, 1e-6);
  EXPECT_NEAR(magnitude(R"(, "mscale": 2, "mscale_all_dim": 1)"), 1.277259 / 1.138629, 1e-6);
  EXPECT_EQ(magnitude(R"(, "attention_factor": 1.5)"), 1.5f);
}

TEST(Rope, ContextLimit) {
  const std::pair<std::string, int> cases[] = {
      {R"("type": "default")", 2048},
      {R"("type": "dynamic", "factor": 4)", 2048},
      {R"("type": "linear", "factor": 4)", 8192},
      {R"("type": "linear", "factor": 4, "original_max_position_embeddings": 512)", 2048},
      {R"("type": "linear", "factor": 1e12)", INT32_MAX},
      {R"("type": "yarn", "factor": 4)", 8192},
      {R"("type": "yarn", "factor": 4, "original_max_position_embeddings": 1024)", 4096},
      {R"("type": "yarn", "original_max_position_embeddings": 256)", 2048},
      {R"("type": "llama3", "factor": 32, "low_freq_factor": 1, "high_freq_factor": 4,
          "original_max_position_embeddings": 512)",
       2048},
  };
  for (const auto& [scaling, limit] : cases) {
    ASSERT_OK_AND_ASSIGN(const ModelSpec model,
                         Load("llama", R"(, "rope_scaling": {)" + scaling + "}"));
    EXPECT_EQ(model.max_context, limit) << scaling;
  }
}

TEST(ModelSpec, AFaultNamesTheFileAndTheKey) {
  const std::pair<std::string, std::string> cases[] = {
      {R"("hidden_size": 0)", "hidden_size must be from 1"},
      {R"("hidden_size": "4096")", R"(hidden_size must be an integer, but is "4096")"},
      {R"("vocab_size": 1e15)", "vocab_size is out of range"},
      {R"("num_hidden_layers": 2000000000)", "num_hidden_layers must be from 1"},
      {R"("num_key_value_heads": 5)", "num_key_value_heads (5) must divide"},
      {R"("head_dim": 520)", "head_dim is 520"},
      {R"("hidden_size": 3200)", "head_dim (hidden_size / num_attention_heads) is 100"},
      {R"("rms_norm_eps": NaN)", "rms_norm_eps must be from 0 to 1"},
      {R"("hidden_act": "relu2")", R"(hidden_act is "relu2", which is not supported)"},
      {R"("sliding_window": -1)", "sliding_window must be from 1"},
      {R"("layer_types": ["full_attention"])", "layer_types has 1 entries"},
      {R"("num_hidden_layers": 1, "layer_types": ["mamba"])", "layer_types[0] must be"},
      {R"("rope_theta": Infinity)", "rope_theta must be finite"},
      {R"("rope_scaling": "yarn")", "rope_scaling must be an object"},
      {R"("rope_scaling": {"type": "longrope"})", R"(rope_scaling.type is "longrope", which)"},
      {R"("rope_scaling": {"type": "linear"})", "rope_scaling.factor is missing"},
      {R"("rope_theta": 1, "rope_scaling": {"type": "yarn"})", "rope_scaling is not usable"},
      {R"("rope_parameters": {"full_attention": {}})", "rope_parameters must be the same"},
      {R"("partial_rotary_factor": 0.5)", "partial_rotary_factor must be 1"},
  };
  for (const auto& [keys, message] : cases) {
    EXPECT_THAT(Load("mistral", ", " + keys), FailsWith("config.json: " + message));
  }
  EXPECT_THAT(Load("gpt2"), AllOf(FailsWith(R"(model_type is "gpt2")"), FailsWith("qwen3")));
}

TEST(ModelSpec, AFolderWithoutAConfigSaysWhatItHolds) {
  const TempFolder folder;
  EXPECT_THAT(LoadModelSpec(FolderCheckpoint(folder.path() / "typo")),
              FailsWith("typo: No such file"));
  EXPECT_THAT(LoadModelSpec(FolderCheckpoint(folder.path())), FailsWith("has no config.json"));
  WriteFile(folder.path() / "lora/adapter_config.json", "{}");
  EXPECT_THAT(LoadModelSpec(FolderCheckpoint(folder.path() / "lora")),
              FailsWith("it holds an adapter"));
  WriteFile(folder.path() / "config.json", "{}");
  EXPECT_THAT(LoadModelSpec(*OpenCheckpoint(folder.path() / "config.json")),
              FailsWith("is not a GGUF file; give one, or the folder"));
}

absl::StatusOr<GenerationConfig> LoadGeneration(const char* generation, const char* model = "{}") {
  const TempFolder folder;
  WriteFile(folder.path() / "config.json", model);
  if (generation != nullptr) WriteFile(folder.path() / "generation_config.json", generation);
  return LoadGenerationConfig(FolderCheckpoint(folder.path()));
}

TEST(GenerationConfig, EosTokensAreTheUnion) {
  ASSERT_OK_AND_ASSIGN(
      const GenerationConfig config,
      LoadGeneration(R"({"eos_token_id": [9, 2, null, -1]})",
                     R"({"eos_token_id": 2, "text_config": {"eos_token_id": [5]}})"));
  EXPECT_THAT(config.eos_tokens, ElementsAre(2, 5, 9));
}

TEST(GenerationConfig, TheFileIsOptional) {
  ASSERT_OK_AND_ASSIGN(const GenerationConfig config,
                       LoadGeneration(nullptr, R"({"eos_token_id": 7})"));
  EXPECT_THAT(config.eos_tokens, ElementsAre(7));
  EXPECT_FALSE(config.sampling.temperature || config.sampling.top_k || config.sampling.top_p ||
               config.sampling.min_p || config.sampling.repetition_penalty);
}

TEST(GenerationConfig, SamplingDefaults) {
  ASSERT_OK_AND_ASSIGN(const GenerationConfig config,
                       LoadGeneration(R"({"temperature": 0.7, "top_k": 20, "top_p": 0.8,
                                          "min_p": 0.05, "repetition_penalty": 1.1})"));
  EXPECT_EQ(config.sampling.temperature, 0.7f);
  EXPECT_EQ(config.sampling.top_k, 20);
  EXPECT_EQ(config.sampling.top_p, 0.8f);
  EXPECT_EQ(config.sampling.min_p, 0.05f);
  EXPECT_EQ(config.sampling.repetition_penalty, 1.1f);

  ASSERT_OK_AND_ASSIGN(
      const GenerationConfig greedy,
      LoadGeneration(R"({"do_sample": false, "temperature": 0.7, "top_k": -1, "top_p": 0})"));
  EXPECT_EQ(greedy.sampling.temperature, 0.0f);
  EXPECT_EQ(greedy.sampling.top_k, 0);
  EXPECT_GT(greedy.sampling.top_p, 0.0f);
}

TEST(GenerationConfig, SuppressedTokensAndPenalties) {
  ASSERT_OK_AND_ASSIGN(const GenerationConfig config,
                       LoadGeneration(R"({"suppress_tokens": [9, 3], "begin_suppress_tokens": [4],
                                          "presence_penalty": 1.5, "frequency_penalty": -0.5})"));
  EXPECT_THAT(config.suppress_tokens, ElementsAre(3, 9));
  EXPECT_THAT(config.begin_suppress_tokens, ElementsAre(4));
  EXPECT_EQ(config.sampling.presence_penalty, 1.5f);
  EXPECT_EQ(config.sampling.frequency_penalty, -0.5f);
  EXPECT_THAT(config.ignored_keys, ElementsAre());
  EXPECT_THAT(LoadGeneration(R"({"presence_penalty": 3})"), FailsWith("presence_penalty must"));
  EXPECT_THAT(LoadGeneration(R"({"suppress_tokens": ["a"]})"), FailsWith("suppress_tokens[0]"));
}

TEST(GenerationConfig, NamesTheKeysThatWouldChangeAnAnswer) {
  ASSERT_OK_AND_ASSIGN(
      const GenerationConfig config,
      LoadGeneration(R"({"num_beams": 4, "no_repeat_ngram_size": 1, "bad_words_ids": [[5]],
                         "typical_p": 1.0, "epsilon_cutoff": 0.0, "forced_eos_token_id": null,
                         "sequence_bias": [], "token_healing": false, "_from_model_config": true,
                         "transformers_version": "5.0", "pad_token_id": 3, "new_idea": "on"})"));
  EXPECT_THAT(config.ignored_keys,
              ElementsAre("bad_words_ids", "new_idea", "no_repeat_ngram_size", "num_beams"));
}

TEST(GenerationConfig, AForcedTokenOfZeroIsNotOff) {
  ASSERT_OK_AND_ASSIGN(
      const GenerationConfig config,
      LoadGeneration(R"({"forced_bos_token_id": 0, "forced_eos_token_id": 0, "pad_token_id": 0})"));
  EXPECT_THAT(config.ignored_keys, ElementsAre("forced_bos_token_id", "forced_eos_token_id"));
}

TEST(GenerationConfig, AFaultNamesTheFileAndTheKey) {
  for (const std::string key : {"temperature", "top_k", "top_p", "min_p", "repetition_penalty"}) {
    for (const char* value : {"-2", "NaN", "1e99", R"("1")"}) {
      EXPECT_THAT(LoadGeneration(absl::StrCat("{\"", key, "\": ", value, "}").c_str()),
                  FailsWith("generation_config.json: " + key));
    }
  }
  // The range that is stated must leave out the value.
  EXPECT_THAT(LoadGeneration(R"({"temperature": Infinity})"),
              FailsWith("must be from 0 to 3.40282e+38, but is inf"));
  EXPECT_THAT(LoadGeneration(R"({"repetition_penalty": 1e-50})"),
              FailsWith("must be from 1.4013e-45 to 3.40282e+38, but is 1e-50"));
  EXPECT_THAT(LoadGeneration(R"({"eos_token_id": ["</s>"]})"), FailsWith("eos_token_id[0]"));
}

}  // namespace
}  // namespace nibble
