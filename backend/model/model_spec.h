// A model as plain data. Nothing that reads it needs to know which family it came from.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/status.h"
#include "kernels/spec/elementwise.h"
#include "kernels/spec/experts.h"
#include "kernels/spec/recurrence.h"
#include "kernels/spec/rope.h"

namespace nibble {

class JsonNode;

// Rows are outputs and columns inputs.
struct MatrixSpec {
  enum class Role { kProjection, kEmbedding, kHead, kRouter, kLayerEmbedding };

  std::string name;  // Such as "model.layers.0.mlp.up_proj.weight".
  int rows = 0, columns = 0;
  Role role = Role::kProjection;
};

// Weights::Vector returns (offset + stored) * factor, so no block needs to read those two.
struct VectorSpec {
  enum class Role {
    kNormWeight,
    kPostNormWeight,
    kBias,
    kScale,
    kConvolution,
    kDecayLog,
    kDecayBias
  };

  std::string name;
  int size = 0;
  Role role = Role::kNormWeight;
  float offset = 0, factor = 1;
  // If set, transformers keeps no such tensor, and each element is this.
  std::optional<float> constant{};
};

// A bank is one projection's weights for all the experts of an MoE layer: one matrix for each
// expert, or two (gate and up) if the shape is gated.
struct BankSpec {
  std::string name;  // Such as "model.layers.0.mlp.experts.gate_up_proj".
  BankShape shape;
  // If true, the tensor of this name alternates the rows of gate and up, and in 16 bits holds each
  // expert by column.
  bool interleaved = false;
};

struct ProjectionSpec {
  MatrixSpec weight;
  std::optional<VectorSpec> bias;
};

// RMSNorm over weight.size elements. In the formulas below, a norm that is absent changes nothing.
struct NormSpec {
  VectorSpec weight;
  float eps = 0;
};

// post_norm(output(attention(q, k, v))), where h = norm(x) and
//
//   q = query_factor * rope(query_norm(query(h)))
//   k = rope(key_norm(key(h)))
//   v = value_norm(value(h))
//
// Heads, window and rotation may all differ from layer to layer. head_dim is at most 512.
struct AttentionLayerSpec {
  NormSpec norm;
  int query_heads = 0, kv_heads = 0, head_dim = 0;
  ProjectionSpec query, key, value, output;
  std::optional<NormSpec> query_norm, key_norm;  // Of each head, with one weight for all heads.
  Rotation rotation;
  float scale = 0;  // Of the scores.
  int window = 0;   // Position p sees p - window + 1 to p; 0 sees everything.

  // If set, value_norm is the unit RMSNorm of each head, with this eps.
  std::optional<float> value_norm_eps;
  // If true, `value` is empty and v = value_norm(key(h)): without key_norm, and without rope.
  bool value_from_key = false;
  // If set, the layer has no cache of its own and writes none: k and v are those of this earlier
  // layer, which has its own cache and the same kv_heads, head_dim and window. `key`, `value`,
  // `key_norm` and the two fields above are then empty.
  std::optional<int> cache_layer;
  std::optional<NormSpec> post_norm;
  // If true, `query` has twice the rows: for each head, its query and then its gate. Attention's
  // result is multiplied by sigmoid(gate) before `output`.
  bool gated = false;
  std::optional<ProjectionSpec>
      gate;                         // Such gates from a matrix of their own, in place of `gated`.
  std::optional<VectorSpec> sinks;  // As AttentionBuffers::sinks.
  PositionFactor query_factor;      // Only a layer that rotates whole heads may have one.

  // The rest is for drafters.
  bool two_way = false;  // As AttentionParams::two_way.
  // If true, h is Pass::given_input, and may be wider than x. Whoever gives it has applied `norm`.
  bool input_is_given = false;
};

// A Gated DeltaNet layer: output(y), where y is what RecurrenceParams makes of the four projections
// of h = norm(x). `gate`, `decay` and `strength` give the paper's z, a and beta. All the recurrent
// layers of a model have the same heads.
struct RecurrenceLayerSpec {
  NormSpec norm;
  RecurrentHeads heads{};
  ProjectionSpec qkv, gate, decay, beta, output;
  VectorSpec convolution;            // [channels][kConvolutionWidth]
  VectorSpec decay_log, decay_bias;  // [value_heads]
  NormSpec head_norm;                // Of each head, with one weight for all heads.
};

// post_norm(sigmoid(output_gate(h)) * down(activation(gate(h)) * up(h))), where h = norm(x).
struct FeedForwardLayerSpec {
  NormSpec norm;
  int width = 0;
  Activation activation = Activation::kSilu;
  ProjectionSpec gate, up, down;
  std::optional<ProjectionSpec> output_gate;  // [1][hidden]. Without it the factor is 1.
  std::optional<NormSpec> post_norm;
  bool input_is_given = false;  // As in AttentionLayerSpec.
};

// post_norm(the sum over the chosen experts e of w[e] * down[e](activation(gate[e](h)) *
// up[e](h))), where h = norm(x). The choice and w are what RouterParams makes of the scores:
// router(h), or router(router_norm(x)) if there is such a norm.
struct MixtureLayerSpec {
  NormSpec norm;
  int experts = 0, top_k = 0;
  int width = 0;  // Of one expert.
  Activation activation = Activation::kSilu;

