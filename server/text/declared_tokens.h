// Collects the added tokens of a tokenizer from all the files that may declare one.
#pragma once

#include <vector>

#include "backend/checkpoint/tokenizer_files.h"
#include "server/text/added_tokens.h"
#include "server/text/bpe.h"
#include "server/text/normalizer.h"

namespace nibble {

// The added tokens that AutoTokenizer ends up with: those of tokenizer.json, then those that only
// added_tokens_decoder or added_tokens.json declares, then the vocabulary's tokens that the configs
// name as special.
absl::StatusOr<std::vector<AddedToken>> ReadAddedTokens(const TokenizerFiles& files, const Bpe& bpe,
                                                        const Normalizer& normalizer);

}  // namespace nibble
