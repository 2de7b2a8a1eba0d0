// A drafter as plain data. Below, x[t] is the token at position t, E the embedding, and ‖ puts two
// vectors side by side. The target has computed position t, and has sampled x[t + 1].
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "backend/model/model_spec.h"

namespace nibble {

// A tensor of token ids.
struct TokenTableSpec {
  std::string name;
  int size = 0;
  bool is_relative = false;  // Entry i is stored less i.
};

// Only the tokens of the `kept` clusters with the best scores may be drafted.
struct ClustersSpec {
  ProjectionSpec centroids;  // [clusters][hidden], which scores the head's input
  TokenTableSpec tokens;     // The vocabulary, cluster by cluster.
  int kept = 0;
};

// A drafter that makes one draft after the other. The feature f is projection(taps of t), or
// without taps the target's last state after its final norm. A pass at position t computes
//
//   u = embedding_norm(E x[t + 1]) ‖ feature_norm(f)
//   g = layers(input(u))
//
// and head(final_norm(g)) predicts x[t + 2]. The next pass takes that draft, and g as its f.
struct ChainSpec {
  std::optional<NormSpec> embedding_norm, feature_norm;
  // Without it, u is the given input of the one layer's attention, and the residual stream starts
  // as f, or as feature_norm(f) if `normed_residual`.
  std::optional<ProjectionSpec> input;
  bool normed_residual = false;
  // If true, the next f is output(final_norm(g)).
  bool normed_output = false;
  std::optional<ProjectionSpec> output;
  std::optional<ClustersSpec> clusters;
};

// Filters the input of a layer's attention or MLP, and its output, as BlockConvolutionParams does.
struct ConvolutionSpec {
  std::string base;        // The tensor [input, output][kernel][hidden].
  ProjectionSpec dynamic;  // From the normed input to [input, output][kernel][hidden / group].
  int kernel = 0, group = 0;
};

// As SelectDraftsParams.
struct SelectorSpec {
  MatrixSpec predecessors, successors;
  ProjectionSpec hidden;
  int candidates = 0;
  float pair_scale = 1;
};

// A drafter that makes all its drafts at once. Each layer caches the keys and values of
// context_norm(projection(taps of t)). E x[t + 1] and the embeddings of mask tokens then go through
// the layers from position t + 1, and each mask predicts the token of its own position.
struct BlockSpec {
  int size = 0;  // The most tokens of a block, with its first.
  int mask_token = 0;
  bool predicts_next = false;  // If true, each token predicts that of the next position instead.
  NormSpec context_norm;
  // Empty, or two for each layer: its attention's and its MLP's, which both have given inputs.
  std::vector<ConvolutionSpec> convolutions;
  std::optional<SelectorSpec> selector;
};

struct DrafterSpec {
  std::string kind;  // As BackendInfo::drafter: to report, never to branch on.

  // Its embedding is the target's unless the checkpoint has one, and so is its head unless
  // `needs_head`. Its vocabulary_size counts the rows of its head. Either every layer has a cache
  // of its own, or each cache_layer is one of the target's layers.
  ModelSpec decoder;
  bool needs_embedding = false, needs_head = false;
  std::optional<TokenTableSpec> head_tokens;  // The token of each row of a reduced head.

  // Tap j is the target's residual stream after j layers.
  std::vector<int> taps;
  std::vector<NormSpec> tap_norms;           // None, one over all taps, or one for each.
  std::optional<ProjectionSpec> projection;  // Of the normed taps, side by side.

  std::variant<ChainSpec, BlockSpec> method;

  // The tensors' names begin with "model.", as a ModelSpec's do. Their checkpoint may have another
  // prefix or none, and its own name for the layer of a drafter that has only one.
  std::optional<std::string> only_layer;  // Its prefix in this spec, such as "model.layers.3.".
  bool is_inside_model = false;           // The checkpoint is a whole model's, with an MTP layer.
  bool offsets_added = false;             // The stored norms have their VectorSpec::offset in them.

  bool has_cache() const { return !decoder.layers.front().attention().cache_layer; }
  // Every matrix but the embedding, the head and the experts.
  std::vector<MatrixSpec> Matrices() const;
  std::vector<VectorSpec> Vectors() const;
};

// Reads a drafter's config.json, and checks it against the target. An error names the file and key.
absl::StatusOr<DrafterSpec> ReadDrafterSpec(const JsonNode& config, const ModelSpec& target);

// The MTP layer that the target's own checkpoint would hold. NOT_FOUND if its family has none.
absl::StatusOr<DrafterSpec> MtpOf(const ModelSpec& target);
// Whether a model's config.json says that it was trained with an MTP layer.
absl::StatusOr<bool> DeclaresMtp(const JsonNode& config);

}  // namespace nibble
