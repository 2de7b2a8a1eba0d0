// A vision tower as plain data, with what its image processor does. Nothing that reads it needs to
// know which family it came from.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "backend/image.h"
#include "backend/model/model_spec.h"
#include "kernels/spec/vision.h"

namespace nibble {

// A tensor that is read as floats, whatever its type. As all of a tower's names, its name lacks the
// prefixes that wrappers add: it is such as "visual.blocks.0.norm1.bias".
struct TensorSpec {
  std::string name;
  std::vector<int64_t> shape;
};

// LayerNorm if it has a bias, and otherwise RMSNorm, which may lack the weight too.
struct TowerNormSpec {
  int size = 0;
  float eps = 0;
  std::optional<TensorSpec> weight, bias;
};

struct TowerLinearSpec {
  MatrixSpec weight;
  std::optional<TensorSpec> bias;
  // Scalars that clamp it: the input's lower and upper bound, and then the output's.
  std::optional<std::array<TensorSpec, 4>> bounds;
};

// In these formulas a part that is absent changes nothing. With h = attention_norm(x):
//
//   x += attention_post_norm(output(attention(rope(query_norm(q)), rope(key_norm(k)),
//   value_norm(v)))) x += mlp_post_norm(down(gelu(gate(g)) * up(g))), where g = mlp_norm(x)
struct TowerLayerSpec {
  TowerNormSpec attention_norm, mlp_norm;
  // These make q, k and v of h: three matrices, or one that has the rows of all three.
  std::vector<TowerLinearSpec> qkv;
  std::optional<TowerNormSpec> query_norm, key_norm, value_norm;  // Of each head.
  TowerLinearSpec output, gate;
  std::optional<TowerLinearSpec> up;
  TowerLinearSpec down;
  std::optional<TowerNormSpec> attention_post_norm, mlp_post_norm;
};

// A token is output(exact_gelu(hidden(its normed patches, joined))).
struct PatchMergerSpec {
  TowerNormSpec norm;
  TowerLinearSpec hidden, output;
};

// A token is output(norm((the mean of its patches * factor - bias) * scale)).
struct PatchPoolerSpec {
  float factor = 1;
  std::optional<TensorSpec> bias, scale;
  TowerNormSpec norm;
  TowerLinearSpec output;
};

struct TowerSpec {
  ImageFormat format;
  std::array<float, 3> pixel_scale{}, pixel_shift{};  // As PatchesParams has them.
  int patch_side = 0;                                 // In pixels.
  int merge = 0;                                      // The patches along a token's side.

  int hidden_size = 0;
  // Either a matrix [hidden][side * side * 3], or a convolution [hidden][3][frames][side][side]
  // over as many copies of the image.
  std::variant<MatrixSpec, TensorSpec> patch_weight;
  std::optional<TensorSpec> patch_bias;
  TensorSpec positions;
  PositionTable position_table = PositionTable::kSquare;
  int position_side = 0;

  int query_heads = 0, kv_heads = 0, head_dim = 0;
  float attention_scale = 0;
  // Half of a head's pairs turn by one axis of the image, and half by the other. With one part the
  // row's pairs come first, and with two the column has the first part.
  int rope_parts = 1;
  double rope_theta = 0;
  std::vector<TowerLayerSpec> layers;
  std::variant<PatchMergerSpec, PatchPoolerSpec> ending;

  // The rest says what images change in the decoder.
  int output_size = 0;  // Its hidden size.
  // The id that an image's tokens look up in place of the placeholder, in tables that remain
  // theirs.
  int32_t lookup_token = 0;
  bool two_way = false;  // As in ImageCapacity. It holds in the layers with a sliding window alone.
  // For M-RoPE, the axis of each of a head's pairs: 0 for where the image begins, 1 for the row and
  // 2 for the column. It is empty if positions are ordinary.
  std::vector<int32_t> decoder_axes;

  int token_patches() const { return merge * merge; }
  int patch_values() const { return 3 * patch_side * patch_side; }
  // Every tensor. The first list has the matrices that a checkpoint may have quantized.
  std::vector<MatrixSpec> Matrices() const;
  std::vector<TensorSpec> Tensors() const;
};

// Whether models of this config's type have a tower that ReadTowerSpec knows, and this one has it.
bool HasTower(const JsonNode& config);

// Reads and validates config.json's vision_config, and the image processor's settings, for a config
// that HasTower. An image gets at most `max_tokens`. An error names the file and the key.
absl::StatusOr<TowerSpec> ReadTowerSpec(const JsonNode& config, const JsonNode& processor,
                                        const ModelSpec& decoder, int max_tokens);

}  // namespace nibble
