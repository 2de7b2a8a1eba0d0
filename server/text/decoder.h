#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace nibble {

class JsonNode;

// The `decoder` of tokenizer.json, worked out once for every token.
class Decoder {
 public:
  enum class Kind : uint8_t {
    kSkipped,  // A special token, or an id without text.
    kText,     // With a byte-level vocabulary it may hold parts of characters.
    kByte,     // <0xNN>.
  };
  struct Token {
    std::string bytes;
    Kind kind = Kind::kSkipped;
  };

  // `tokens` is indexed by id, and holds the vocabulary's spellings as kText or kSkipped.
  static absl::StatusOr<Decoder> Read(const JsonNode& stage, std::vector<Token> tokens);

  std::string Decode(std::span<const int32_t> ids) const;

  // Any id is allowed.
  const Token& token(int32_t id) const;
  // The bytes of a token that is not skipped when it starts the text, and so loses the space that
  // encoding put before it.
  std::string_view BytesAtStart(int32_t id) const;

  int32_t size() const { return tokens_.size(); }

 private:
  std::vector<Token> tokens_;
  bool strips_leading_space_ = false;
  std::vector<std::string> bytes_at_start_;  // By id. Empty unless a Metaspace step needs it.
};

}  // namespace nibble