  ProjectionSpec router;  // [experts][hidden]
  std::optional<NormSpec> router_norm;
  bool renormalize = true;                  // RouterParams::renormalize
  std::optional<VectorSpec> expert_scales;  // RouterBuffers::scales

  BankSpec gate_up;  // Gated, [width][hidden].
  BankSpec down;     // [hidden][width]
  std::optional<NormSpec> post_norm;
};

// post_norm(output(activation(gate(x)) * inputs[layer])), with no norm before `gate`. The inputs
// are those of PerLayerInputsSpec.
struct LayerInputSpec {
  Activation activation = Activation::kGeluTanh;
  ProjectionSpec gate;    // [size][hidden]
  ProjectionSpec output;  // [hidden][size]
  NormSpec post_norm;
};

// With a = residual_scale, and leaving out the parts that are absent:
//
//   x += a * mixer(x)
//   x += a * joint_norm(feed_forward(x) + mixture(x))
//   x += a * input(x)
//   x *= output_scale
struct LayerSpec {
  // The token mixer: the part of a layer that looks at earlier tokens.
  std::variant<AttentionLayerSpec, RecurrenceLayerSpec> mixer;
  // A layer has a dense MLP, a mixture of experts (MoE), or both.
  std::optional<FeedForwardLayerSpec> feed_forward;
  std::optional<MixtureLayerSpec> mixture;
  std::optional<NormSpec> joint_norm;   // Set only where there are both.
  std::optional<LayerInputSpec> input;  // In every layer, or in none.
  float residual_scale = 1;
  std::optional<VectorSpec> output_scale;  // One element.

  bool has_attention() const { return std::holds_alternative<AttentionLayerSpec>(mixer); }
  bool has_recurrence() const { return std::holds_alternative<RecurrenceLayerSpec>(mixer); }
  // These are for a layer whose kind of mixer is known. Code that serves every kind visits `mixer`,
  // so that a new kind fails to compile there.
  AttentionLayerSpec& attention() { return std::get<AttentionLayerSpec>(mixer); }
  const AttentionLayerSpec& attention() const { return std::get<AttentionLayerSpec>(mixer); }
  const RecurrenceLayerSpec& recurrence() const { return std::get<RecurrenceLayerSpec>(mixer); }
};

// A token's inputs, [layers][size], are made once, from the x that enters the first layer:
//
//   inputs = norm(projection(x)) + embedding_scale * embedding[token]
//
// The norm takes each layer's `size` elements by themselves, with one weight for all layers.
struct PerLayerInputsSpec {
  int size = 0;
  MatrixSpec embedding;  // [vocabulary_size or more][layers * size]
  float embedding_scale = 1;
  ProjectionSpec projection;  // [layers * size][hidden]
  NormSpec norm;
};

// logits = soft_cap(head(final_norm(layers(x)))), where
// x = embedding_norm(embedding_scale * embedding[token]).
struct ModelSpec {
  std::string architecture;  // config.json's model_type: to report, never to branch on.
  int hidden_size = 0;
  int vocabulary_size = 0;  // Rows of the embedding and of the head.
  int max_context = 0;      // Positions, with what the RoPE scaling adds.

  MatrixSpec embedding;
  float embedding_scale = 1;
  std::optional<float> embedding_norm_eps;  // If set, embedding_norm is the unit RMSNorm.
  std::optional<PerLayerInputsSpec> per_layer_inputs;
  std::vector<LayerSpec> layers;
  NormSpec final_norm;
  MatrixSpec head;
  // The config's tie_word_embeddings. Weights::head_is_embedding() decides, since a tied model may
  // store both.
  bool tied_head = false;
  // If set to c, soft_cap(z) = c * tanh(z / c).
  std::optional<float> logit_cap;

  // Every tensor, layer by layer. The head is the last matrix, and no expert is among them.
  std::vector<MatrixSpec> Matrices() const;
  std::vector<VectorSpec> Vectors() const;
  std::vector<BankSpec> Banks() const;
};

// Reads and validates a config.json: sizes are positive and agree with each other, and
// heads and rotations are ones that the kernels take. An error names the file and the key.
absl::StatusOr<ModelSpec> ReadModelSpec(const JsonNode& config);

}  // namespace nibble
