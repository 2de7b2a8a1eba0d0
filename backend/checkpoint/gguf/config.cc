#include "backend/checkpoint/gguf/config.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "backend/checkpoint/gguf/rope_factors.h"
#include "backend/model/decoder.h"

namespace nibble::gguf {
namespace {

using nlohmann::json;

constexpr double kDefaultTheta = 10000;
constexpr char kNotSupported[] = "is not supported, and may change the model's answers";

// These keys do not affect text, or repeat what other keys and the tensors' shapes say.
constexpr const char* kHarmlessKeys[] = {"attention.layer_norm_epsilon",
                                         "deepstack_mapping",
                                         "feed_forward_length",
                                         "n_deepstack_layers",
                                         "pooling_type",
                                         "rope.dimension_sections",
                                         "rope.scaling.finetuned",
                                         "rope.scaling.original_context_length",
                                         "tensor_data_layout",
                                         "vocab_size"};

// These keys change nothing as long as they have this value.
constexpr std::pair<const char*, double> kNeutralKeys[] = {
    {"attention.causal", 1},
    {"attention.sliding_window", 0},
    {"expert_count", 0},
    {"expert_gating_func", 1},
    {"expert_group_count", 1},
    {"expert_group_used_count", 1},
    {"expert_shared_feed_forward_length", 0},
    {"expert_used_count", 0},
    {"rope.scaling.attn_factor", 1},
    {"rope.scaling.yarn_ext_factor", 1},
};

// Builds the config of one model. A fault in a key leaves a placeholder, and Finish reports it.
class Translator {
 public:
  Translator(const Files& files, const std::string& architecture)
      : files_(files), keys_(files.KeysUnder(architecture + ".")) {
    const int blocks = Size("block_count", kMaxLayers);
    const int mtp_layers = keys_.Integer("nextn_predict_layers", 0, blocks - 1).value_or(0);
    layers_ = blocks - mtp_layers;
    hidden_ = Size("embedding_length");
    heads_ = Size("attention.head_count");
    head_dim_ = keys_.Integer("attention.key_length", 1).value_or(std::max(hidden_ / heads_, 1));
    Expect("attention.value_length", head_dim_);
    config_ = {{"num_hidden_layers", layers_},
               {"mtp_num_hidden_layers", mtp_layers},
               {"hidden_size", hidden_},
               {"num_attention_heads", heads_},
               {"head_dim", head_dim_},
               {"max_position_embeddings", Size("context_length")},
               {"tie_word_embeddings", !files.Has("output.weight")},
               {"attention_bias", HasInAnyLayer("attn_output.bias")}};
    Require("attention.layer_norm_rms_epsilon");
    Copy("attention.layer_norm_rms_epsilon", config_, "rms_norm_eps");
    const absl::StatusOr<const Tensor*> embedding = files.Require("token_embd.weight");
    if (embedding.ok()) config_["vocab_size"] = (*embedding)->shape.front();
    status_.Update(embedding.status());
  }

  void Llama() {
    Decoder("llama");
    config_["mlp_bias"] = HasInAnyLayer("ffn_down.bias");
    // llama.cpp's converter leaves Mistral's window out, but other writers keep it. Only the first
    // Mistral 7B has one, and these numbers tell it and its fine-tunes from later ones and Llama.
    const bool is_first_mistral = layers_ == 32 && keys_.Number("feed_forward_length") == 14336 &&
                                  keys_.Number("context_length") == 32768 &&
                                  keys_.Number("rope.freq_base") == 10000;
    const int window =
        keys_.Integer("attention.sliding_window").value_or(is_first_mistral ? 4096 : 0);
    if (window > 0) {
      config_["model_type"] = "mistral";
      config_["sliding_window"] = window;
    }
    if (keys_.Integer("expert_count").value_or(0) > 0) {
      config_["model_type"] = "mixtral";
      Experts();
    }
  }

