// A model as plain data. Nothing that reads it needs to know which family it came from.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "base/status.h"
#include "kernels/spec/elementwise.h"
#include "kernels/spec/rope.h"

namespace nibble {

// Rows are outputs and columns inputs.
struct MatrixSpec {
  enum class Role { kProjection, kEmbedding, kHead };

  std::string name;  // Such as "model.layers.0.mlp.up_proj.weight".
  int rows = 0, columns = 0;
  Role role = Role::kProjection;
};

struct VectorSpec {
  enum class Role { kNormWeight, kBias };

  std::string name;
  int size = 0;
  Role role = Role::kNormWeight;
};

struct ProjectionSpec {
  MatrixSpec weight;
  std::optional<VectorSpec> bias;
};

// RMSNorm over weight.size elements.
struct NormSpec {
  VectorSpec weight;
  float eps = 0;
};

// x += output(attention(rope(query_norm(query(h))), rope(key_norm(key(h))), value(h))), where
// h = norm(x).
struct AttentionLayerSpec {
  NormSpec norm;
  int query_heads = 0, kv_heads = 0, head_dim = 0;
  ProjectionSpec query, key, value, output;
  std::optional<NormSpec> query_norm, key_norm;  // Of each head, with one weight for all heads.
  Rotation rotation;
  float scale = 0;  // Of the scores.
  int window = 0;   // Position p sees p - window + 1 to p; 0 sees everything.
};

// x += down(activation(gate(h)) * up(h)), where h = norm(x).
struct FeedForwardLayerSpec {
  NormSpec norm;
  int width = 0;
  Activation activation = Activation::kSilu;
  ProjectionSpec gate, up, down;
};

struct LayerSpec {
  AttentionLayerSpec attention;
  FeedForwardLayerSpec feed_forward;
};

// logits = head(final_norm(layers(embedding[token]))).
struct ModelSpec {
  std::string architecture;  // config.json's model_type: to report, never to branch on.
  int hidden_size = 0;
  int vocabulary_size = 0;  // Rows of the embedding and of the head.
  int max_context = 0;      // Positions, with what the RoPE scaling adds.

  MatrixSpec embedding;
  std::vector<LayerSpec> layers;
  NormSpec final_norm;
  MatrixSpec head;
  // What the config says. Weights::head_is_embedding() has the last word.
  bool tied_head = false;

  // Every tensor, layer by layer. The head is the last matrix.
  std::vector<MatrixSpec> Matrices() const;
  std::vector<VectorSpec> Vectors() const;
};

// Reads and validates config.json in `folder`: sizes are positive and agree with each other, and
// heads and rotations are ones that the kernels take. An error names the file and the key.
absl::StatusOr<ModelSpec> LoadModelSpec(const std::filesystem::path& folder);

}  // namespace nibble
