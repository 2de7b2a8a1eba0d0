#include "server/generation/served_model.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_join.h"
#include "server/generation/adapter_folder.h"
#include "server/generation/limits.h"
#include "server/generation/prompt_images.h"
#include "server/log/log.h"
#include "server/text/added_tokens.h"

namespace nibble {

const ServedModel* ServedModel::FindFixed(std::string_view name) const {
  if (name.empty() || std::ranges::count(names, name) > 0) return this;
  for (const ServedModel& other : others) {
    if (std::ranges::count(other.names, name) > 0) return &other;
  }
  return nullptr;
}

absl::StatusOr<std::shared_ptr<const ServedModel>> ServedModel::Find(std::string_view name) const {
  // The pointer to a fixed model owns nothing.
  if (const ServedModel* fixed = FindFixed(name)) {
    return std::shared_ptr<const ServedModel>(std::shared_ptr<void>(), fixed);
  }
  if (adapter_folder) return adapter_folder->Find(std::string(name));
  const auto quote = [](std::string* out, const std::string& served) { *out += Quoted(served); };
  return absl::NotFoundError(absl::StrCat("model ", Quoted(name), " is not served here; use ",
                                          absl::StrJoin(AllNames(), " or ", quote)));
}

bool ServedModel::Serves(std::string_view name) const {
  return FindFixed(name) != nullptr ||
         (adapter_folder && std::ranges::binary_search(adapter_folder->Names(), name));
}

std::vector<std::string> ServedModel::AllNames() const {
  std::vector<std::string> all = names;
  for (const ServedModel& other : others)
    all.insert(all.end(), other.names.begin(), other.names.end());
  if (!adapter_folder) return all;
  for (std::string& name : adapter_folder->Names()) {
    if (FindFixed(name) == nullptr) all.push_back(std::move(name));
  }
  return all;
}

std::vector<TokenId> ServedModel::EosTokens() const {
  std::set<TokenId> tokens(config.eos_tokens.begin(), config.eos_tokens.end());
  if (tokenizer && tokenizer->eos_token_id()) tokens.insert(*tokenizer->eos_token_id());
  if (chat_template.ok()) {
    const ChatDialect& dialect = (*chat_template)->dialect(/*with_tools=*/true);
    for (const std::string_view marker : dialect.ends_of_turn) {
      if (const auto end = MarkerToken(marker)) tokens.insert(*end);
    }
    // A checkpoint that lists the end of a message as EOS would never get past its reasoning.
    if (const auto end = MarkerToken(dialect.reasoning.close); end && dialect.messages != nullptr) {
      tokens.erase(*end);
    }
  }
  return {tokens.begin(), tokens.lower_bound(backend->info().vocabulary_size)};
}

std::optional<TokenId> ServedModel::MarkerToken(std::string_view marker) const {
  if (!tokenizer || marker.empty()) return std::nullopt;
  const std::vector<AddedToken>& added = tokenizer->added_tokens();
  const auto found = std::ranges::find(added, marker, &AddedToken::content);
  if (found == added.end() || found->id >= backend->info().vocabulary_size) return std::nullopt;
  return found->id;
}

absl::Status ServedModel::CheckTokens(std::string_view field,
                                      std::span<const TokenId> tokens) const {
  const int vocabulary_size = backend->info().vocabulary_size;
  for (const TokenId token : tokens) {
    if (token < 0 || token >= vocabulary_size) {
      return Invalid(Text(field), " must hold token ids from 0 to ", vocabulary_size - 1,
                     ", but holds ", token);
    }
  }
  return absl::OkStatus();
}

absl::Status ServedModel::CheckHasTokenizer(std::string_view field) const {
  if (tokenizer) return absl::OkStatus();
  return Invalid(Text(field),
                 " needs a tokenizer, and with --random-weights there is none: this server takes "
                 "and gives token ids only");
}

absl::Status ServedModel::CheckCanChat() const {
  RETURN_IF_ERROR(CheckHasTokenizer("chat"));
  if (chat_template.ok()) return absl::OkStatus();
  return Invalid("this server takes no conversations: ", chat_template.status().message(),
                 ". Send a plain prompt, or ",
                 adapter_version.empty() ? "start it with --chat-template"
                                         : "give the adapter a chat_template.jinja");
}

absl::StatusOr<ImageFormat> ServedModel::Images() const {
  if (!adapter_changes_tower) return backend->info().images;
  return absl::UnimplementedError(
      "the adapter was trained on the vision tower too, where it is not applied");
}

absl::StatusOr<std::vector<TokenId>> ServedModel::Tokenize(Conversation chat) const {
  RETURN_IF_ERROR(CheckCanChat());
  RETURN_IF_ERROR(CheckImages(chat, *this));
  defaults.ApplyTo(chat);
  std::vector<ImageFile> images;
  ASSIGN_OR_RETURN(const MarkedText prompt, (*chat_template)->Render(chat, &images));
  ASSIGN_OR_RETURN(std::vector<TokenId> tokens, (*chat_template)->Encode(prompt));
  RETURN_IF_ERROR(PlaceImages(images, *this, tokens).status());
  return tokens;
}

absl::StatusOr<std::vector<TokenId>> ServedModel::Tokenize(std::string_view prompt,
                                                           bool add_special_tokens) const {
  RETURN_IF_ERROR(CheckHasTokenizer("prompt"));
  if (prompt.empty()) return Invalid("prompt must not be empty");
  auto tokens = tokenizer->Encode(prompt, add_special_tokens);
  RETURN_IF_ERROR(InContext("prompt", tokens.status()));
  return tokens;
}

absl::StatusOr<std::string> ServedModel::Detokenize(std::span<const TokenId> tokens) const {
  RETURN_IF_ERROR(CheckHasTokenizer("turning token_ids into text"));
  RETURN_IF_ERROR(CheckTokens("token_ids", tokens));
  // Measured first, because a few bytes of ids can stand for a hundred times as much text.
  int64_t text_bytes = 0;
  for (const TokenId token : tokens) text_bytes += std::ssize(Piece(token));
  if (text_bytes > kMaxAnswerBytes) {
    return absl::ResourceExhaustedError(absl::StrCat("token_ids may spell at most ",
                                                     kMaxAnswerBytes, " bytes, but spell ",
                                                     text_bytes, "; send them in parts"));
  }
  return tokenizer->Decode(tokens);
}

std::string_view ServedModel::Piece(TokenId token) const {
  return tokenizer ? tokenizer->Piece(token) : std::string_view();
}

}  // namespace nibble
