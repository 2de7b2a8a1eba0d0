#include "server/text/pipeline.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "absl/strings/strip.h"
#include "backend/checkpoint/tokenizer_stages.h"
#include "server/text/steps.h"

namespace nibble {
namespace {

using nlohmann::json;

constexpr char kByteLevelSpace[] = "\u0120";  // GPT-2's space.

// What the choice depends on.
struct Evidence {
  static absl::StatusOr<Evidence> Read(const TokenizerFiles& files, const JsonNode& model_config,
                                       const Bpe& bpe) {
    Evidence evidence;
    ASSIGN_OR_RETURN(evidence.model_type, model_config["model_type"].GetOr<std::string>(""));
    ASSIGN_OR_RETURN(std::string name, model_config["tokenizer_class"].GetOr<std::string>(""));
    ASSIGN_OR_RETURN(name, files.config["tokenizer_class"].GetOr(name));
    evidence.tokenizer_class = std::string(absl::StripSuffix(name, "Fast"));
    evidence.byte_level_vocabulary = bpe.Find(kByteLevelSpace) && !bpe.has_full_byte_fallback();
    ASSIGN_OR_RETURN(const std::vector<StageStep> steps,
                     ReadSteps(files.tokenizer["pre_tokenizer"], "pretokenizers"));
    evidence.byte_level_step = std::ranges::count(steps, "ByteLevel", &StageStep::type) > 0;
    if (steps.size() == 2 && steps[0].type == "Split" && steps[1].type == "ByteLevel") {
      ASSIGN_OR_RETURN(evidence.regex, steps[0].node["pattern"]["Regex"].GetOr<std::string>(""));
    }
    return evidence;
  }

  bool is_mistral() const {
    return model_type.starts_with("mistral") || model_type == "ministral" ||
           model_type == "mixtral";
  }

  std::string model_type;
  std::string tokenizer_class;  // Without "Fast".
  bool byte_level_vocabulary = false;
  bool byte_level_step =
      false;          // Whether the file's pre-tokenizer spells text in such a vocabulary.
  std::string regex;  // Set if that pre-tokenizer is one Split and then ByteLevel.
};

// A Qwen class gives its own pipeline. So does a Qwen model whose file was saved through the wrong
// class: Qwen3.5's through Qwen2's, or either through Llama's, which writes Metaspace. The result
// is null for any other tokenizer.
const char* QwenRegex(const Evidence& evidence) {
  if (!evidence.byte_level_vocabulary || evidence.is_mistral()) return nullptr;
  const bool qwen35_class = evidence.tokenizer_class == "Qwen3_5Tokenizer";
  const bool qwen_class = qwen35_class || evidence.tokenizer_class == "Qwen2Tokenizer";
  const bool resaved = evidence.model_type.starts_with("qwen") &&
                       (!evidence.byte_level_step || evidence.regex == kQwen2Regex);
  if (evidence.model_type.starts_with("qwen3_5"))
    return qwen_class || resaved ? kQwen35Regex : nullptr;
  if (qwen35_class && evidence.model_type != "qwen2") return kQwen35Regex;
  return qwen_class || (resaved && !evidence.byte_level_step) ? kQwen2Regex : nullptr;
}

// Mistral Small 3.1's tekken vocabulary was converted with Llama 3's regex. A model that really has
// Llama 3's vocabulary has no <s>.
bool IsMisconvertedTekken(const Evidence& evidence, const Bpe& bpe) {
  return evidence.is_mistral() && evidence.regex == kLlama3Regex && bpe.Find("<s>");
}

// AutoTokenizer disregards the class of a Mistral or a Granite model.
bool UsesLlamaClass(const Evidence& evidence, const Bpe& bpe) {
  return evidence.tokenizer_class == "LlamaTokenizer" && bpe.has_full_byte_fallback() &&
         !evidence.byte_level_step && !evidence.is_mistral() && evidence.model_type != "granitemoe";
}

// Old files put a space before each run of text between special tokens. Without "legacy": true,
// only the start of the prompt gets one.
absl::StatusOr<json> LlamaPipeline(const JsonNode& config) {
  ASSIGN_OR_RETURN(const bool legacy, config["legacy"].GetOr(false));
  ASSIGN_OR_RETURN(const bool add_prefix_space, config["add_prefix_space"].GetOr(true));
  if (!add_prefix_space) return MetaspacePipeline("never");
  return MetaspacePipeline(legacy ? "always" : "first");
}

}  // namespace

absl::StatusOr<JsonNode> ChoosePipeline(const TokenizerFiles& files, const JsonNode& model_config,
                                        const Bpe& bpe) {
  ASSIGN_OR_RETURN(const Evidence evidence, Evidence::Read(files, model_config, bpe));
  json pipeline;
  if (const char* regex = QwenRegex(evidence)) {
    ASSIGN_OR_RETURN(const bool add_prefix_space, files.config["add_prefix_space"].GetOr(false));
    pipeline = ByteLevelPipeline({{"type", "NFC"}}, regex, add_prefix_space);
  } else if (IsMisconvertedTekken(evidence, bpe)) {
    pipeline = ByteLevelPipeline(nullptr, kTekkenRegex, /*add_prefix_space=*/false);
  } else if (UsesLlamaClass(evidence, bpe)) {
    ASSIGN_OR_RETURN(pipeline, LlamaPipeline(files.config));
  } else {
    return files.tokenizer;
  }
  return JsonNode::Parse(pipeline.dump(), "the repaired tokenizer.json");
}

}  // namespace nibble
