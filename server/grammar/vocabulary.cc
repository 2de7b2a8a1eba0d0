#include "server/grammar/vocabulary.h"

#include <algorithm>
#include <array>
#include <utility>

#include "server/text/decoder.h"
#include "server/text/utf8.h"

namespace nibble {
namespace {

// Any unfinished character goes on with the same bytes as one of these.
constexpr std::array<std::string_view, 8> kUnfinishedKinds = {"",     "\xC2", "\xE0", "\xE1",
                                                              "\xED", "\xF0", "\xF1", "\xF4"};

size_t KindOf(std::string_view unfinished) {
  const auto find = [](std::string_view kind) -> size_t {
    return std::ranges::find(kUnfinishedKinds, kind) - kUnfinishedKinds.begin();
  };
  if (const size_t kind = find(unfinished); kind < kUnfinishedKinds.size()) return kind;
  const auto lead = static_cast<uint8_t>(unfinished[0]);
  const size_t missing = (lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4) - unfinished.size();
  return find(missing == 1 ? "\xC2" : missing == 2 ? "\xE1" : "\xF1");
}

bool StartsValidText(std::string_view bytes) {
  bytes.remove_prefix(ValidUtf8Bytes(bytes));
  return bytes.empty() || FirstCharacter(bytes).state == Utf8Character::kUnfinished;
}

}  // namespace

Vocabulary::Vocabulary(std::shared_ptr<const Tokenizer> tokenizer, int size,
                       std::vector<int32_t> eos_tokens)
    : tokenizer_(std::move(tokenizer)),
      size_(size),
      eos_tokens_(std::move(eos_tokens)),
      valid_after_(kUnfinishedKinds.size(), EmptyMask()) {
  for (int32_t token = 0; token < size_; ++token) {
    const std::string_view text = TextOf(token);
    if (text.empty()) continue;
    if (StartsValidText(text)) {
      Allow(valid_after_[0], token);
      continue;
    }
    for (size_t kind = 1; kind < kUnfinishedKinds.size(); ++kind) {
      if (StartsValidText(std::string(kUnfinishedKinds[kind]).append(text))) {
        Allow(valid_after_[kind], token);
      }
    }
  }
}

std::string_view Vocabulary::TextOf(int32_t token) const {
  const auto& [bytes, kind] = tokenizer_->decoder().token(token);
  const bool is_tag = bytes.size() > 3 && bytes.front() == '<' && bytes.back() == '>';
  const bool is_eos = std::ranges::find(eos_tokens_, token) != eos_tokens_.end();
  if (kind == Decoder::Kind::kSkipped || is_tag || is_eos) return {};
  return bytes;
}

const TokenMask& Vocabulary::ValidAfter(std::string_view unfinished) const {
  return valid_after_[KindOf(unfinished)];
}

}  // namespace nibble
