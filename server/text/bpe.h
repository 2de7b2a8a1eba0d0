#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/json_file.h"

namespace nibble {

// The `model` of tokenizer.json: byte-pair encoding of one word at a time.
class Bpe {
 public:
  // One thread's working memory, kept from word to word.
  class Scratch {
    friend class Bpe;

    // A doubly linked list over the word's characters. A merged-away symbol has id kNone.
    struct Symbol {
      int32_t id;
      int32_t previous;
      int32_t next;
    };
    std::vector<Symbol> symbols_;
    // A heap of possible merges as rank << 32 | position: lowest rank first, then leftmost.
    std::vector<uint64_t> candidates_;
  };

  static absl::StatusOr<Bpe> Read(const JsonNode& model);

  // Appends the ids of a word of valid UTF-8, in O(n log n).
  void Encode(std::string_view word, Scratch& scratch, std::vector<int32_t>& ids) const;

  std::optional<int32_t> Find(std::string_view spelling) const;
  const absl::flat_hash_map<std::string, int32_t>& vocabulary() const { return vocabulary_; }

  int32_t unknown_id() const { return unknown_id_; }  // Negative if there is none.

  // Whether every character can be spelled with <0xNN> tokens.
  bool has_full_byte_fallback() const;

 private:
  static constexpr int32_t kNone = -1;

  absl::Status ReadVocabulary(const JsonNode& vocabulary);
  absl::Status ReadMerges(const JsonNode& merges);
  absl::Status ReadFallbacks(const JsonNode& model);

  int32_t Rank(int32_t left_id, int32_t right_id) const;  // kNone if they do not merge.
  void SplitIntoSymbols(std::string_view word, Scratch& scratch) const;
  void Merge(Scratch& scratch) const;

  absl::flat_hash_map<std::string, int32_t> vocabulary_;
  absl::flat_hash_map<std::pair<int32_t, int32_t>, int32_t> rank_of_pair_;
  std::vector<int32_t> merged_id_of_rank_;
  // The ids of the characters below U+0200, which include the byte-level alphabet.
  std::array<int32_t, 0x200> id_of_character_{};
  std::array<int32_t, 256> id_of_byte_{};  // All kNone without byte_fallback.
  int32_t unknown_id_ = kNone;
  bool fuse_unknown_ = false;
  bool ignore_merges_ = false;
};

}  // namespace nibble
