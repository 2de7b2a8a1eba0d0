#include "server/template/renderer.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace nibble {
namespace {

constexpr char kCallId[] = "123456789";  // Of the length that Mistral's templates demand.
// Words that a probe looks for in its prompt.
constexpr char kFirstWord[] = "nibble_first", kSecondWord[] = "nibble_second";

constexpr char kProbeTools[] = R"([{"type": "function", "function": {"name": "nibble_first",
    "description": "A tool.", "parameters": {"type": "object", "required": [],
    "properties": {"a": {"type": "string", "description": "A text."}}}}}])";

bool Has(const absl::StatusOr<MarkedText>& prompt, std::string_view word) {
  return prompt.ok() && prompt->text.find(word) != std::string::npos;
}

ChatMessage Calling(size_t count) {
  const ToolCall call{.id = kCallId, .name = kFirstWord};
  return {.role = "assistant", .content = "", .tool_calls = std::vector(count, call)};
}

}  // namespace

absl::StatusOr<Renderer> Renderer::Create(TemplateSource source, NamedTokens tokens) {
  absl::StatusOr<jinja::Template> parsed = jinja::Template::Parse(source.text);
  RETURN_IF_ERROR(InContext(source.origin, parsed.status()));
  Renderer renderer(std::move(source.text), *std::move(parsed), std::move(tokens));
  renderer.Probe();
  return renderer;
}

Renderer::Renderer(std::string source, jinja::Template parsed, NamedTokens tokens)
    : source_(std::move(source)), template_(std::move(parsed)), tokens_(std::move(tokens)) {}

bool Renderer::Drops(const std::string& role) const {
  const absl::StatusOr<MarkedText> prompt =
      Render({.messages = {{"user", "Hello"}, {role, kFirstWord}, {"user", kSecondWord}}});
  return Has(prompt, kSecondWord) && !Has(prompt, kFirstWord);
}

absl::StatusOr<MarkedText> Renderer::Render(const Conversation& chat,
                                            std::string_view ending) const {
  VariableForm form = form_;
  form.ending = ending;
  absl::StatusOr<MarkedText> prompt = RenderAs(chat, form);
  const auto lacks_content = [](const ChatMessage& message) {
    return std::holds_alternative<std::monostate>(message.content);
  };
  if (prompt.ok() || std::ranges::none_of(chat.messages, lacks_content)) return prompt;
  form.none_is_empty = true;
  return RenderAs(chat, form);
}

absl::StatusOr<MarkedText> Renderer::RenderAs(const Conversation& chat,
                                              const VariableForm& form) const {
  jinja::Dict variables;
  for (const auto& [name, spelling] : tokens_) variables.Set(name, jinja::Value(spelling));
  RETURN_IF_ERROR(AddVariables(chat, form, variables));
  absl::StatusOr<MarkedText> prompt = template_.Render(variables);
  if (prompt.ok()) return prompt;
  if (absl::IsFailedPrecondition(prompt.status())) {
    return Invalid("the chat template refuses this conversation: ", prompt.status().message());
  }
  return InContext("the chat template fails on this conversation", prompt.status());
}

void Renderer::Probe() {
  traits_.quirks = form_.quirks = ChooseDialect(source_).quirks;
  const ChatMessage user{"user", "Hello"};
  const Conversation with_system{.messages = {{"system", kFirstWord}, {"user", kSecondWord}}};
  const absl::StatusOr<MarkedText> system = Render(with_system);
  traits_.shows_system = Has(system, kFirstWord) && Has(system, kSecondWord);
  const absl::StatusOr<MarkedText> systems =
      Render({.messages = {{"system", kFirstWord}, {"system", kSecondWord}, user}});
  traits_.drops_system =
      Drops("system") || (systems.ok() && !(Has(systems, kFirstWord) && Has(systems, kSecondWord)));
  const ChatMessage answer{"assistant", "Hello"};
  const absl::StatusOr<MarkedText> late = Render(
      {.messages = {
           {"system", "Hello"}, {"user", kFirstWord}, {"system", kSecondWord}, answer, user}});
  traits_.takes_late_system =
      Has(late, kSecondWord) && late->text.find(kFirstWord) < late->text.find(kSecondWord);
  const absl::StatusOr<MarkedText> answered =
      Render({.messages = {{"system", kFirstWord}, user, answer}});
  traits_.forgets_system = traits_.shows_system && answered.ok() && !Has(answered, kFirstWord);
  traits_.drops_developer = Drops("developer");

  const absl::StatusOr<MarkedText> tools = Render({.messages = {user}, .tools = kProbeTools});
  traits_.shows_tools =
      !tools.ok() || Has(tools, kFirstWord) ||
      Has(Render({.messages = {{"system", "Hello"}, user}, .tools = kProbeTools}), kFirstWord);

  const ChatMessage result{.role = "tool", .content = kSecondWord, .tool_call_id = kCallId};
  const absl::StatusOr<MarkedText> calls = Render({.messages = {user, Calling(1), result}});
  traits_.shows_calls = Has(calls, kFirstWord) && Has(calls, kSecondWord);
  const auto with_images = [&](size_t count) {
    ChatMessage shown = result;
    shown.content.emplace<ChatMessage::Parts>(count, ImageFile{});
    return Render({.messages = {user, Calling(1), shown}}).value_or(MarkedText()).text;
  };
  traits_.shows_result_images = with_images(1) != with_images(2);
  traits_.takes_several_calls = Render({.messages = {user, Calling(2)}}).ok() ||
                                !Render({.messages = {user, Calling(1)}}).ok();

  for (const std::string_view role : kUsualRoles) {
    if (TakesParts(std::string(role))) form_.roles_with_parts.emplace(role);
  }
  std::bitset<std::size(kEffortLevels)> refused;
  for (size_t level = 0; level < refused.size(); ++level) {
    const std::string effort(kEffortLevels[level]);
    const auto& known = form_.quirks.efforts;
    const bool is_unknown = !known[0].empty() && std::ranges::count(known, effort) == 0;
    refused[level] = is_unknown || !Render({.messages = {user}, .reasoning_effort = effort}).ok();
  }
  form_.refused_efforts = refused;
}

// Whether a message's text gives the same prompt whole and as a part.
bool Renderer::TakesParts(const std::string& role) const {
  const std::string text = "Hello";
  Conversation chat{.messages = {{"system", text}, {"user", text}}};
  if (role != "system") chat.messages.erase(chat.messages.begin());
  if (role == "assistant") chat.messages.push_back({role, text});
  if (role == "tool") {
    chat.messages.push_back(Calling(1));
    chat.messages.push_back({.role = role, .content = text, .tool_call_id = kCallId});
  }
  const absl::StatusOr<MarkedText> whole = RenderAs(chat, {});
  std::ranges::find(chat.messages, role, &ChatMessage::role)->content = ChatMessage::Parts{text};
  const absl::StatusOr<MarkedText> parts = RenderAs(chat, {.roles_with_parts = {role}});
  return parts.ok() && (!whole.ok() || whole->text == parts->text);
}

}  // namespace nibble
