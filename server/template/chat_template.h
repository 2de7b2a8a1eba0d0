#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "backend/checkpoint/template_files.h"
#include "server/parse/conversation.h"
#include "server/parse/dialect.h"
#include "server/text/marked_text.h"
#include "server/text/tokenizer.h"

namespace nibble {

class Checkpoint;

// A checkpoint's chat template, which turns a conversation into the prompt that transformers'
// apply_chat_template gives. It never changes after Load, so any number of threads may use it.
class ChatTemplate {
 public:
  // Reads the templates and the names of the special tokens in `checkpoint`. A `replacement` is
  // used in place of its templates. NOT_FOUND only if the checkpoint has no template. One that
  // cannot be parsed is INVALID_ARGUMENT, with its file and line.
  static absl::StatusOr<std::unique_ptr<ChatTemplate>> Load(
      const Checkpoint& checkpoint, std::optional<TemplateSource> replacement,
      std::shared_ptr<const Tokenizer> tokenizer);

  // The same template, for a model that answers in another of DialectNames.
  std::unique_ptr<ChatTemplate> WithDialect(std::string_view name) const;

  // How the model answers. A checkpoint may have a second template for use with tools.
  const ChatDialect& dialect(bool with_tools) const { return dialects_[with_tools]; }

  // False if it refuses a message with more than one tool call, as Llama 3's does.
  bool takes_several_calls() const;

  // Makes the repairs of repairs.h where they are needed. INVALID_ARGUMENT if a field is malformed,
  // if the template still refuses the conversation (with its words) or fails on it, or if rendering
  // passes one of its limits. `images` gets the conversation's images in the prompt's order.
  absl::StatusOr<MarkedText> Render(const Conversation& conversation,
                                    std::vector<ImageFile>* images = nullptr) const;

  // Refuses by name a message that Render would leave out for its role, such as "User".
  absl::Status CheckRoles(const Conversation& conversation) const;

  // The ids of what Render gave. Nothing is added, since the template writes BOS itself, and a
  // control token that is spelled with any of the caller's text is encoded as ordinary text.
  absl::StatusOr<std::vector<int32_t>> Encode(const MarkedText& prompt) const;

 private:
  struct Parts;

  ChatTemplate(std::shared_ptr<const Parts> parts, std::string_view dialect_name);

  std::shared_ptr<const Parts> parts_;
  std::array<ChatDialect, 2> dialects_;
};

}  // namespace nibble
