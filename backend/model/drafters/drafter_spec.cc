#include "backend/model/drafters/drafter_spec.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "backend/model/drafters/readers.h"
#include "kernels/spec/drafting.h"

namespace nibble {
namespace {

constexpr char kSupported[] =
    "\", which is not a supported drafter; use EAGLE-3, DFlash, DFlash 2, Qwen's MTP layer, or "
    "the assistant of Gemma 4 or Muse Glimmer";

absl::StatusOr<DrafterSpec> ReadAnyKind(const JsonNode& config, const ModelSpec& target) {
  if (const JsonNode node = config["speculators_model_type"]; node.present()) {
    ASSIGN_OR_RETURN(const std::string type, node.Get<std::string>());
    if (type == "eagle3") return ReadEagle3(config, target);
    if (type == "dflash" || type == "dflash2") return ReadDFlash(config, target, type == "dflash2");
    return node.Error("is \"", type, kSupported);
  }
  ASSIGN_OR_RETURN(const std::vector<JsonNode> classes, config["architectures"].Items());
  const JsonNode named = classes.empty() ? config["model_type"] : classes.front();
  ASSIGN_OR_RETURN(const std::string name, named.Get<std::string>());
  // EAGLE-3's authors saved their heads under the class of a plain Llama.
  if (absl::StrContains(name, "Eagle3") ||
      (name == "LlamaForCausalLM" && config["draft_vocab_size"].present())) {
    return ReadEagle3(config, target);
  }
  if (name == "DFlashDraftModel" || name == "DFlash2DraftModel") {
    return ReadDFlash(config, target, name == "DFlash2DraftModel");
  }
  ASSIGN_OR_RETURN(const std::string type, config["model_type"].Get<std::string>());
  if (type == "gemma4_assistant" || type == "gemma4_unified_assistant") {
    return ReadAssistant(config, target, type != "gemma4_assistant");
  }
  if (type == "muse_glimmer_assistant") return ReadMuseAssistant(config, target);
  if (type.starts_with("qwen3_5") || type == "qwen3_next") return ReadMtp(config, target);
  return named.Error("is \"", name, kSupported);
}

}  // namespace

std::vector<MatrixSpec> DrafterSpec::Matrices() const {
  std::vector<MatrixSpec> matrices = decoder.Matrices();
  std::erase_if(matrices, [](const MatrixSpec& matrix) {
    return matrix.role == MatrixSpec::Role::kEmbedding || matrix.role == MatrixSpec::Role::kHead;
  });
  if (projection) matrices.push_back(projection->weight);
  if (const auto* chain = std::get_if<ChainSpec>(&method)) {
    if (chain->input) matrices.push_back(chain->input->weight);
    if (chain->output) matrices.push_back(chain->output->weight);
    if (chain->clusters) matrices.push_back(chain->clusters->centroids.weight);
    return matrices;
  }
  const auto& block = std::get<BlockSpec>(method);
  for (const ConvolutionSpec& each : block.convolutions) matrices.push_back(each.dynamic.weight);
  if (const std::optional<SelectorSpec>& selector = block.selector) {
    matrices.insert(matrices.end(),
                    {selector->predecessors, selector->successors, selector->hidden.weight});
  }
  return matrices;
}

std::vector<VectorSpec> DrafterSpec::Vectors() const {
  std::vector<VectorSpec> vectors = decoder.Vectors();
  for (const NormSpec& norm : tap_norms) vectors.push_back(norm.weight);
  if (const auto* chain = std::get_if<ChainSpec>(&method)) {
    if (chain->embedding_norm) vectors.push_back(chain->embedding_norm->weight);
    if (chain->feature_norm) vectors.push_back(chain->feature_norm->weight);
  } else {
    vectors.push_back(std::get<BlockSpec>(method).context_norm.weight);
  }
  return vectors;
}

absl::StatusOr<DrafterSpec> ReadDrafterSpec(const JsonNode& config, const ModelSpec& target) {
  ASSIGN_OR_RETURN(DrafterSpec drafter, ReadAnyKind(config, target));
  const int widest = std::max(drafter.decoder.hidden_size, target.hidden_size);
  if (std::holds_alternative<ChainSpec>(drafter.method) && widest > JoinParams::kMaxColumns) {
    return config["hidden_size"].Error("is ", widest, ", but this kind of drafter takes at most ",
                                       JoinParams::kMaxColumns);
  }
  return drafter;
}

}  // namespace nibble