  // Mistral Small 3 has this architecture too, without the factor.
  void Mistral3() {
    Llama();
    json& rope = config_["rope_parameters"];
    if (constexpr char kKey[] = "rope.scaling.yarn_log_multiplier"; keys_.Has(kKey)) {
      rope["mscale"] = 1;
      Copy(kKey, rope, "mscale_all_dim");
    }
    if (constexpr char kKey[] = "attention.temperature_scale";
        config_["model_type"] != "mixtral" && keys_.Has(kKey)) {
      config_["model_type"] = "ministral3";
      Copy(kKey, rope, "llama_4_scaling_beta");
    }
  }

  void GptOss() {
    Attention("gpt_oss");
    Experts();
    config_["intermediate_size"] = Size("expert_feed_forward_length");
    Windows(Size("attention.sliding_window"), /*default_period=*/2);
    // Most files are older than the key.
    config_["rope_parameters"]["truncate"] = keys_.Flag("rope.scaling.yarn_truncate", false);
  }

  // The file has qk_scale_factor as the weight of the queries' norm.
  void MuseGlimmer() {
    Decoder("muse_glimmer_text");
    for (const bool slides : Windows(Size("attention.sliding_window"), /*default_period=*/4)) {
      config_["layer_rope_theta"].push_back(slides ? config_["rope_parameters"]["rope_theta"]
                                                   : json(0));
    }
    for (const auto& [key, name] : {std::pair{"logit_scale", "output_multiplier"},
                                    {"final_logit_softcapping", "final_logit_softcapping"}}) {
      Require(key);
      Copy(key, config_, name);
    }
  }

  void Qwen2() { Decoder("qwen2"); }
  void Qwen3() { Decoder("qwen3"); }

  void Qwen3Moe() {
    Attention("qwen3_moe");
    Experts();
    config_["moe_intermediate_size"] = Size("expert_feed_forward_length");
    config_["norm_topk_prob"] = keys_.Flag("expert_weights_norm", true);
  }

  void GraniteMoe() {
    Decoder("granitemoe");
    Experts();
    config_["attention_multiplier"] = 1 / std::sqrt(head_dim_);
    Copy("attention.scale", config_, "attention_multiplier");
    Copy("embedding_scale", config_, "embedding_multiplier");
    Copy("residual_scale", config_, "residual_multiplier");
    Copy("logit_scale", config_, "logits_scaling");
  }

  void Qwen35() {
    Hybrid("qwen3_5_text");
    config_["intermediate_size"] = Size("feed_forward_length");
  }

  void Qwen35Moe() { HybridMixture("qwen3_5_moe_text"); }

  void Qwen3Next() {
    HybridMixture("qwen3_next");
    config_["norm_topk_prob"] = keys_.Flag("expert_weights_norm", true);
  }

  void Gemma3() {
    Decoder("gemma3_text");
    Gemma(keys_.Integer("attention.sliding_window").value_or(0));
    // The file lacks this scale. The 27B, which alone has 62 layers, is the one model where it is
    // not the head size.
    config_["query_pre_attn_scalar"] = layers_ == 62 ? hidden_ / heads_ : head_dim_;
  }

  void Gemma4() {
    config_["model_type"] = "gemma4_text";
    status_.Update(files_.Require(kRopeFactors).status());
    Rope(/*is_partial=*/false);
    const std::vector<bool> slides = Gemma(Size("attention.sliding_window"));
    Gemma4Heads(slides);

    const int shared = keys_.Integer("attention.shared_kv_layers").value_or(0);
    const std::vector<double> widths = ByLayer("feed_forward_length");
    config_["num_kv_shared_layers"] = shared;
    config_["intermediate_size"] = widths.front();
    config_["use_double_wide_mlp"] = widths.back() != widths.front();
    config_["hidden_size_per_layer_input"] =
        keys_.Integer("embedding_length_per_layer_input").value_or(0);
    if (const auto inputs = files_.Require("per_layer_token_embd.weight"); inputs.ok()) {
      config_["vocab_size_per_layer_input"] = (*inputs)->shape.front();
    }
    const std::optional<int> expert_width = keys_.Integer("expert_feed_forward_length");
    if (keys_.Integer("expert_count").value_or(0) > 0) {
      config_["enable_moe_block"] = true;
      config_["moe_intermediate_size"] = expert_width.value_or(0);
      Experts("top_k_experts");
    }
  }

