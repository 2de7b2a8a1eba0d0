#include "server/text/post_processor.h"

#include <string>

#include "server/text/steps.h"

namespace nibble {
namespace {

absl::Status AppendIds(const JsonNode& list, int32_t vocabulary_size, std::vector<int32_t>& ids) {
  if (!list.present()) return list.Error("is missing");
  ASSIGN_OR_RETURN(const std::vector<JsonNode> items, list.Items());
  for (const JsonNode& item : items) {
    ASSIGN_OR_RETURN(const int id, item.Get<int>());
    if (id < 0 || id >= vocabulary_size) {
      return item.Error("is ", id, ", but the vocabulary has ", vocabulary_size, " tokens");
    }
    ids.push_back(id);
  }
  return absl::OkStatus();
}

absl::StatusOr<PostProcessor> ReadTemplate(const JsonNode& step, int32_t vocabulary_size) {
  ASSIGN_OR_RETURN(const std::vector<JsonNode> pieces, step["single"].Items());
  PostProcessor result;
  int sequences = 0;
  for (const JsonNode& piece : pieces) {
    if (piece["Sequence"].present()) {
      ++sequences;
      continue;
    }
    ASSIGN_OR_RETURN(const std::string name, piece["SpecialToken"]["id"].Get<std::string>());
    RETURN_IF_ERROR(AppendIds(step["special_tokens"][name]["ids"], vocabulary_size,
                              sequences == 0 ? result.before : result.after));
  }
  if (sequences != 1) return step["single"].Error("must hold exactly one Sequence");
  return result;
}

}  // namespace

absl::StatusOr<PostProcessor> PostProcessor::Read(const JsonNode& stage, int32_t vocabulary_size) {
  ASSIGN_OR_RETURN(const std::vector<StageStep> steps, ReadSteps(stage, "processors"));
  PostProcessor result;
  bool has_template = false;
  for (const StageStep& step : steps) {
    if (step.type == "ByteLevel") continue;  // It changes only offsets.
    if (step.type != "TemplateProcessing" || has_template) {
      return step.Unsupported("ByteLevel, and one TemplateProcessing");
    }
    ASSIGN_OR_RETURN(result, ReadTemplate(step.node, vocabulary_size));
    has_template = true;
  }
  return result;
}

}  // namespace nibble
