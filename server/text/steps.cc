#include "server/text/steps.h"

#include "absl/strings/str_replace.h"

namespace nibble {
namespace {

// Real files have at most five. The limit bounds recursion, here and in the pre-tokenizer.
constexpr int kMaxSteps = 64;

absl::Status AppendSteps(const JsonNode& node, std::string_view list_key, int& seen,
                         std::vector<StageStep>& steps) {
  if (++seen > kMaxSteps) return node.Error("is past the limit of ", kMaxSteps, " steps");
  StageStep step{.node = node};
  ASSIGN_OR_RETURN(step.type, node["type"].Get<std::string>());
  if (step.type != "Sequence") {
    steps.push_back(step);
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const std::vector<JsonNode> items, node[list_key].Items());
  for (const JsonNode& item : items) RETURN_IF_ERROR(AppendSteps(item, list_key, seen, steps));
  return absl::OkStatus();
}

}  // namespace

absl::Status StageStep::Unsupported(const char* supported) const {
  return node.Error("is ", type, ", which is not supported; these are: ", supported);
}

absl::StatusOr<std::vector<StageStep>> ReadSteps(const JsonNode& stage, std::string_view list_key) {
  std::vector<StageStep> steps;
  int seen = 0;
  if (stage.present()) RETURN_IF_ERROR(AppendSteps(stage, list_key, seen, steps));
  return steps;
}

absl::StatusOr<Replacement> Replacement::Read(const JsonNode& step) {
  const JsonNode pattern = step["pattern"];
  if (pattern["Regex"].present()) {
    return pattern.Error("is a Regex, which is not supported in Replace; a String is");
  }
  Replacement replacement;
  ASSIGN_OR_RETURN(replacement.from, pattern["String"].Get<std::string>());
  ASSIGN_OR_RETURN(replacement.to, step["content"].Get<std::string>());
  if (replacement.from.empty()) return pattern.Error("is empty");
  return replacement;
}

std::string Replacement::Apply(std::string_view text) const {
  return absl::StrReplaceAll(Text(text), {{from, to}});
}

absl::StatusOr<Metaspace> Metaspace::Read(const JsonNode& step) {
  Metaspace metaspace;
  ASSIGN_OR_RETURN(metaspace.marker, step["replacement"].Get<std::string>());
  if (metaspace.marker.empty()) return step["replacement"].Error("is empty");
  ASSIGN_OR_RETURN(metaspace.split, step["split"].GetOr(true));

  // Older files have only add_prefix_space.
  ASSIGN_OR_RETURN(const bool add_prefix_space, step["add_prefix_space"].GetOr(true));
  ASSIGN_OR_RETURN(const std::string scheme, step["prepend_scheme"].GetOr<std::string>("always"));
  if (scheme == "never" || !add_prefix_space) {
    metaspace.prepend = Prepend::kNever;
  } else if (scheme == "first") {
    metaspace.prepend = Prepend::kFirst;
  } else if (scheme != "always") {
    return step["prepend_scheme"].Error("is ", scheme, ", but must be always, first or never");
  }
  return metaspace;
}

}  // namespace nibble
