#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/json_file.h"
#include "server/text/pattern.h"
#include "server/text/steps.h"

namespace nibble {

// The `pre_tokenizer` of tokenizer.json: it cuts normalized text into the words within which BPE
// merges, spelled as the vocabulary spells them.
class PreTokenizer {
 public:
  using WordSink = absl::FunctionRef<void(std::string_view word)>;

  static absl::StatusOr<PreTokenizer> Read(const JsonNode& stage);

  // `starts_prompt` says that nothing comes before the text, not even an added token.
  absl::Status ForEachWord(std::string_view text, bool starts_prompt, WordSink sink) const {
    return Run(0, text, starts_prompt, sink);
  }

  bool byte_level() const;
  bool marks_spaces() const;  // With Metaspace.
  bool drops_text() const;

 private:
  // Each step of the file is one or more of these.
  struct Split {
    // What becomes of a match.
    enum Behavior { kRemoved, kIsolated, kMergedWithPrevious, kMergedWithNext, kContiguous };

    Pattern pattern;
    Behavior behavior;
    bool invert = false;  // Treats the text between matches as the matches.
  };
  struct AddPrefixSpace {};
  struct SpellBytes {};
  using Operation = std::variant<Split, Metaspace, AddPrefixSpace, SpellBytes>;

  absl::Status AddSplit(const JsonNode& step);
  absl::Status AddDigits(const JsonNode& step);
  absl::Status AddByteLevel(const JsonNode& step);
  absl::Status AddMetaspace(const JsonNode& step);

  // Passes the text through the operations from `index` on.
  absl::Status Run(size_t index, std::string_view text, bool starts_prompt, WordSink sink) const;
  absl::Status RunSplit(size_t index, std::string_view text, bool starts_prompt,
                        WordSink sink) const;

  std::vector<Operation> operations_;
};

}  // namespace nibble
