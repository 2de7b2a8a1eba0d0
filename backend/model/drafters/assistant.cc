// Gemma 4's assistant: a few narrow layers that attend to the target's KV cache.
#include "backend/model/config.h"
#include "backend/model/drafters/readers.h"
#include "backend/model/families.h"

namespace nibble {
namespace {

// Each layer reads the cache of the target's last layer that has its type of attention and a cache.
absl::Status ShareTargetCaches(const JsonNode& text, const ModelSpec& target, ModelSpec& decoder) {
  for (int index = 0; index < std::ssize(decoder.layers); ++index) {
    AttentionLayerSpec& attention = decoder.layers[index].attention();
    const auto serves = [&](const LayerSpec& layer) {
      return layer.has_attention() && !layer.attention().cache_layer &&
             layer.attention().value_norm_eps &&
             (layer.attention().window > 0) == (attention.window > 0);
    };
    auto source = static_cast<int>(target.layers.size()) - 1;
    while (source >= 0 && !serves(target.layers[source])) --source;
    if (source < 0) {
      return text["layer_types"].Error("gives layer ", index, " a type of attention that this ",
                                       target.architecture, " does not have as Gemma 4 does",
                                       kUseOwnDrafter);
    }
    const AttentionLayerSpec& theirs = target.layers[source].attention();
    RETURN_IF_ERROR(CheckFits(text["head_dim"], attention.head_dim, "head_dim", theirs.head_dim));
    RETURN_IF_ERROR(
        CheckFits(text["sliding_window"], attention.window, "sliding_window", theirs.window));
    if (attention.query_heads % theirs.kv_heads != 0) {
      return text["num_attention_heads"].Error("is no multiple of the model's ", theirs.kv_heads,
                                               " KV heads", kUseOwnDrafter);
    }
    attention.kv_heads = theirs.kv_heads;
    ShareCache(attention, source);
  }
  return absl::OkStatus();
}

absl::StatusOr<ClustersSpec> ReadClusters(const JsonNode& config, const ModelSpec& decoder) {
  const JsonNode count_node = config["num_centroids"];
  const int vocabulary = decoder.vocabulary_size;
  ASSIGN_OR_RETURN(const int count, ReadCount(count_node, 2048, vocabulary));
  if (vocabulary % count != 0) {
    return count_node.Error("(", count, ") must divide vocab_size (", vocabulary, ")");
  }
  ClustersSpec clusters{
      .centroids = MakeProjection("masked_embedding.centroids", count, decoder.hidden_size),
      .tokens = {"masked_embedding.token_ordering", vocabulary}};
  clusters.centroids.weight.role = MatrixSpec::Role::kRouter;
  ASSIGN_OR_RETURN(clusters.kept, ReadCount(config["centroid_intermediate_top_k"], 32, count));
  return clusters;
}

}  // namespace

absl::StatusOr<DrafterSpec> ReadAssistant(const JsonNode& config, const ModelSpec& target,
                                          bool unified) {
  const JsonNode text = config["text_config"], backbone_node = config["backbone_hidden_size"];
  ASSIGN_OR_RETURN(const int backbone, backbone_node.GetOr(1536));
  RETURN_IF_ERROR(CheckFits(backbone_node, backbone, "hidden_size", target.hidden_size));
  DrafterSpec drafter{.kind = "assistant", .needs_head = true};
  ModelSpec& decoder = drafter.decoder;
  ASSIGN_OR_RETURN(decoder, ReadGemma4Layers(text, unified));
  RETURN_IF_ERROR(
      CheckFits(text["vocab_size"], decoder.vocabulary_size, "vocab_size", target.vocabulary_size));
  RETURN_IF_ERROR(ShareTargetCaches(text, target, decoder));

  // The stored embedding serves only as the head, which has no cap. The input is the target's.
  ASSIGN_OR_RETURN(const bool tied, config["tie_word_embeddings"].GetOr(true));
  if (tied) decoder.head.name = decoder.embedding.name;
  decoder.logit_cap.reset();
  decoder.embedding = {"", target.vocabulary_size, backbone, MatrixSpec::Role::kEmbedding};
  decoder.embedding_scale = target.embedding_scale;

  ChainSpec chain{.input = MakeProjection("pre_projection", decoder.hidden_size, 2 * backbone),
                  .normed_output = true,
                  .output = MakeProjection("post_projection", backbone, decoder.hidden_size)};
  ASSIGN_OR_RETURN(const bool ordered, config["use_ordered_embeddings"].GetOr(false));
  if (ordered) {
    ASSIGN_OR_RETURN(chain.clusters, ReadClusters(config, decoder));
  }
  drafter.method = std::move(chain);
  return drafter;
}

}  // namespace nibble
