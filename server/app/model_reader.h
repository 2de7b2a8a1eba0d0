#pragma once

#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "backend/checkpoint/checkpoint.h"
#include "backend/model/model_spec.h"
#include "server/app/find_checkpoints.h"
#include "server/app/flags.h"
#include "server/generation/served_model.h"

namespace nibble {

// The file of --chat-template, if there is one.
absl::StatusOr<std::optional<TemplateSource>> ReadTemplateFlag(const Flags& flags);

// Reads the generation config, the tokenizer and the chat template of a base model and of its
// adapters, and refuses those that cannot be served. The results have no back end yet. Thread-safe.
class ModelReader {
 public:
  static absl::StatusOr<std::shared_ptr<ModelReader>> Open(
      const Flags& flags, const std::filesystem::path& base, ModelSpec spec,
      std::optional<TemplateSource> chat_template);

  const ModelSpec& spec() const { return spec_; }

  // One for each of `found.variants`.
  absl::StatusOr<std::vector<ServedModel>> ReadVariants(const CheckpointPaths& found);
  absl::StatusOr<ServedModel> ReadAdapter(const std::filesystem::path& folder,
                                          const std::string& name);

 private:
  // Returns the base, with whatever the adapter has of its own.
  absl::StatusOr<ServedModel> ReadAdapted(const Checkpoint& adapter,
                                          const std::optional<TemplateSource>& chat_template);
  // Applies the flags that concern every model.
  absl::StatusOr<ServedModel> Finish(ServedModel model, std::vector<std::string> names) const;
  // Returns an equal tokenizer that is in use already, or else this one.
  std::shared_ptr<const Tokenizer> Share(std::shared_ptr<const Tokenizer> tokenizer);

  std::unique_ptr<Checkpoint> checkpoint_;
  ModelSpec spec_;
  std::optional<TemplateSource> chat_template_;
  RequestDefaults defaults_;
  std::string dialect_;
  ServedModel base_;

  std::mutex mutex_;
  std::vector<std::weak_ptr<const Tokenizer>> tokenizers_;
};

}  // namespace nibble