  absl::StatusOr<JsonNode> Finish() {
    for (const std::string& name : keys_.Unread()) {
      const auto is_neutral = [&](const auto& neutral) {
        return name == neutral.first && keys_.Number(name) == neutral.second;
      };
      // A tower's keys do not concern the decoder.
      const bool is_beside =
          name.starts_with("vision.") || name.starts_with("audio.") || name.starts_with("mm.");
      if (!is_beside && std::ranges::count(kHarmlessKeys, name) == 0 &&
          std::ranges::none_of(kNeutralKeys, is_neutral)) {
        keys_.Fail(name, kNotSupported);
      }
    }
    RETURN_IF_ERROR(keys_.status());
    RETURN_IF_ERROR(status_);
    return JsonNode::Parse(config_.dump(), ConfigName(files_.name()));
  }

 private:
  void Require(const char* key) {
    if (!keys_.Has(key)) keys_.Fail(key, "is missing");
  }
  int Size(const char* key, int most = INT_MAX) {
    Require(key);
    return keys_.Integer(key, 1, most).value_or(1);
  }
  void Copy(const char* key, json& object, const char* name) {
    if (const std::optional<double> number = keys_.Number(key)) object[name] = *number;
  }
  void Expect(const char* key, int size) {
    if (const int stated = keys_.Integer(key).value_or(size); stated != size) {
      keys_.Fail(key, "is ", stated, ", but only the head size, ", size, ", is supported");
    }
  }
  // The key is one number for all layers, or a list that may go on to the MTP layers.
  std::vector<double> ByLayer(const char* key) {
    Require(key);
    std::vector<double> numbers = keys_.Numbers(key);
    if (numbers.size() != 1 && std::ssize(numbers) < layers_) {
      keys_.Fail(key, "has ", numbers.size(), " items for ", layers_, " layers");
    }
    numbers.resize(layers_, numbers.empty() ? 0 : double{numbers.front()});
    return numbers;
  }
  bool HasInLayer(int layer, const char* tensor) const {
    return files_.Has(absl::StrCat("blk.", layer, ".", tensor));
  }
  bool HasInAnyLayer(const char* tensor) const {
    for (int layer = 0; layer < layers_; ++layer) {
      if (HasInLayer(layer, tensor)) return true;
    }
    return false;
  }

  void Attention(const char* model_type, bool partial_rope = false) {
    config_["model_type"] = model_type;
    config_["num_key_value_heads"] = keys_.Integer("attention.head_count_kv").value_or(heads_);
    Rope(partial_rope);
  }

  void Decoder(const char* model_type) {
    Attention(model_type);
    config_["intermediate_size"] = Size("feed_forward_length");
  }

  void Experts(const char* top_k_name = "num_experts_per_tok") {
    config_["num_experts"] = Size("expert_count");
    config_[top_k_name] = Size("expert_used_count");
  }

