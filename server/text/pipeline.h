// Chooses the stages around the BPE model. transformers' AutoTokenizer takes only the vocabulary
// and the merges from some tokenizer.json files, and builds the rest in code. Models are trained
// and compared with that tokenizer, so the file's own stages may never have been used.
#pragma once

#include "backend/checkpoint/tokenizer_files.h"
#include "base/json_file.h"
#include "server/text/bpe.h"

namespace nibble {

// An object with a `normalizer`, a `pre_tokenizer` and a `decoder`, as tokenizer.json spells them.
// It is that file itself unless docs/models.md lists a repair for it.
absl::StatusOr<JsonNode> ChoosePipeline(const TokenizerFiles& files, const JsonNode& model_config,
                                        const Bpe& bpe);

}  // namespace nibble
