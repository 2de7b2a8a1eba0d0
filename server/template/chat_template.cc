#include "server/template/chat_template.h"

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "server/jinja/characters.h"
#include "server/jinja/template.h"
#include "server/log/log.h"
#include "server/template/template_files.h"
#include "server/template/variables.h"
#include "server/text/added_tokens.h"

namespace nibble {
namespace {

using NamedTokens = std::map<std::string, std::string>;

// Marks where the last message ends. Its space shows whether the template trims.
constexpr std::string_view kEnding = "NIBBLE_GOES_ON_HERE ";

constexpr char kCallId[] = "123456789";  // Of the length that Mistral's templates demand.

// One template, and what it makes of content.
class Renderer {
 public:
  static absl::StatusOr<Renderer> Create(TemplateSource source, NamedTokens tokens) {
    absl::StatusOr<jinja::Template> parsed = jinja::Template::Parse(source.text);
    RETURN_IF_ERROR(InContext(source.origin, parsed.status()));
    Renderer renderer(std::move(source.text), *std::move(parsed), std::move(tokens));
    for (const std::string_view role : kUsualRoles) {
      if (renderer.TakesParts(std::string(role))) renderer.roles_with_parts_.emplace(role);
    }
    renderer.takes_several_calls_ = renderer.TakesCalls(2) || !renderer.TakesCalls(1);
    return renderer;
  }

  const std::string& source() const { return source_; }
  bool takes_several_calls() const { return takes_several_calls_; }
  bool Spells(std::string_view text) const { return template_.Spells(text); }

  absl::StatusOr<MarkedText> Render(const Conversation& chat, std::string_view ending) const {
    ContentForm form{.roles_with_parts = roles_with_parts_, .ending = ending};
    absl::StatusOr<MarkedText> prompt = Render(chat, form);
    const auto lacks_content = [](const ChatMessage& message) {
      return std::holds_alternative<std::monostate>(message.content);
    };
    if (prompt.ok() || std::ranges::none_of(chat.messages, lacks_content)) return prompt;
    form.none_is_empty = true;
    return Render(chat, form);
  }

 private:
  Renderer(std::string source, jinja::Template parsed, NamedTokens tokens)
      : source_(std::move(source)), template_(std::move(parsed)), tokens_(std::move(tokens)) {}

  absl::StatusOr<MarkedText> Render(const Conversation& chat, const ContentForm& form) const {
    jinja::Dict variables;
    for (const auto& [name, spelling] : tokens_) variables.Set(name, jinja::Value(spelling));
    RETURN_IF_ERROR(AddVariables(chat, form, variables));
    absl::StatusOr<MarkedText> prompt = template_.Render(variables);
    if (prompt.ok()) return prompt;
    return InvalidInPrivate(absl::IsFailedPrecondition(prompt.status())
                                ? "the chat template refuses this conversation"
                                : "the chat template fails on this conversation",
                            std::string(prompt.status().message()));
  }

  bool TakesCalls(size_t count) const {
    const std::vector<ToolCall> calls(count, {.id = kCallId, .name = "f"});
    const ChatMessage answer{.role = "assistant", .content = "", .tool_calls = calls};
    return Render({.messages = {{"user", "Hello"}, answer}}, ContentForm{}).ok();
  }

  // Whether a message's text gives the same prompt whole and as a part.
  bool TakesParts(const std::string& role) const {
    const std::string text = "Hello";
    Conversation chat{.messages = {{"system", text}, {"user", text}}};
    if (role != "system") chat.messages.erase(chat.messages.begin());
    if (role == "assistant") chat.messages.push_back({role, text});
    if (role == "tool") {
      const ToolCall call{.id = kCallId, .name = "f"};
      chat.messages.push_back({.role = "assistant", .content = "", .tool_calls = {call}});
      chat.messages.push_back({.role = role, .content = text, .tool_call_id = call.id});
    }
    const absl::StatusOr<MarkedText> whole = Render(chat, ContentForm{});
    std::ranges::find(chat.messages, role, &ChatMessage::role)->content = ChatMessage::Parts{text};
    const absl::StatusOr<MarkedText> parts = Render(chat, ContentForm{.roles_with_parts = {role}});
    return parts.ok() && (!whole.ok() || whole->text == parts->text);
  }

  std::string source_;
  jinja::Template template_;
  NamedTokens tokens_;
  decltype(ContentForm::roles_with_parts) roles_with_parts_;
  bool takes_several_calls_ = true;
};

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
    const std::filesystem::path& folder, std::optional<TemplateSource> replacement,
    std::shared_ptr<const Tokenizer> tokenizer) {
  ASSIGN_OR_RETURN(TemplateSources sources,
                   replacement ? TemplateSources{*std::move(replacement)} : ReadTemplates(folder));
  ASSIGN_OR_RETURN(const NamedTokens tokens, ReadNamedTokens(folder));
  ASSIGN_OR_RETURN(Renderer usual, Renderer::Create(std::move(sources.usual), tokens));
  auto parts = std::make_unique<Parts>(Parts{.usual = std::move(usual)});
  if (sources.with_tools) {
    ASSIGN_OR_RETURN(parts->with_tools, Renderer::Create(*std::move(sources.with_tools), tokens));
  }
  for (const AddedToken& token : tokenizer->added_tokens()) {
    if (parts->IsControl(token, tokens)) parts->control_tokens.insert(token.id);
  }
  parts->tokenizer = std::move(tokenizer);
  return std::unique_ptr<ChatTemplate>(new ChatTemplate(std::move(parts)));
}

ChatTemplate::ChatTemplate(std::unique_ptr<const Parts> parts) : parts_(std::move(parts)) {}

ChatTemplate::~ChatTemplate() = default;

std::string_view ChatTemplate::source(bool with_tools) const {
  return parts_->For(with_tools).source();
}

bool ChatTemplate::takes_several_calls() const { return parts_->For(true).takes_several_calls(); }

absl::StatusOr<MarkedText> ChatTemplate::Render(const Conversation& conversation) const {
  if (conversation.messages.empty()) return Invalid("messages must have at least 1 message");
  const Renderer& renderer = parts_->For(!conversation.tools.empty());
  if (!conversation.continue_final_message) return renderer.Render(conversation, "");
  if (conversation.add_generation_prompt) {
    return Invalid("continue_final_message and add_generation_prompt cannot both be set");
  }
  ASSIGN_OR_RETURN(const MarkedText prompt, renderer.Render(conversation, kEnding));
  return BeforeEnding(prompt);
}

absl::StatusOr<std::vector<int32_t>> ChatTemplate::Encode(const MarkedText& prompt) const {
  return parts_->tokenizer->Encode(prompt, parts_->control_tokens);
}

}  // namespace nibble
