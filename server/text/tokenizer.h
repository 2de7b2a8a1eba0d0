#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "server/text/marked_text.h"

namespace nibble {

class Checkpoint;
class Decoder;
struct AddedToken;
struct TokenizerParts;

// The BPE tokenizer that a tokenizer.json describes. It gives the ids that transformers'
// AutoTokenizer gives, with the exceptions in docs/models.md. It never changes after Load, so any
// number of threads may use it at once.
//
// Which characters are letters or digits is up to the installed Oniguruma. Version 6.9.8 knows
// Unicode 14, and may cut words differently around characters that were added later.
class Tokenizer {
 public:
  // A part that is not supported is refused by name. The model's type decides some repairs, so for
  // an adapter's tokenizer give its `base`.
  static absl::StatusOr<std::unique_ptr<Tokenizer>> Load(const Checkpoint& checkpoint,
                                                         const Checkpoint* base = nullptr);

  ~Tokenizer();

  // With `add_special_tokens` the post-processor's tokens, such as BOS, surround the result.
  // Special tokens spelled out in the text are recognized, unless tokenizer_config.json sets
  // `split_special_tokens`. Text that is not UTF-8 is INVALID_ARGUMENT.
  absl::StatusOr<std::vector<int32_t>> Encode(std::string_view text, bool add_special_tokens) const;

  // Surrounds `ids` with the post-processor's tokens.
  void AddSpecialTokens(std::vector<int32_t>& ids) const;

  // Encodes a rendered chat prompt, and adds no special tokens. A control token that is spelled
  // with any of the caller's bytes is ordinary text.
  using ControlTokens = absl::flat_hash_set<int32_t>;
  absl::StatusOr<std::vector<int32_t>> Encode(const MarkedText& text,
                                              const ControlTokens& controls) const;

  // Fails if plain text does not survive Encode and Decode, as when a byte-level vocabulary has
  // been saved under a Metaspace pre-tokenizer. Such a tokenizer would garble every prompt or
  // answer.
  absl::Status CheckRoundTrip() const;

  // Encode gives at least this many ids. It is one pass over the bytes, a fraction of Encode's
  // cost, and so lets a caller refuse a huge prompt without tokenizing it. The bound is loose.
  int64_t MinTokens(std::string_view text) const;

  // Valid UTF-8, without special tokens and without ids that have no text. Any id is allowed.
  std::string Decode(std::span<const int32_t> ids) const;

  // The bytes that a token stands for in the middle of a text, which need not be valid UTF-8. A
  // special token gives its spelling, and an id without text gives nothing. The view lives as long
  // as the tokenizer.
  std::string_view Piece(int32_t id) const;

  // The largest id plus one. A model may have more rows than this; they are padding, and must not
  // be sampled.
  int32_t size() const;

  // The `eos_token` of tokenizer_config.json or special_tokens_map.json, if either names one.
  std::optional<int32_t> eos_token_id() const;

  const std::vector<AddedToken>& added_tokens() const;

  // For Detokenizer.
  const Decoder& decoder() const;

 private:
  explicit Tokenizer(std::unique_ptr<const TokenizerParts> parts);

  std::unique_ptr<const TokenizerParts> parts_;
};

}  // namespace nibble
