#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/template/conversation.h"
#include "server/template/template_files.h"
#include "server/text/marked_text.h"
#include "server/text/tokenizer.h"

namespace nibble {

// A checkpoint's chat template, which turns a conversation into the prompt that transformers'
// apply_chat_template gives. It never changes after Load, so any number of threads may use it.
class ChatTemplate {
 public:
  // Reads the templates and the names of the special tokens in `folder`. A `replacement` is used
  // in place of the folder's templates. NOT_FOUND only if the checkpoint has no
  // template. One that cannot be parsed is INVALID_ARGUMENT, with its file and line.
  static absl::StatusOr<std::unique_ptr<ChatTemplate>> Load(
      const std::filesystem::path& folder, std::optional<TemplateSource> replacement,
      std::shared_ptr<const Tokenizer> tokenizer);

  ~ChatTemplate();

  // The Jinja text that Render uses. A checkpoint may have a second one for use with tools.
  std::string_view source(bool with_tools) const;

  // False if it refuses a message with more than one tool call, as Llama 3's does.
  bool takes_several_calls() const;

  // INVALID_ARGUMENT if a field is malformed, if the template refuses the conversation (with its
  // words) or fails on it, or if rendering passes one of its limits.
  absl::StatusOr<MarkedText> Render(const Conversation& conversation) const;

  // The ids of what Render gave. Nothing is added, since the template writes BOS itself, and a
  // control token that is spelled with any of the caller's text is encoded as ordinary text.
  absl::StatusOr<std::vector<int32_t>> Encode(const MarkedText& prompt) const;

 private:
  struct Parts;

  explicit ChatTemplate(std::unique_ptr<const Parts> parts);

  std::unique_ptr<const Parts> parts_;
};

}  // namespace nibble
