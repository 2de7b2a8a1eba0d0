#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "backend/backend.h"
#include "backend/checkpoint/generation_config.h"
#include "base/status.h"
#include "server/generation/request_defaults.h"
#include "server/template/chat_template.h"
#include "server/text/tokenizer.h"

namespace nibble {

class AdapterFolder;
class ConstraintCompiler;

// A loaded model, under one adapter or none, with all that serving it takes. Its const methods are
// thread-safe, and their errors name the fields of the API.
struct ServedModel {
  std::vector<std::string> names;  // At least one. It reports the first, and answers to all.
  std::shared_ptr<Backend> backend;
  std::shared_ptr<const Tokenizer> tokenizer;  // Null with --random-weights.
  GenerationConfig config;
  // Or why there is none that works.
  absl::StatusOr<std::shared_ptr<const ChatTemplate>> chat_template =
      absl::NotFoundError("the model has no chat template");

  // An adapter that was loaded at the start has a number. One from --lora-dir has a version
  // instead, and each request gets the number of its place.
  int adapter = kNoAdapter;
  std::string adapter_version;
  bool adapter_changes_tower = false;
  // The same back end under other adapters, or without. These have no others of their own.
  std::vector<ServedModel> others;
  std::shared_ptr<AdapterFolder> adapter_folder;  // Null without --lora-dir, and in the others.
  std::shared_ptr<const ConstraintCompiler> compiler;  // The generator's, if there is a tokenizer.
  RequestDefaults defaults;

  // This one or one of `others`, or null. An empty name means this one.
  const ServedModel* FindFixed(std::string_view name) const;
  // It also looks in the adapter folder, and so may read files.
  absl::StatusOr<std::shared_ptr<const ServedModel>> Find(std::string_view name) const;
  bool Serves(std::string_view name) const;   // Whether AllNames has it.
  std::vector<std::string> AllNames() const;  // Its own first.

  // Those of the configuration, the tokenizer and the chat dialect that the model can produce,
  // sorted.
  std::vector<TokenId> EosTokens() const;
  // The added token that is spelled `marker`, if the model has one.
  std::optional<TokenId> MarkerToken(std::string_view marker) const;

  absl::Status CheckTokens(std::string_view field, std::span<const TokenId> tokens) const;
  absl::Status CheckHasTokenizer(std::string_view field) const;
  absl::Status CheckCanChat() const;
  absl::StatusOr<ImageFormat> Images() const;  // Or why it takes none.

  absl::StatusOr<std::vector<TokenId>> Tokenize(std::string_view prompt,
                                                bool add_special_tokens = true) const;
  absl::StatusOr<std::vector<TokenId>> Tokenize(Conversation chat) const;
  absl::StatusOr<std::string> Detokenize(std::span<const TokenId> tokens) const;
  // Empty without a tokenizer.
  std::string_view Piece(TokenId token) const;
};

}  // namespace nibble
