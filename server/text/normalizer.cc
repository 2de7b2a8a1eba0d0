#include "server/text/normalizer.h"

#include <algorithm>

#include "server/text/nfc.h"
#include "server/text/steps.h"

namespace nibble {

absl::StatusOr<Normalizer> Normalizer::Read(const JsonNode& stage) {
  ASSIGN_OR_RETURN(const std::vector<StageStep> steps, ReadSteps(stage, "normalizers"));
  Normalizer normalizer;
  for (const StageStep& step : steps) {
    if (step.type == "NFC") {
      normalizer.steps_.emplace_back(ToNfc);
      normalizer.shrinkage_ = std::max(normalizer.shrinkage_, Shrinkage::kComposition);
    } else if (step.type == "Prepend") {
      ASSIGN_OR_RETURN(const std::string prefix, step.node["prepend"].Get<std::string>());
      normalizer.steps_.emplace_back([prefix](std::string_view text) {
        return text.empty() ? std::string() : absl::StrCat(prefix, Text(text));
      });
    } else if (step.type == "Replace") {
      ASSIGN_OR_RETURN(const Replacement replacement, Replacement::Read(step.node));
      normalizer.steps_.emplace_back(std::bind_front(&Replacement::Apply, replacement));
      const bool marks_spaces = replacement.from == " " && !replacement.to.empty();
      if (!marks_spaces) normalizer.shrinkage_ = Shrinkage::kUnbounded;
    } else {
      return step.Unsupported("NFC, Prepend, Replace");
    }
  }
  return normalizer;
}

std::string Normalizer::Apply(std::string_view text) const {
  std::string normalized(text);
  for (const auto& step : steps_) normalized = step(normalized);
  return normalized;
}

}  // namespace nibble
