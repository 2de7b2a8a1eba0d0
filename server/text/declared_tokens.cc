#include "server/text/declared_tokens.h"

#include <algorithm>
#include <map>
#include <string>
#include <utility>

#include "absl/strings/numbers.h"

namespace nibble {
namespace {

// `node` is an AddedToken as `tokenizers` serializes it.
absl::StatusOr<AddedToken> ReadToken(const JsonNode& node, bool special_by_default) {
  AddedToken token;
  ASSIGN_OR_RETURN(token.content, node["content"].Get<std::string>());
  ASSIGN_OR_RETURN(token.special, node["special"].GetOr(special_by_default));
  ASSIGN_OR_RETURN(token.normalized, node["normalized"].GetOr(!token.special));
  ASSIGN_OR_RETURN(token.single_word, node["single_word"].GetOr(false));
  ASSIGN_OR_RETURN(token.lstrip, node["lstrip"].GetOr(false));
  ASSIGN_OR_RETURN(token.rstrip, node["rstrip"].GetOr(false));
  return token;
}

// The tokens that a config names, such as its eos_token and its additional_special_tokens.
absl::Status AppendSpecialTokens(const JsonNode& config, std::vector<AddedToken>& tokens) {
  std::vector<JsonNode> nodes;
  ASSIGN_OR_RETURN(const auto members, config.Members());
  for (const auto& [name, member] : members) {
    if (name.ends_with("_token")) nodes.push_back(member);
    if (name != "additional_special_tokens" && name != "extra_special_tokens") continue;
    if (member.is_object()) {
      ASSIGN_OR_RETURN(const auto named, member.Members());
      for (const auto& entry : named) nodes.push_back(entry.second);
    } else {
      ASSIGN_OR_RETURN(const std::vector<JsonNode> items, member.Items());
      nodes.insert(nodes.end(), items.begin(), items.end());
    }
  }
  for (const JsonNode& node : nodes) {
    if (node.is_string()) {
      tokens.push_back({.content = *node.Get<std::string>(), .special = true});
    } else if (node.is_object()) {
      ASSIGN_OR_RETURN(tokens.emplace_back(), ReadToken(node, /*special_by_default=*/true));
    }
  }
  return absl::OkStatus();
}

// Numbers tokens as `tokenizers` does. It disregards the ids in the files: a token of the
// vocabulary keeps its id, and a new one gets the next.
class TokenList {
 public:
  TokenList(const Bpe& bpe, const Normalizer& normalizer)
      : bpe_(bpe),
        normalizer_(normalizer),
        next_id_(static_cast<int32_t>(bpe.vocabulary().size())) {}

  bool Has(const std::string& content) const { return index_of_content_.contains(content); }

  // A token that is there already keeps its id, and takes the new flags.
  void Add(AddedToken token) {
    if (token.content.empty()) return;
    token.pattern = token.normalized ? normalizer_.Apply(token.content) : token.content;
    const auto [entry, is_new] = index_of_content_.emplace(token.content, tokens_.size());
    if (is_new) {
      token.id = bpe_.Find(token.content).value_or(next_id_);
      next_id_ = std::max(next_id_, token.id + 1);
      tokens_.push_back(std::move(token));
    } else {
      token.id = tokens_[entry->second].id;
      tokens_[entry->second] = std::move(token);
    }
  }

  std::vector<AddedToken> Take() && { return std::move(tokens_); }

 private:
  const Bpe& bpe_;
  const Normalizer& normalizer_;
  int32_t next_id_;
  std::vector<AddedToken> tokens_;
  absl::flat_hash_map<std::string, size_t> index_of_content_;
};

using TokensById = std::map<int, AddedToken>;

absl::StatusOr<TokensById> ReadAddedTokensDecoder(const JsonNode& decoder) {
  TokensById tokens;
  ASSIGN_OR_RETURN(const auto members, decoder.Members());
  for (const auto& [key, node] : members) {
    int id = 0;
    if (!absl::SimpleAtoi(key, &id)) return node.Error("must be keyed by a token's id");
    ASSIGN_OR_RETURN(tokens[id], ReadToken(node, /*special_by_default=*/false));
  }
  return tokens;
}

// added_tokens.json came before added_tokens_decoder. It maps spellings to ids, and has no flags.
absl::StatusOr<TokensById> ReadAddedTokensFile(const JsonNode& file, const TokenList& known,
                                               const std::vector<AddedToken>& specials) {
  TokensById tokens;
  ASSIGN_OR_RETURN(const auto members, file.Members());
  for (const auto& [content, node] : members) {
    if (known.Has(content)) continue;
    ASSIGN_OR_RETURN(const int id, node.Get<int>());
    const bool special = std::ranges::count(specials, content, &AddedToken::content) > 0;
    tokens[id] = {.content = content, .special = special, .normalized = !special};
  }
  return tokens;
}

}  // namespace

absl::StatusOr<std::vector<AddedToken>> ReadAddedTokens(const TokenizerFiles& files, const Bpe& bpe,
                                                        const Normalizer& normalizer) {
  TokenList list(bpe, normalizer);
  ASSIGN_OR_RETURN(const std::vector<JsonNode> nodes, files.tokenizer["added_tokens"].Items());
  for (const JsonNode& node : nodes) {
    ASSIGN_OR_RETURN(AddedToken token, ReadToken(node, /*special_by_default=*/false));
    list.Add(std::move(token));
  }

  // transformers reads the two older files only where there is no added_tokens_decoder.
  const JsonNode decoder = files.config["added_tokens_decoder"];
  std::vector<AddedToken> specials;
  if (!decoder.present()) RETURN_IF_ERROR(AppendSpecialTokens(files.special_tokens_map, specials));
  RETURN_IF_ERROR(AppendSpecialTokens(files.config, specials));
  ASSIGN_OR_RETURN(TokensById declared,
                   decoder.present() ? ReadAddedTokensDecoder(decoder)
                                     : ReadAddedTokensFile(files.added_tokens, list, specials));
  for (auto& [id, token] : declared) list.Add(std::move(token));

  // transformers would also give a new id to a name that no file declares, such as a mistyped
  // eos_token. The model has never seen that id, so such a name stays ordinary text here.
  for (AddedToken& token : specials) {
    if (!list.Has(token.content) && bpe.Find(token.content)) list.Add(std::move(token));
  }
  return std::move(list).Take();
}

}  // namespace nibble
