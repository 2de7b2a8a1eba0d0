#pragma once

#include <bitset>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "base/json_file.h"
#include "server/text/bpe.h"
#include "server/text/normalizer.h"

namespace nibble {

// An entry of `added_tokens` in tokenizer.json: a token that is found whole, before BPE.
struct AddedToken {
  int32_t id = 0;
  std::string content;
  std::string pattern;       // What is looked for: the content, normalized if `normalized`.
  bool special = false;      // Left out of decoded text.
  bool normalized = false;   // Looked for after the normalizer has run, not before.
  bool single_word = false;  // Not found inside a word.
  bool lstrip = false;       // Swallows the white space before it.
  bool rstrip = false;       // Swallows the white space after it.
};

// Finds added tokens in text: the leftmost first, and of those the longest.
class AddedTokenMatcher {
 public:
  // Plain text, which may be empty, and the token that follows it, if any.
  struct Segment {
    std::string_view text;
    const AddedToken* token;
  };

  void Add(const AddedToken& token);

  // Whether a token counts where its pattern ends at this byte.
  using Filter = absl::FunctionRef<bool(const AddedToken&, size_t end)>;

  // `text` is valid UTF-8. The result points into it and into this matcher.
  std::vector<Segment> Split(std::string_view text, Filter counts) const;

 private:
  static constexpr int32_t kNoToken = -1;

  const AddedToken* LongestPrefix(std::string_view text) const;

  std::vector<AddedToken> tokens_;
  // A trie over the patterns' bytes. Node 0 is the root.
  absl::flat_hash_map<std::pair<int32_t, char>, int32_t> child_of_;
  std::vector<int32_t> token_at_node_ = {kNoToken};
  std::bitset<256> first_bytes_;
};

}  // namespace nibble
