#include "backend/model/model_spec.h"

#include <set>

#include "absl/strings/str_join.h"
#include "backend/model/config.h"
#include "backend/model/families.h"
#include "base/json_file.h"

namespace nibble {
namespace {

struct Family {
  const char* model_type;
  absl::StatusOr<ModelSpec> (*read)(const JsonNode& config);
};

constexpr Family kFamilies[] = {
    {"gemma3_text", ReadGemma3},
    {"gemma4_text", ReadGemma4},
    {"gemma4_unified_text", ReadGemma4Unified},
    {"gpt_oss", ReadGptOss},
    {"granitemoe", ReadGraniteMoe},
    {"llama", ReadLlama},
    {"ministral", ReadMistral},
    {"ministral3", ReadMinistral3},
    {"mistral", ReadMistral},
    {"mixtral", ReadMixtral},
    {"muse_glimmer_text", ReadMuseGlimmer},
    {"qwen2", ReadQwen2},
    {"qwen3", ReadQwen3},
    {"qwen3_5_moe_text", ReadQwen35Moe},
    {"qwen3_5_text", ReadQwen35},
    {"qwen3_moe", ReadQwen3Moe},
    {"qwen3_next", ReadQwen3Next},
};

// Multimodal models that run text through the decoder of their text_config and nothing else.
struct Wrapper {
  const char *model_type, *default_text_type;
};

constexpr Wrapper kWrappers[] = {
    {"gemma3", "gemma3_text"},
    {"gemma4", "gemma4_text"},
    {"gemma4_unified", "gemma4_unified_text"},
    {"mistral3", "mistral"},
    {"muse_glimmer", "muse_glimmer_text"},
    {"qwen3_5", "qwen3_5_text"},
    {"qwen3_5_moe", "qwen3_5_moe_text"},
};

absl::StatusOr<ModelSpec> ReadFamily(const JsonNode& config, const std::string& type) {
  std::set<std::string> supported;
  for (const Family& family : kFamilies) {
    if (type == family.model_type) return family.read(config);
    supported.insert(family.model_type);
  }
  for (const Wrapper& wrapper : kWrappers) supported.insert(wrapper.model_type);
  return config["model_type"].Error(
      "is \"", type, "\", which is not supported; use a model of one of these types: ",
      absl::StrJoin(supported, ", "));
}

absl::StatusOr<ModelSpec> ReadFamilyOrWrapper(const JsonNode& config, const std::string& type) {
  for (const Wrapper& wrapper : kWrappers) {
    if (type != wrapper.model_type) continue;
    const JsonNode text = config["text_config"];
    ASSIGN_OR_RETURN(const std::string text_type,
                     text["model_type"].GetOr<std::string>(wrapper.default_text_type));
    // Some of MLX's conversions move the decoder's keys to the top.
    const bool is_flat = !text.present() && config["num_hidden_layers"].present();
    ASSIGN_OR_RETURN(ModelSpec model, ReadFamily(is_flat ? config : text, text_type));
    ASSIGN_OR_RETURN(model.tied_head, config["tie_word_embeddings"].GetOr(model.tied_head));
    return model;
  }
  return ReadFamily(config, type);
}

// Lists the tensors of a model.
struct Inventory {
  std::vector<MatrixSpec> matrices;
  std::vector<VectorSpec> vectors;
  std::vector<BankSpec> banks;

  explicit Inventory(const ModelSpec& model) {
    AddAll(model.embedding, model.per_layer_inputs);
    for (const LayerSpec& layer : model.layers) {
      std::visit([this](const auto& mixer) { Add(mixer); }, layer.mixer);
      AddAll(layer.feed_forward, layer.mixture, layer.joint_norm, layer.input, layer.output_scale);
    }
    AddAll(model.final_norm, model.head);
  }

  void Add(const MatrixSpec& matrix) { matrices.push_back(matrix); }
  void Add(const VectorSpec& vector) { vectors.push_back(vector); }
  void Add(const BankSpec& bank) { banks.push_back(bank); }
  void Add(const NormSpec& norm) { Add(norm.weight); }
  void Add(const ProjectionSpec& projection) { AddAll(projection.weight, projection.bias); }
  void Add(const AttentionLayerSpec& part) {
    AddAll(part.norm, part.query_norm, part.key_norm, part.query);
    if (!part.cache_layer) Add(part.key);
    if (!part.cache_layer && !part.value_from_key) Add(part.value);
    AddAll(part.gate, part.sinks, part.output, part.post_norm);
  }
  void Add(const RecurrenceLayerSpec& part) {
    AddAll(part.norm, part.qkv, part.gate, part.decay, part.beta, part.convolution, part.decay_log,
           part.decay_bias, part.head_norm, part.output);
  }
  void Add(const FeedForwardLayerSpec& part) {
    AddAll(part.norm, part.gate, part.up, part.down, part.output_gate, part.post_norm);
  }
  void Add(const MixtureLayerSpec& part) {
    AddAll(part.norm, part.router_norm, part.router, part.expert_scales, part.gate_up, part.down,
           part.post_norm);
  }
  void Add(const LayerInputSpec& part) { AddAll(part.gate, part.output, part.post_norm); }
  void Add(const PerLayerInputsSpec& part) { AddAll(part.embedding, part.projection, part.norm); }

  template <class Part>
  void Add(const std::optional<Part>& part) {
    if (part) Add(*part);
  }
  template <class... Parts>
  void AddAll(const Parts&... parts) {
    (Add(parts), ...);
  }
};

}  // namespace

std::vector<MatrixSpec> ModelSpec::Matrices() const { return Inventory(*this).matrices; }
std::vector<VectorSpec> ModelSpec::Vectors() const { return Inventory(*this).vectors; }
std::vector<BankSpec> ModelSpec::Banks() const { return Inventory(*this).banks; }

absl::StatusOr<ModelSpec> ReadModelSpec(const JsonNode& config) {
  ASSIGN_OR_RETURN(const std::string type, config["model_type"].Get<std::string>());
  ASSIGN_OR_RETURN(ModelSpec model, ReadFamilyOrWrapper(config, type));
  model.architecture = type;
  return model;
}

}  // namespace nibble
