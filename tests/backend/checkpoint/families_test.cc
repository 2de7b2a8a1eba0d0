// What the configs of the families other than Llama and its nearest relatives turn into.
#include <string>
#include <tuple>
#include <vector>

#include "backend/model/model_spec.h"
#include "tests/backend/checkpoint/load_config.h"
#include "tests/support/status.h"

namespace nibble {
namespace {

using test::FailsWith;
using test::Load;
using testing::Each;
using testing::ElementsAre;

template <class Read>
auto ByLayer(const ModelSpec& model, Read read) {
  std::vector<decltype(read(model.layers[0]))> values;
  for (const LayerSpec& layer : model.layers) values.push_back(read(layer));
  return values;
}

int WindowOf(const LayerSpec& layer) { return layer.attention().window; }

TEST(Families, MissingKeysTakeTheClassDefaults) {
  const struct {
    const char* type;
    int layers, hidden, vocabulary, context, kv_heads, head_dim, window, experts, top_k, width;
    double theta;
    float eps;
    bool tied;
  } families[] = {
      {"qwen3_moe", 24, 2048, 151936, 32768, 4, 64, 0, 128, 8, 768, 1e4, 1e-6f, false},
      {"mixtral", 32, 4096, 32000, 131072, 8, 128, 0, 8, 2, 14336, 1e6, 1e-5f, false},
      {"granitemoe", 32, 4096, 32000, 2048, 32, 128, 0, 8, 2, 11008, 1e4, 1e-6f, false},
      {"gpt_oss", 36, 2880, 201088, 131072, 8, 64, 128, 128, 4, 2880, 15e4, 1e-5f, false},
      {"ministral3", 34, 4096, 131072, 262144, 8, 128, 0, 0, 0, 14336, 1e6, 1e-5f, false},
      {"muse_glimmer", 52, 6656, 202048, 131072, 2, 128, 2048, 0, 0, 19968, 1e4, 1e-5f, false},
      {"gemma3", 26, 2304, 262208, 131072, 4, 256, 4096, 0, 0, 9216, 1e4, 1e-6f, true},
      {"gemma4", 30, 2304, 262144, 131072, 4, 256, 512, 0, 0, 9216, 1e4, 1e-6f, true},
      {"gemma4_unified", 30, 2304, 262144, 262144, 4, 256, 1024, 0, 0, 9216, 1e4, 1e-6f, true},
  };
  for (const auto& family : families) {
    SCOPED_TRACE(family.type);
    ASSERT_OK_AND_ASSIGN(const ModelSpec model, Load(family.type));
    EXPECT_EQ(model.architecture, family.type);
    EXPECT_EQ(model.layers.size(), family.layers);
    EXPECT_EQ(model.hidden_size, family.hidden);
    EXPECT_EQ(model.vocabulary_size, family.vocabulary);
    EXPECT_EQ(model.max_context, family.context);
    EXPECT_EQ(model.tied_head, family.tied);
    EXPECT_EQ(model.final_norm.eps, family.eps);
    EXPECT_EQ(model.per_layer_inputs.has_value(), model.architecture == "gemma4");
    const LayerSpec& layer = model.layers[0];
    EXPECT_EQ(layer.attention().kv_heads, family.kv_heads);
    EXPECT_EQ(layer.attention().head_dim, family.head_dim);
    EXPECT_EQ(layer.attention().window, family.window);
    EXPECT_EQ(layer.attention().rotation.theta, family.theta);
    EXPECT_EQ(layer.feed_forward.has_value(), family.experts == 0);
    const MixtureLayerSpec mixture = layer.mixture.value_or(MixtureLayerSpec());
    EXPECT_EQ(mixture.experts, family.experts);
    EXPECT_EQ(mixture.top_k, family.top_k);
    EXPECT_EQ(mixture.width + (layer.feed_forward ? layer.feed_forward->width : 0), family.width);
    EXPECT_EQ(mixture.renormalize, model.architecture != "qwen3_moe");
  }
}

TEST(Qwen3Moe, TwoKeysChooseTheDenseLayers) {
  ASSERT_OK_AND_ASSIGN(const ModelSpec model, Load("qwen3_moe", R"(, "num_hidden_layers": 6,
      "decoder_sparse_step": 2, "mlp_only_layers": [3, 99], "num_local_experts": 16)"));
  const auto experts = [](const LayerSpec& l) { return l.mixture ? l.mixture->experts : 0; };
  EXPECT_THAT(ByLayer(model, experts), ElementsAre(0, 16, 0, 0, 0, 16));
  EXPECT_EQ(model.layers[3].feed_forward->width, 6144);
  EXPECT_EQ(model.Banks().size(), 4);
}

TEST(Qwen3Moe, AWindowCoversAllLayers) {
  const std::string keys = R"(, "sliding_window": 9, "max_window_layers": 20)";
  EXPECT_THAT(ByLayer(Load("qwen3_moe", keys).value(), WindowOf), Each(0));
  EXPECT_THAT(
      ByLayer(Load("qwen3_moe", keys + R"(, "use_sliding_window": true)").value(), WindowOf),
      Each(9));
}

TEST(Gemma3, BothSpellingsAgree) {
  for (const std::string keys : {
           R"("sliding_window_pattern": 2, "rope_theta": 5e5, "rope_local_base_freq": 500,
              "rope_scaling": {"rope_type": "linear", "factor": 8})",
           R"("layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
              "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 500},
                "full_attention": {"rope_type": "linear", "factor": 8, "rope_theta": 5e5}})"}) {
    ASSERT_OK_AND_ASSIGN(const ModelSpec model,
                         Load("gemma3_text", R"(, "num_hidden_layers": 3, )" + keys));
    EXPECT_THAT(ByLayer(model, WindowOf), ElementsAre(4096, 0, 4096));
    EXPECT_EQ(model.layers[0].attention().rotation, (Rotation{256, 256, 256, 500}));
    EXPECT_EQ(model.layers[1].attention().rotation,
              (Rotation{256, 256, 256, 5e5, {RopeScaling::Kind::kLinear, 8}}));
    EXPECT_EQ(model.max_context, 131072);  // The factor is in it already.
    for (const VectorSpec& norm : model.Vectors()) EXPECT_EQ(norm.offset, 1) << norm.name;
  }
}

TEST(Gemma4, BothSpellingsOfTheFullLayersAgree) {
  for (const std::string keys :
       {R"("global_head_dim": 128, "num_global_key_value_heads": 2)",
        R"("per_layer_config": {"05": {"head_dim": 128, "num_key_value_heads": 2},
                                "07": {"head_dim": 128, "num_key_value_heads": 2}})"}) {
    ASSERT_OK_AND_ASSIGN(
        const ModelSpec model,
        Load("gemma4_text", R"(, "num_hidden_layers": 8, "attention_k_eq_v": true, )" + keys));
    // The last layer is always full.
    EXPECT_THAT(ByLayer(model, WindowOf), ElementsAre(512, 512, 512, 512, 512, 0, 512, 0));
    for (const LayerSpec& layer : model.layers) {
      const AttentionLayerSpec& attention = layer.attention();
      const bool full = attention.window == 0;
      EXPECT_EQ(attention.kv_heads, full ? 2 : 4);
      EXPECT_EQ(attention.value_from_key, full);
      EXPECT_EQ(attention.rotation,
                (full ? Rotation{128, 32, 128, 1e6} : Rotation{256, 256, 256, 1e4}));
    }
  }
}

