#include "server/text/tokenizer_files.h"

namespace nibble {

absl::StatusOr<TokenizerFiles> TokenizerFiles::Read(const std::filesystem::path& folder,
                                                    const std::filesystem::path& model_config) {
  TokenizerFiles files;
  absl::StatusOr<JsonNode> tokenizer = JsonNode::Read(folder / "tokenizer.json");
  if (absl::IsNotFound(tokenizer.status())) {
    return absl::NotFoundError(absl::StrCat(
        (folder / "tokenizer.json").string(),
        " is missing. Copy it from the model that this one derives from, or write it with "
        "transformers: AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"));
  }
  ASSIGN_OR_RETURN(files.tokenizer, std::move(tokenizer));
  ASSIGN_OR_RETURN(files.config, JsonNode::ReadIfExists(folder / "tokenizer_config.json"));
  ASSIGN_OR_RETURN(files.special_tokens_map,
                   JsonNode::ReadIfExists(folder / "special_tokens_map.json"));
  ASSIGN_OR_RETURN(files.added_tokens, JsonNode::ReadIfExists(folder / "added_tokens.json"));
  ASSIGN_OR_RETURN(files.model_config, JsonNode::ReadIfExists(model_config));
  return files;
}

}  // namespace nibble
