#include "server/template/chat_template.h"

#include <algorithm>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "backend/checkpoint/checkpoint.h"
#include "backend/checkpoint/template_files.h"
#include "server/jinja/characters.h"
#include "server/log/log.h"
#include "server/parse/content.h"
#include "server/template/renderer.h"
#include "server/template/repairs.h"
#include "server/text/added_tokens.h"

namespace nibble {
namespace {

// Marks where the last message ends. Its space shows whether the template trims.
constexpr std::string_view kEnding = "NIBBLE_GOES_ON_HERE ";

constexpr size_t kMaxOtherRoles = 16;  // Each costs a rendering.

// Repairs only what the template refuses, so a conversation that it takes gets transformers'
// prompt.
absl::StatusOr<MarkedText> RenderRepaired(const Conversation& given, std::string_view ending,
                                          const Renderer& renderer, const ChatDialect& dialect,
                                          std::vector<ImageFile>* images) {
  const RepairContext context{renderer.traits(), dialect};
  std::optional<Conversation> chat = WithNothingHidden(given, context);
  absl::StatusOr<MarkedText> prompt = renderer.Render(chat ? *chat : given, ending);
  // The caller gets the words that are about its own messages.
  const absl::Status first = prompt.status();
  for (const Repair repair : Repairs()) {
    if (!absl::IsInvalidArgument(prompt.status())) break;
    if (!chat) chat = given;
    if (repair(*chat, context)) prompt = renderer.Render(*chat, ending);
  }
  if (!prompt.ok()) return Invalid(first.message());
  if (images != nullptr) *images = ImagesOf(chat ? chat->messages : given.messages);
  return prompt;
}

absl::StatusOr<MarkedText> BeforeEnding(const MarkedText& prompt) {
  const std::string_view text = prompt.text;
  const size_t end = jinja::FindLast(text, jinja::WithoutTrailingSpace(kEnding));
  if (end == jinja::kNowhere) {
    return Invalid("continue_final_message is set, but the chat template leaves that message out");
  }
  const bool trims = !text.substr(end).starts_with(kEnding);
  return prompt.Part(0, trims ? jinja::WithoutTrailingSpace(text.substr(0, end)).size() : end);
}

}  // namespace

struct ChatTemplate::Parts {
  const Renderer& For(bool has_tools) const {
    return has_tools && with_tools ? *with_tools : usual;
  }

  // Tokenizers often leave tags such as <tool_call> unmarked, but the template gives them away.
  bool IsControl(const AddedToken& token, const NamedTokens& named) const {
    if (token.special ||
        std::ranges::count(named, token.content, &NamedTokens::value_type::second) > 0)
      return true;
    if (jinja::WithoutLeadingSpace(token.content).empty()) return false;
    return usual.Spells(token.content) || For(true).Spells(token.content);
  }

  Renderer usual;
  std::optional<Renderer> with_tools;
  std::shared_ptr<const Tokenizer> tokenizer;
  Tokenizer::ControlTokens control_tokens;
};

absl::StatusOr<std::unique_ptr<ChatTemplate>> ChatTemplate::Load(
    const Checkpoint& checkpoint, std::optional<TemplateSource> replacement,
    std::shared_ptr<const Tokenizer> tokenizer) {
  ASSIGN_OR_RETURN(TemplateSources sources,
                   replacement ? TemplateSources{*std::move(replacement)} : checkpoint.Templates());
  ASSIGN_OR_RETURN(const NamedTokens tokens, checkpoint.SpecialTokens());
  ASSIGN_OR_RETURN(Renderer usual, Renderer::Create(std::move(sources.usual), tokens));
  auto parts = std::make_unique<Parts>(Parts{.usual = std::move(usual)});
  if (sources.with_tools) {
    ASSIGN_OR_RETURN(parts->with_tools, Renderer::Create(*std::move(sources.with_tools), tokens));
  }
  for (const AddedToken& token : tokenizer->added_tokens()) {
    if (parts->IsControl(token, tokens)) parts->control_tokens.insert(token.id);
  }
  parts->tokenizer = std::move(tokenizer);
  return std::unique_ptr<ChatTemplate>(new ChatTemplate(std::move(parts), ""));
}

ChatTemplate::ChatTemplate(std::shared_ptr<const Parts> parts, std::string_view dialect_name)
    : parts_(std::move(parts)),
      dialects_{ChooseDialect(parts_->For(false).source(), dialect_name),
                ChooseDialect(parts_->For(true).source(), dialect_name)} {}

std::unique_ptr<ChatTemplate> ChatTemplate::WithDialect(std::string_view name) const {
  return std::unique_ptr<ChatTemplate>(new ChatTemplate(parts_, name));
}

bool ChatTemplate::takes_several_calls() const {
  return parts_->For(true).traits().takes_several_calls;
}

absl::StatusOr<MarkedText> ChatTemplate::Render(const Conversation& conversation,
                                                std::vector<ImageFile>* images) const {
  if (conversation.messages.empty()) return Invalid("messages must have at least 1 message");
  const bool continues = conversation.continue_final_message;
  if (continues && conversation.add_generation_prompt) {
    return Invalid("continue_final_message and add_generation_prompt cannot both be set");
  }
  const bool has_tools = !conversation.tools.empty();
  ASSIGN_OR_RETURN(MarkedText prompt,
                   RenderRepaired(conversation, continues ? kEnding : "", parts_->For(has_tools),
                                  dialect(has_tools), images));
  if (continues) return BeforeEnding(prompt);
  return prompt;
}

absl::Status ChatTemplate::CheckRoles(const Conversation& conversation) const {
  std::set<std::string_view> others;
  for (size_t index = 0; index < conversation.messages.size(); ++index) {
    const std::string& role = conversation.messages[index].role;
    if (role == "developer" || std::ranges::count(kUsualRoles, role) > 0) continue;
    if (!others.insert(role).second) continue;
    if (others.size() > kMaxOtherRoles) {
      return Invalid("messages may have at most ", kMaxOtherRoles, " roles beside the usual ones");
    }
    if (parts_->For(!conversation.tools.empty()).Drops(role)) {
      return Invalid(
          "messages[", index, "].role is ", Quoted(role),
          ", which the chat template would leave out; use system, user, assistant or tool");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<int32_t>> ChatTemplate::Encode(const MarkedText& prompt) const {
  return parts_->tokenizer->Encode(prompt, parts_->control_tokens);
}

}  // namespace nibble