TEST(Gemma4, GlobalKvHeadsCountOnlyWhereValuesAreKeys) {
  ASSERT_OK_AND_ASSIGN(const ModelSpec model,
                       Load("gemma4_text", R"(, "num_global_key_value_heads": 2)"));
  EXPECT_EQ(model.layers[5].attention().kv_heads, 4);
  EXPECT_EQ(model.layers[5].attention().head_dim, 512);
}

TEST(Gemma4, TheLastLayersShareTheLastCacheOfTheirType) {
  ASSERT_OK_AND_ASSIGN(const ModelSpec model, Load("gemma4_text", R"(, "num_hidden_layers": 9,
      "num_kv_shared_layers": 2, "use_double_wide_mlp": true, "intermediate_size": 64)"));
  const auto source = [](const LayerSpec& l) { return l.attention().cache_layer.value_or(-1); };
  EXPECT_THAT(ByLayer(model, source), ElementsAre(-1, -1, -1, -1, -1, -1, -1, 6, 5));
  EXPECT_EQ(model.layers[6].feed_forward->width, 64);
  EXPECT_EQ(model.layers[7].feed_forward->width, 128);
}

bool IsRecurrent(const LayerSpec& layer) { return layer.has_recurrence(); }

TEST(Qwen35, MissingKeysTakeTheClassDefaults) {
  for (const bool moe : {false, true}) {
    ASSERT_OK_AND_ASSIGN(const ModelSpec model, Load(moe ? "qwen3_5_moe" : "qwen3_5"));
    EXPECT_EQ(model.layers.size(), moe ? 40 : 32);
    EXPECT_EQ(model.hidden_size, moe ? 2048 : 4096);
    EXPECT_EQ(model.vocabulary_size, 248320);
    EXPECT_EQ(model.max_context, 32768);
    EXPECT_FALSE(model.tied_head);

    const RecurrentHeads heads = model.layers[2].recurrence().heads;
    EXPECT_THAT(heads, testing::FieldsAre(16, 32, 128));
    const LayerSpec& layer = model.layers[3];
    EXPECT_EQ(layer.attention().kv_heads, moe ? 2 : 4);
    EXPECT_EQ(layer.attention().query.weight.rows, 2 * 16 * 256);
    EXPECT_EQ(layer.attention().rotation, (Rotation{256, 64, 64, 1e4}));
    EXPECT_EQ(layer.feed_forward->width, moe ? 512 : 12288);
    EXPECT_EQ(layer.feed_forward->output_gate.has_value(), moe);
    const MixtureLayerSpec mixture = layer.mixture.value_or(MixtureLayerSpec());
    EXPECT_EQ(mixture.experts, moe ? 256 : 0);
    EXPECT_EQ(mixture.top_k, moe ? 8 : 0);
    EXPECT_EQ(mixture.width, moe ? 512 : 0);
  }
}

TEST(Qwen35, LayerTypesWinOverTheInterval) {
  const std::string keys = R"(, "num_hidden_layers": 3, "full_attention_interval": 2)";
  EXPECT_THAT(ByLayer(Load("qwen3_5_text", keys).value(), IsRecurrent),
              ElementsAre(true, false, true));
  const std::string types =
      R"(, "layer_types": ["full_attention", "linear_attention", "linear_attention"])";
  EXPECT_THAT(ByLayer(Load("qwen3_5_text", keys + types).value(), IsRecurrent),
              ElementsAre(false, true, true));
}

TEST(Qwen35, AnAddedScalingKeepsTheThetaAndTheFraction) {
  ASSERT_OK_AND_ASSIGN(const ModelSpec model, Load("qwen3_5_text", R"(,
      "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.5},
      "rope_scaling": {"rope_type": "linear", "factor": 4})"));
  EXPECT_EQ(model.layers[3].attention().rotation,
            (Rotation{256, 128, 128, 1e7, {RopeScaling::Kind::kLinear, 4}}));
}

TEST(GptOss, DefaultsToYarnAndIgnoresHiddenAct) {
  ASSERT_OK_AND_ASSIGN(const ModelSpec model,
                       Load("gpt_oss", R"(, "num_hidden_layers": 4, "hidden_act": "swiglu")"));
  EXPECT_THAT(ByLayer(model, WindowOf), ElementsAre(128, 0, 128, 0));
  const Rotation& rotation = model.layers[1].attention().rotation;
  EXPECT_NEAR(rotation.magnitude, 1.3466, 1e-4);
  EXPECT_FALSE(rotation.scaling.truncate);
  EXPECT_EQ(model.layers[0].mixture->activation, Activation::Clamped(1.702f, 7));
}

TEST(Ministral3, HasAQueryFactorAndNoMagnitude) {
  ASSERT_OK_AND_ASSIGN(const ModelSpec model,
                       Load("mistral3", R"(, "text_config": {"model_type": "ministral3"})"));
  const AttentionLayerSpec& attention = model.layers[0].attention();
  EXPECT_EQ(attention.rotation.magnitude, 1);
  EXPECT_EQ(attention.query_factor.At(16383), 1);
  EXPECT_NEAR(attention.query_factor.At(16384), 1.06931, 1e-5);
}

TEST(MuseGlimmer, CountsItsFullLayersFromTheEnd) {
  ASSERT_OK_AND_ASSIGN(const ModelSpec model,
                       Load("muse_glimmer_text", R"(, "num_hidden_layers": 6)"));
  EXPECT_THAT(ByLayer(model, WindowOf), ElementsAre(2048, 0, 2048, 2048, 2048, 0));
  const auto fastest = [](const LayerSpec& l) { return l.attention().rotation.Frequencies()[0]; };
  EXPECT_THAT(ByLayer(model, fastest), ElementsAre(1, 0, 1, 1, 1, 0));
}

TEST(Wrappers, TheDecodersKeysMayStandAtTheTop) {
  ASSERT_OK_AND_ASSIGN(const ModelSpec model,
                       Load("muse_glimmer", R"(, "num_hidden_layers": 52, "rope_theta": 5e5)"));
  EXPECT_EQ(model.layers[0].attention().rotation.theta, 5e5);
}

TEST(Wrappers, TheOuterConfigSaysWhetherTheHeadIsTied) {
  const std::string text = R"(, "text_config": {"model_type": "mistral", "hidden_size": 1024})";
  ASSERT_OK_AND_ASSIGN(const ModelSpec model,
                       Load("mistral3", text + R"(, "tie_word_embeddings": true)"));
  EXPECT_EQ(model.hidden_size, 1024);
  EXPECT_TRUE(model.tied_head);
  EXPECT_FALSE(Load("gemma3", R"(, "tie_word_embeddings": false)").value().tied_head);
}

TEST(Families, AFaultNamesTheKey) {
  const std::string moe = R"("enable_moe_block": true, "moe_intermediate_size": 64)";
  const std::tuple<const char*, std::string, std::string> cases[] = {
      {"qwen3_moe", R"("num_experts": 4)", "num_experts_per_tok (8) must not be above num_experts"},
      {"mixtral", R"("num_local_experts": 4, "num_experts_per_tok": 5)",
       "num_experts_per_tok (5) must not be above num_local_experts (4)"},
      {"mixtral", R"("num_local_experts": 2000)", "num_local_experts must be from 1 to 1024"},
      {"mixtral", R"("num_experts_per_tok": 0)", "num_experts_per_tok must be from 1"},
      {"qwen3_moe", R"("decoder_sparse_step": 0)", "decoder_sparse_step must be from 1"},
      {"qwen3_moe", R"("mlp_only_layers": ["0"])", "mlp_only_layers[0] must be an integer"},
      {"granitemoe", R"("logits_scaling": 0)", "logits_scaling must be from"},
      {"granitemoe", R"("residual_multiplier": 1e300)", "residual_multiplier must be from"},
      {"gpt_oss", R"("swiglu_limit": -1)", "swiglu_limit must be from"},
      {"ministral3", R"("rope_parameters": {"llama_4_scaling_beta": -1})",
       "rope_parameters.llama_4_scaling_beta must be from 0"},
      {"ministral3", R"("rope_parameters": {"rope_theta": 1e6}, "llama_4_scaling": {"beta": 0.1})",
       "llama_4_scaling is not supported"},
      {"ministral3",
       R"("num_hidden_layers": 1, "sliding_window": 8, "layer_types": ["full_attention"])",
       "layer_types leaves a layer without"},
      {"muse_glimmer_text", R"("layer_rope_theta": [0])", "layer_rope_theta has 1 entries"},
      {"muse_glimmer_text", R"("num_hidden_layers": 1, "layer_rope_theta": [5])",
       "layer_rope_theta[0] is 5, but only 0 and"},
      {"muse_glimmer_text", R"("post_norm_eps": 2)", "post_norm_eps must be from 0 to 1"},
      {"gemma3_text", R"("use_bidirectional_attention": true)",
       "use_bidirectional_attention marks"},
      {"gemma3_text", R"("final_logit_softcapping": NaN)", "final_logit_softcapping must be from"},
      {"gemma3", R"("text_config": {"hidden_size": 0})", "text_config.hidden_size must be from 1"},
      {"gemma3", R"("text_config": {"model_type": "gemma2"})", "text_config.model_type is"},
      {"gemma4_text", R"("use_bidirectional_attention": "all")", "use_bidirectional_attention"},
      {"gemma4_text", R"("sliding_window": null)", "sliding_window is missing"},
      {"gemma4_text", R"("global_head_dim": 1024)", "global_head_dim is 1024"},
      {"gemma4_text", R"("per_layer_config": {"x": {}})", "per_layer_config.x must be keyed"},
      {"gemma4_text", R"("per_layer_config": {"1": {"sliding_window": 3}})",
       "per_layer_config.1.sliding_window cannot differ"},
      {"gemma4_text", R"("num_kv_shared_layers": 30)", "num_kv_shared_layers must be from 0 to 29"},
      {"gemma4_text", R"("num_kv_shared_layers": 26)", "num_kv_shared_layers (26) leaves layer 5"},
      {"gemma4_text", R"("vocab_size_per_layer_input": 9)", "vocab_size_per_layer_input (9) must"},
      {"gemma4_text", R"("hidden_size_per_layer_input": -1)", "hidden_size_per_layer_input must"},
      {"gemma4_text", moe, "num_experts is missing"},
      {"gemma4_text", moe + R"(, "num_experts": 2, "top_k_experts": 3)", "top_k_experts (3) must"},
      {"gemma4_text",
       R"("rope_parameters": {"full_attention":
                                {"rope_type": "proportional", "partial_rotary_factor": 2}})",
       "rope_parameters.full_attention.partial_rotary_factor must be above 0"},
      {"qwen3_5_text", R"("linear_key_head_dim": 96)", "linear_key_head_dim is 96; only 16,"},
      {"qwen3_5_text", R"("linear_value_head_dim": 64)", "linear_value_head_dim (64) must equal"},
      {"qwen3_5_text", R"("linear_num_key_heads": 5)", "linear_num_key_heads (5) must divide"},
      {"qwen3_5_text", R"("linear_num_value_heads": 0)", "linear_num_value_heads must be from 1"},
      {"qwen3_5_text", R"("linear_conv_kernel_dim": 3)", "linear_conv_kernel_dim is 3; only 4"},
      {"qwen3_5_text", R"("hidden_act": "gelu_new")", "hidden_act must be silu"},
      {"qwen3_5_text", R"("partial_rotary_factor": 0.1)", "partial_rotary_factor (0.1) must take"},
      {"qwen3_5_text", R"("num_hidden_layers": 3)", "full_attention_interval leaves none of the 3"},
      {"qwen3_5_text", R"("num_hidden_layers": 1, "layer_types": ["linear_attention"])",
       "layer_types leaves none"},
      {"qwen3_5_text", R"("num_hidden_layers": 1, "layer_types": ["sliding_attention"])",
       "layer_types[0] must be full_attention or linear_attention"},
      {"qwen3_5_moe", R"("text_config": {"shared_expert_intermediate_size": 0})",
       "text_config.shared_expert_intermediate_size must be from 1"},
  };
  for (const auto& [type, keys, message] : cases) {
    EXPECT_THAT(Load(type, ", " + keys), FailsWith("config.json: " + message));
  }
}

}  // namespace
}  // namespace nibble