  json RopeScalingKeys() {
    const std::string type(keys_.String("rope.scaling.type").value_or("linear"));
    const double factor = keys_.Number("rope.scaling.factor").value_or(0);
    if (type != "none" && type != "linear" && type != "yarn") {
      keys_.Fail("rope.scaling.type", "is \"", Escaped(type),
                 "\", but only none, linear and yarn are supported");
    }
    if (!keys_.status().ok() || type == "none" || factor == 0) return {{"rope_type", "default"}};
    json rope = {{"rope_type", type}, {"factor", factor}};
    Copy("rope.scaling.original_context_length", rope, "original_max_position_embeddings");
    if (type == "linear") return rope;
    rope["truncate"] = keys_.Flag("rope.scaling.yarn_truncate", true);
    Copy("rope.scaling.yarn_beta_fast", rope, "beta_fast");
    Copy("rope.scaling.yarn_beta_slow", rope, "beta_slow");
    // The converter writes transformers' attention_factor under this key, but also vLLM's
    // attn_factor, which models set below 1 to cancel the default.
    constexpr char kMagnitude[] = "rope.scaling.yarn_attn_factor";
    Copy(kMagnitude, rope, "attention_factor");
    if (rope.value("attention_factor", 1.0) < 1) {
      keys_.Fail(kMagnitude, "is below 1, so it may either replace or multiply YaRN's own factor");
    }
    return rope;
  }

  absl::Status ApplyRopeFactors(json& rope, double theta) const {
    ASSIGN_OR_RETURN(const Tensor* tensor, files_.Require(kRopeFactors));
    ASSIGN_OR_RETURN(const std::vector<float> factors, tensor->Floats({head_dim_ / 2}));
    const std::optional<json> fit = FitRopeFactors(factors, theta);
    if (!fit) return tensor->Error("holds a RoPE scaling that is neither llama3 nor proportional");
    if (rope.value("factor", 1.0) != 1) {
      return tensor->Error("is not supported together with the key rope.scaling.factor");
    }
    rope = *fit;
    return absl::OkStatus();
  }

  void Rope(bool is_partial) {
    const double theta = keys_.Number("rope.freq_base").value_or(kDefaultTheta);
    json& rope = config_["rope_parameters"] = RopeScalingKeys();
    if (is_partial) {
      rope["partial_rotary_factor"] = RotaryFraction(Size("rope.dimension_count"), head_dim_);
      if (files_.Has(kRopeFactors)) {
        status_.Update(files_.tensors().at(kRopeFactors).Error(kNotSupported));
      }
    } else {
      Expect("rope.dimension_count", head_dim_);
      if (files_.Has(kRopeFactors)) status_.Update(ApplyRopeFactors(rope, theta));
    }
    rope["rope_theta"] = theta;
  }

  void Hybrid(const char* model_type) {
    Attention(model_type, /*partial_rope=*/true);
    const int value_heads = Size("ssm.time_step_rank");
    config_["linear_num_key_heads"] = Size("ssm.group_count");
    config_["linear_num_value_heads"] = value_heads;
    config_["linear_key_head_dim"] = Size("ssm.state_size");
    config_["linear_value_head_dim"] = 1.0 * Size("ssm.inner_size") / value_heads;
    config_["linear_conv_kernel_dim"] = Size("ssm.conv_kernel");
    Copy("full_attention_interval", config_, "full_attention_interval");
    if (!keys_.Has("attention.recurrent_layers")) return;
    for (const double recurrent : ByLayer("attention.recurrent_layers")) {
      config_["layer_types"].push_back(recurrent != 0 ? "linear_attention" : "full_attention");
    }
  }

  void HybridMixture(const char* model_type) {
    Hybrid(model_type);
    Experts();
    config_["moe_intermediate_size"] = Size("expert_feed_forward_length");
    config_["shared_expert_intermediate_size"] = Size("expert_shared_feed_forward_length");
  }

  // Returns whether each layer has the window. The pattern is a list of that, or else the period
  // of the full layers.
  std::vector<bool> Windows(int window, int default_period) {
    constexpr char kPattern[] = "attention.sliding_window_pattern";
    const bool is_listed = keys_.Numbers(kPattern).size() > 1;
    const std::vector<double> listed = is_listed ? ByLayer(kPattern) : std::vector<double>();
    const int period = is_listed ? 1 : keys_.Integer(kPattern).value_or(default_period);
    std::vector<bool> slides(layers_);
    for (int layer = 0; layer < layers_; ++layer) {
      const bool is_full = is_listed ? listed[layer] == 0 : period > 0 && (layer + 1) % period == 0;
      slides[layer] = window > 0 && !is_full;
      config_["layer_types"].push_back(slides[layer] ? "sliding_attention" : "full_attention");
    }
    config_["sliding_window"] = window > 0 ? json(window) : json();
    return slides;
  }

