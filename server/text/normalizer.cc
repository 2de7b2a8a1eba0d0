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

MarkedText Normalizer::Apply(const MarkedText& text) const {
  const std::string_view whole = text.text;
  MarkedText normalized{Apply(whole)};
  // The marks are moved by normalizing each range apart and adding up the lengths. A tab is put
  // before each range, because it composes with nothing and absorbs any prefix that the normalizer
  // adds.
  const size_t tab = Apply("\t").size();
  size_t read = 0, written = tab - 1;
  const auto advance = [&](size_t to) {
    written += Apply(absl::StrCat("\t", Text(whole.substr(read, to - read)))).size() - tab;
    read = to;
    return written;
  };
  for (const ByteRange& range : text.from_caller) {
    const size_t begin = advance(range.begin);
    normalized.from_caller.push_back({begin, advance(range.end)});
  }
  // If characters composed across ranges, the offsets are uncertain, so everything from the first
  // mark on counts as the caller's.
  const size_t size = normalized.text.size(), pieces = advance(whole.size());
  const size_t slack = std::max(size, pieces) - std::min(size, pieces);
  if (slack > 0 && !text.from_caller.empty()) {
    const size_t first = normalized.from_caller.front().begin;
    normalized.from_caller = {{first - std::min(first, slack), size}};
  }
  return normalized;
}

}  // namespace nibble
