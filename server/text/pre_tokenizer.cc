#include "server/text/pre_tokenizer.h"

#include <algorithm>
#include <utility>

#include "backend/checkpoint/tokenizer_stages.h"
#include "server/text/spelling.h"

namespace nibble {
namespace {

absl::StatusOr<Pattern> ReadPattern(const JsonNode& node) {
  if (!node["Regex"].present()) {
    ASSIGN_OR_RETURN(std::string literal, node["String"].Get<std::string>());
    if (literal.empty()) return node.Error("is empty");
    return Pattern::Literal(std::move(literal));
  }
  ASSIGN_OR_RETURN(const std::string expression, node["Regex"].Get<std::string>());
  absl::StatusOr<Pattern> pattern = Pattern::Regex(expression);
  if (!pattern.ok()) return node.Error("is not a regular expression: ", pattern.status().message());
  return pattern;
}

std::string MarkSpaces(const Metaspace& metaspace, std::string_view text, bool starts_prompt) {
  std::string marked = Replacement{" ", metaspace.marker}.Apply(text);
  const bool prepend = metaspace.prepend == Metaspace::Prepend::kAlways ||
                       (metaspace.prepend == Metaspace::Prepend::kFirst && starts_prompt);
  if (prepend && !marked.starts_with(metaspace.marker)) marked.insert(0, metaspace.marker);
  return marked;
}

}  // namespace

absl::StatusOr<PreTokenizer> PreTokenizer::Read(const JsonNode& stage) {
  ASSIGN_OR_RETURN(const std::vector<StageStep> steps, ReadSteps(stage, "pretokenizers"));
  PreTokenizer result;
  for (const StageStep& step : steps) {
    if (step.type == "ByteLevel") {
      RETURN_IF_ERROR(result.AddByteLevel(step.node));
    } else if (step.type == "Digits") {
      RETURN_IF_ERROR(result.AddDigits(step.node));
    } else if (step.type == "Metaspace") {
      RETURN_IF_ERROR(result.AddMetaspace(step.node));
    } else if (step.type == "Split") {
      RETURN_IF_ERROR(result.AddSplit(step.node));
    } else {
      return step.Unsupported("ByteLevel, Digits, Metaspace, Split");
    }
  }
  return result;
}

absl::Status PreTokenizer::AddSplit(const JsonNode& step) {
  constexpr std::pair<std::string_view, Split::Behavior> kBehaviors[] = {
      {"Removed", Split::kRemoved},
      {"Isolated", Split::kIsolated},
      {"MergedWithPrevious", Split::kMergedWithPrevious},
      {"MergedWithNext", Split::kMergedWithNext},
      {"Contiguous", Split::kContiguous},
  };
  ASSIGN_OR_RETURN(Pattern pattern, ReadPattern(step["pattern"]));
  ASSIGN_OR_RETURN(const bool invert, step["invert"].GetOr(false));
  ASSIGN_OR_RETURN(const std::string wanted, step["behavior"].Get<std::string>());
  for (const auto& [name, behavior] : kBehaviors) {
    if (name != wanted) continue;
    operations_.emplace_back(Split{std::move(pattern), behavior, invert});
    return absl::OkStatus();
  }
  return step["behavior"].Error("is ", wanted, ", which is not supported");
}

absl::Status PreTokenizer::AddDigits(const JsonNode& step) {
  ASSIGN_OR_RETURN(const bool individual, step["individual_digits"].GetOr(false));
  ASSIGN_OR_RETURN(Pattern digits, Pattern::Regex(individual ? R"(\p{N})" : R"(\p{N}+)"));
  operations_.emplace_back(Split{std::move(digits), Split::kIsolated});
  return absl::OkStatus();
}

absl::Status PreTokenizer::AddByteLevel(const JsonNode& step) {
  ASSIGN_OR_RETURN(const bool add_prefix_space, step["add_prefix_space"].GetOr(true));
  ASSIGN_OR_RETURN(const bool use_regex, step["use_regex"].GetOr(true));
  if (add_prefix_space) operations_.emplace_back(AddPrefixSpace{});
  if (use_regex) {
    ASSIGN_OR_RETURN(Pattern words, Pattern::Regex(kGpt2Regex));
    operations_.emplace_back(Split{std::move(words), Split::kIsolated});
  }
  operations_.emplace_back(SpellBytes{});
  return absl::OkStatus();
}

absl::Status PreTokenizer::AddMetaspace(const JsonNode& step) {
  ASSIGN_OR_RETURN(const Metaspace metaspace, Metaspace::Read(step));
  operations_.emplace_back(metaspace);
  if (metaspace.split) {
    operations_.emplace_back(Split{Pattern::Literal(metaspace.marker), Split::kMergedWithNext});
  }
  return absl::OkStatus();
}

bool PreTokenizer::byte_level() const {
  return std::ranges::any_of(operations_, [](const Operation& operation) {
    return std::holds_alternative<SpellBytes>(operation);
  });
}

bool PreTokenizer::marks_spaces() const {
  return std::ranges::any_of(operations_, [](const Operation& operation) {
    return std::holds_alternative<Metaspace>(operation);
  });
}

bool PreTokenizer::drops_text() const {
  return std::ranges::any_of(operations_, [](const Operation& operation) {
    const Split* split = std::get_if<Split>(&operation);
    return split != nullptr && split->behavior == Split::kRemoved;
  });
}

absl::Status PreTokenizer::Run(size_t index, std::string_view text, bool starts_prompt,
                               WordSink sink) const {
  if (text.empty()) return absl::OkStatus();
  if (index == operations_.size()) {
    sink(text);
    return absl::OkStatus();
  }
  const Operation& operation = operations_[index];
  if (std::holds_alternative<Split>(operation)) return RunSplit(index, text, starts_prompt, sink);

  std::string rewritten;
  if (const Metaspace* metaspace = std::get_if<Metaspace>(&operation)) {
    rewritten = MarkSpaces(*metaspace, text, starts_prompt);
  } else if (std::holds_alternative<AddPrefixSpace>(operation)) {
    rewritten = absl::StrCat(text.starts_with(' ') ? "" : " ", Text(text));
  } else {
    AppendByteLevel(text, rewritten);
  }
  return Run(index + 1, rewritten, starts_prompt, sink);
}

absl::Status PreTokenizer::RunSplit(size_t index, std::string_view text, bool starts_prompt,
                                    WordSink sink) const {
  const Split& split = std::get<Split>(operations_[index]);
  absl::Status status;
  size_t word_begin = 0;
  size_t word_end = 0;
  bool after_match = false;

  const auto finish_word = [&] {
    status.Update(Run(index + 1, text.substr(word_begin, word_end - word_begin),
                      starts_prompt && word_begin == 0, sink));
    word_begin = word_end;
  };
  // The text is a row of spans, each a match or a gap. A span joins the word so far or starts one.
  const auto add_span = [&](size_t end, bool is_match) {
    const bool joins = (split.behavior == Split::kMergedWithPrevious && is_match && !after_match) ||
                       (split.behavior == Split::kMergedWithNext && !is_match && after_match) ||
                       (split.behavior == Split::kContiguous && is_match == after_match);
    if (!joins) finish_word();
    word_end = end;
    if (split.behavior == Split::kRemoved && is_match) word_begin = end;
    after_match = is_match;
  };

  RETURN_IF_ERROR(split.pattern.ForEachMatch(text, [&](size_t begin, size_t end) {
    if (begin > word_end) add_span(begin, split.invert);
    add_span(end, !split.invert);
  }));
  if (word_end < text.size()) add_span(text.size(), split.invert);
  finish_word();
  return status;
}

}  // namespace nibble
