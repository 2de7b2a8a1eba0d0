#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "backend/checkpoint/gguf/files.h"

namespace nibble::gguf {

inline constexpr char kTokenizerKeys[] = "tokenizer.ggml.";

// A model's tokens, by id. It views the Files that it was read from.
struct Vocabulary {
  // The values are those of the key token_type.
  enum class Kind { kNormal = 1, kUnknown, kSpecial, kAdded, kUnused, kByte };
  struct Token {
    // Whether the token is matched in text as a whole, and not made by merges.
    bool is_added() const { return kind >= Kind::kUnknown && kind <= Kind::kAdded; }

    std::string_view spelling;
    Kind kind;
  };

  // It is empty if the file has no tokens.
  static absl::StatusOr<Vocabulary> Read(const Files& files);

  std::vector<Token> tokens;
  std::map<std::string, int32_t> named;  // By transformers' names, such as bos_token.
  std::vector<int32_t> stop_tokens;
};

}  // namespace nibble::gguf
