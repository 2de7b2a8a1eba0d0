#include "backend/checkpoint/gguf/placement.h"

#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "backend/checkpoint/gguf/rope_factors.h"
#include "backend/model/decoder.h"
#include "backend/model/joined_matrices.h"

namespace nibble::gguf {
namespace {

std::string Block(int layer) { return absl::StrCat("blk.", layer, "."); }

class Placer {
 public:
  explicit Placer(const Files& files)
      : files_(files),
        architecture_(files.KeysUnder("general.").String("architecture").value_or("")) {
    Keys keys = files.KeysUnder(architecture_ + ".");
    const int blocks = keys.Integer("block_count").value_or(0);
    const int mtp_layers = keys.Integer("nextn_predict_layers").value_or(0);
    // The MTP layers are the last blocks.
    for (int layer = blocks - mtp_layers; layer < blocks && layer < kMaxLayers; ++layer) {
      mtp_blocks_.push_back(Block(layer));
    }
  }

  Placements Model(const ModelSpec& model) && {
    Put(model.embedding, "token_embd");
    Put(model.final_norm, "output_norm");
    Put(model.head, model.tied_head && !files_.Has("output.weight") ? "token_embd" : "output");
    if (const std::optional<PerLayerInputsSpec>& inputs = model.per_layer_inputs) {
      Put(inputs->embedding, "per_layer_token_embd");
      Put(inputs->projection, "per_layer_model_proj");
      Put(inputs->norm, "per_layer_proj_norm");
    }
    for (int index = 0; index < std::ssize(model.layers); ++index) {
      prefix_ = Block(index);
      Layer(model.layers[index]);
    }
    result_.idle.insert(kRopeFactors);  // It is part of the config.
    for (const std::string& block : mtp_blocks_) {
      for (const std::string& name : TensorsUnder(block)) result_.idle.insert(name);
    }
    return std::move(result_);
  }

  absl::StatusOr<Placements> Mtp(const DrafterSpec& drafter) && {
    if (!drafter.is_inside_model || mtp_blocks_.empty() || TensorsUnder(mtp_blocks_[0]).empty()) {
      return absl::NotFoundError(absl::StrCat(files_.name(), " has no MTP layer"));
    }
    const auto& chain = std::get<ChainSpec>(drafter.method);
    prefix_ = mtp_blocks_[0];
    Layer(drafter.decoder.layers[0]);
    Put(chain.embedding_norm, "nextn.enorm");
    Put(chain.feature_norm, "nextn.hnorm");
    Put(chain.input, "nextn.eh_proj");
    Put(drafter.decoder.final_norm, "nextn.shared_head_norm");
    return std::move(result_);
  }

 private:
  // A projection that may be one of several in a tensor.
  struct Part {
    const ProjectionSpec* spec;  // Null if the model does not use these rows.
    const char* module;
    int rows;
    Transposition order;
  };

  std::vector<std::string> TensorsUnder(const std::string& prefix) const {
    std::vector<std::string> names;
    for (auto next = files_.tensors().lower_bound(prefix);
         next != files_.tensors().end() && next->first.starts_with(prefix); ++next) {
      names.push_back(next->first);
    }
    return names;
  }

  Placement& PutTensor(const std::string& spec_name, const std::string& tensor) {
    return result_.of_spec[spec_name] = {prefix_ + tensor};
  }
  void Put(const MatrixSpec& matrix, const std::string& module) {
    PutTensor(matrix.name, module + ".weight");
  }
  void Put(const NormSpec& norm, const std::string& module) {
    PutTensor(norm.weight.name, module + ".weight");
  }
  void Put(const ProjectionSpec& projection, const std::string& module) {
    Put(projection.weight, module);
    if (projection.bias) PutTensor(projection.bias->name, module + ".bias");
  }
  template <class Spec>
  void Put(const std::optional<Spec>& spec, const std::string& module) {
    if (spec) Put(*spec, module);
  }

  // The file has the parts as modules of their own, or one after the other in `joined`. Weights and
  // biases may differ in that.
  void PutParts(const std::string& joined, const std::vector<Part>& parts) {
    int before = 0, after = 0;
    for (const Part& part : parts) after += part.rows;
    for (const Part& part : parts) {
      after -= part.rows;
      const auto put = [&](const std::string& spec_name, const char* suffix) {
        const bool is_joined = files_.Has(prefix_ + joined + suffix);
        Placement& placement = PutTensor(spec_name, (is_joined ? joined : part.module) + suffix);
        placement.rows = part.order;
        placement.rows_before = is_joined ? before : 0;
        placement.rows_after = is_joined ? after : 0;
      };
      if (part.spec != nullptr) put(part.spec->weight.name, ".weight");
      if (part.spec != nullptr && part.spec->bias) put(part.spec->bias->name, ".bias");
      before += part.rows;
    }
  }

  void Mixer(const AttentionLayerSpec& attention) {
    // ggml turns neighbouring elements of these architectures' heads together, where transformers
    // pairs the two halves.
    const bool pairs_neighbours = architecture_ == "llama" || architecture_ == "mistral3" ||
                                  architecture_ == "granitemoe" || architecture_ == "muse-glimmer";
    const Transposition order =
        pairs_neighbours ? Transposition{0, 2, attention.head_dim / 2, 1} : Transposition{};
    const bool has_key = !attention.cache_layer, has_value = has_key && !attention.value_from_key;
    const int kv_rows = attention.kv_heads * attention.head_dim;
    PutParts("attn_qkv", {{&attention.query, "attn_q", attention.query.weight.rows, order},
                          {has_key ? &attention.key : nullptr, "attn_k", kv_rows, order},
                          {has_value ? &attention.value : nullptr, "attn_v", kv_rows}});
    Put(attention.norm, "attn_norm");
    Put(attention.query_norm, "attn_q_norm");
    Put(attention.key_norm, "attn_k_norm");
    Put(attention.gate, "attn_gate");
    if (attention.sinks) PutTensor(attention.sinks->name, "attn_sinks.weight");
    Put(attention.output, "attn_output");
    Put(attention.post_norm, "post_attention_norm");
    if (has_key) return;
    for (const char* module : {"attn_k.", "attn_v.", "attn_k_norm."}) {
      for (const std::string& name : TensorsUnder(prefix_ + module)) result_.idle.insert(name);
    }
  }

