#pragma once

#include "backend/checkpoint/gguf/files.h"
#include "backend/checkpoint/gguf/vocabulary.h"
#include "backend/checkpoint/tokenizer_files.h"

namespace nibble::gguf {

// Returns the tokenizer.json and tokenizer_config.json that the model's keys imply. NOT_FOUND if
// the file has no tokens.
absl::StatusOr<TokenizerFiles> TranslateTokenizer(const Files& files);

// Whether a text begins with a BOS. `keys` are those under kTokenizerKeys.
bool AddsBos(Keys& keys, const Vocabulary& vocabulary);

}  // namespace nibble::gguf