  std::vector<bool> Gemma(int window) {
    std::vector<bool> slides = Windows(window, /*default_period=*/6);
    const json sliding = {
        {"rope_type", "default"},
        {"rope_theta", keys_.Number("rope.freq_base_swa").value_or(kDefaultTheta)}};
    config_["rope_parameters"] = {{"full_attention", config_["rope_parameters"]},
                                  {"sliding_attention", sliding}};
    if (const double cap = keys_.Number("final_logit_softcapping").value_or(0); cap != 0) {
      config_["final_logit_softcapping"] = cap;
    }
    return slides;
  }

  void Gemma4Heads(const std::vector<bool>& slides) {
    const int sliding_dim = Size("attention.key_length_swa");
    Expect("attention.value_length_swa", sliding_dim);
    Expect("rope.dimension_count_swa", sliding_dim);
    const std::vector<double> kv_heads = ByLayer("attention.head_count_kv");
    config_["head_dim"] = sliding_dim;
    config_["num_key_value_heads"] = kv_heads.front();
    for (int layer = 0; layer < layers_; ++layer) {
      config_["per_layer_config"][absl::StrCat(layer)] = {
          {"head_dim", slides[layer] ? sliding_dim : head_dim_},
          {"num_key_value_heads", kv_heads[layer]}};
    }
    const auto first_full = static_cast<int>(std::ranges::find(slides, false) - slides.begin());
    config_["attention_k_eq_v"] =
        HasInLayer(first_full, "attn_k.weight") && !HasInLayer(first_full, "attn_v.weight");
  }

  const Files& files_;
  Keys keys_;
  absl::Status status_;  // The first fault in a tensor.
  int layers_ = 0, hidden_ = 0, heads_ = 0, head_dim_ = 0;
  json config_;
};

constexpr std::pair<const char*, void (Translator::*)()> kArchitectures[] = {
    {"gemma3", &Translator::Gemma3},
    {"gemma4", &Translator::Gemma4},
    {"gpt-oss", &Translator::GptOss},
    {"granitemoe", &Translator::GraniteMoe},
    {"llama", &Translator::Llama},
    {"mistral3", &Translator::Mistral3},
    {"muse-glimmer", &Translator::MuseGlimmer},
    {"qwen2", &Translator::Qwen2},
    {"qwen3", &Translator::Qwen3},
    {"qwen35", &Translator::Qwen35},
    {"qwen35moe", &Translator::Qwen35Moe},
    {"qwen3moe", &Translator::Qwen3Moe},
    {"qwen3next", &Translator::Qwen3Next},
};

}  // namespace

absl::StatusOr<JsonNode> TranslateConfig(const Files& files) {
  Keys keys = files.KeysUnder("");
  if (const std::string_view type = keys.String("general.type").value_or("model");
      type != "model") {
    keys.Fail("general.type", "is \"", Escaped(type), "\", so the file holds no language model");
  }
  // Weights that were rotated before they were quantized need their inputs rotated too.
  for (const std::string& name : keys.Unread()) {
    if (absl::StrContains(name, "hadamard.")) keys.Fail(name, kNotSupported);
  }
  const std::string architecture(keys.String("general.architecture").value_or(""));
  RETURN_IF_ERROR(keys.status());

  std::string supported;
  for (const auto& [name, translate] : kArchitectures) {
    absl::StrAppend(&supported, supported.empty() ? "" : ", ", name);
    if (architecture != name) continue;
    Translator translator(files, architecture);
    (translator.*translate)();
    return translator.Finish();
  }
  keys.Fail("general.architecture", "is \"", Escaped(architecture),
            "\", which is not supported; use a model of one of these: ", supported);
  return keys.status();
}

}  // namespace nibble::gguf