  void Mixer(const RecurrenceLayerSpec& layer) {
    // transformers groups the value heads by their key head, and so does Qwen3-Next's file. Any
    // other has the first value head of each key head, then the second of each, and so on.
    const std::vector<JoinedMatrix> joined = JoinedMatrices(layer);
    const RecurrentHeads& heads = layer.heads;
    const auto order = [&](int first, int run) {
      if (!joined.empty()) return Transposition{};
      return Transposition{first, heads.key_heads, heads.value_heads / heads.key_heads, run};
    };
    const int first_value = heads.channels() - heads.value_width();
    // Older converters left in_proj_qkvz as it is.
    if (!joined.empty() && files_.Has(prefix_ + "ssm_in.weight")) {
      Put(joined.front().whole, "ssm_in");
    } else {
      PutParts("attn_qkv_gate",
               {{&layer.qkv, "attn_qkv", heads.channels(), order(first_value, heads.dim)},
                {&layer.gate, "attn_gate", heads.value_width(), order(0, heads.dim)}});
    }
    if (!joined.empty()) {
      Put(joined.back().whole, "ssm_ba");
    } else {
      PutParts("ssm_beta_alpha", {{&layer.beta, "ssm_beta", heads.value_heads, order(0, 1)},
                                  {&layer.decay, "ssm_alpha", heads.value_heads, order(0, 1)}});
    }
    PutTensor(layer.convolution.name, "ssm_conv1d.weight").rows =
        order(first_value * kConvolutionWidth, heads.dim * kConvolutionWidth);
    PutTensor(layer.decay_log.name, "ssm_a").rows = order(0, 1);
    PutTensor(layer.decay_bias.name, "ssm_dt.bias").rows = order(0, 1);
    PutTensor(layer.output.weight.name, "ssm_out.weight").columns = order(0, heads.dim);
    Put(layer.norm, "attn_norm");
    Put(layer.head_norm, "ssm_norm");
  }

  void Mixture(const MixtureLayerSpec& mixture) {
    Put(mixture.router, "ffn_gate_inp");
    if (mixture.router_norm) PutTensor(mixture.router_norm->weight.name, "ffn_gate_inp.scale");
    if (mixture.expert_scales) PutTensor(mixture.expert_scales->name, "ffn_down_exps.scale");
    if (constexpr char kJoined[] = "ffn_gate_up_exps.weight"; files_.Has(prefix_ + kJoined)) {
      PutTensor(mixture.gate_up.name, kJoined);
    } else {
      PutTensor(mixture.gate_up.name, "ffn_gate_exps.weight").up = prefix_ + "ffn_up_exps.weight";
    }
    PutTensor(mixture.down.name, "ffn_down_exps.weight");
    if (mixture.down.shape.biased) {
      result_.of_spec[mixture.gate_up.name].biases = {prefix_ + "ffn_gate_exps.bias",
                                                      prefix_ + "ffn_up_exps.bias"};
      result_.of_spec[mixture.down.name].biases = {prefix_ + "ffn_down_exps.bias"};
    }
    Put(mixture.post_norm, "post_ffw_norm_2");
  }

  void Layer(const LayerSpec& layer) {
    std::visit([this](const auto& mixer) { Mixer(mixer); }, layer.mixer);
    const bool keeps_name = architecture_.starts_with("qwen35") || architecture_ == "qwen3next" ||
                            architecture_ == "gpt-oss";
    const char* norm = keeps_name ? "post_attention_norm" : "ffn_norm";
    if (const std::optional<FeedForwardLayerSpec>& mlp = layer.feed_forward) {
      const std::string suffix = mlp->output_gate ? "_shexp" : "";  // It is a shared expert.
      Put(mlp->norm, norm);
      Put(mlp->gate, "ffn_gate" + suffix);
      Put(mlp->up, "ffn_up" + suffix);
      Put(mlp->down, "ffn_down" + suffix);
      Put(mlp->output_gate, "ffn_gate_inp_shexp");
      Put(mlp->post_norm, layer.joint_norm ? "post_ffw_norm_1" : "post_ffw_norm");
    }
    if (layer.mixture) {
      Put(layer.mixture->norm, layer.joint_norm ? "pre_ffw_norm_2" : norm);
      Mixture(*layer.mixture);
    }
    Put(layer.joint_norm, "post_ffw_norm");
    if (layer.input) {
      Put(layer.input->gate, "inp_gate");
      Put(layer.input->output, "proj");
      Put(layer.input->post_norm, "post_norm");
    }
    if (layer.output_scale) PutTensor(layer.output_scale->name, "layer_output_scale.weight");
  }

  const Files& files_;
  std::string architecture_;
  std::vector<std::string> mtp_blocks_;
  std::string prefix_;  // Of the layer that is being placed.
  Placements result_;
};

}  // namespace

Placements PlaceModel(const Files& files, const ModelSpec& model) {
  return Placer(files).Model(model);
}

absl::StatusOr<Placements> PlaceMtp(const Files& files, const DrafterSpec& drafter) {
  return Placer(files).Mtp(drafter);
}

}  // namespace nibble::gguf
