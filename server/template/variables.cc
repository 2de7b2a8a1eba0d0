#include "server/template/variables.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "server/jinja/from_json.h"
#include "server/jinja/print.h"
#include "server/parse/content.h"
#include "server/template/tool_text.h"

namespace nibble {
namespace {

using jinja::Dict;
using jinja::Kind;
using jinja::Value;

Value CallersText(std::string_view text) {
  return Value(jinja::String(text, /*from_caller=*/true));
}

void SetUnlessEmpty(Dict& dict, std::string_view key, std::string_view text) {
  if (!text.empty()) dict.Set(key, CallersText(text));
}

absl::StatusOr<Value> ParseAs(Kind kind, std::string_view json, const std::string& field) {
  absl::StatusOr<Value> value = jinja::FromCallersJson(json);
  if (!value.ok()) return Invalid(field, " ", value.status().message());
  if (value->is(kind)) return value;
  return Invalid(field, " must be a JSON ", kind == Kind::kDict ? "object" : "array");
}

absl::StatusOr<Value> CallValue(const ToolCall& call, const std::string& field) {
  Dict function, whole;
  function.Set("name", CallersText(call.name));
  const std::string json = ArgumentsAsObject(call.arguments);
  ASSIGN_OR_RETURN(Value arguments, ParseAs(Kind::kDict, json, field + "'s arguments"));
  function.Set("arguments", std::move(arguments));
  SetUnlessEmpty(whole, "id", call.id);
  whole.Set("type", Value("function"));
  whole.Set("function", Value(std::move(function)));
  return Value(std::move(whole));
}

Value PartsValue(ChatMessage::Content content, std::string_view ending) {
  auto& parts = std::get<ChatMessage::Parts>(content);
  if (!ending.empty()) {
    if (ChatMessage::IsImage(parts.back())) parts.emplace_back();
    std::get<std::string>(parts.back()) += ending;
  }
  std::vector<Value> values;
  for (const ChatMessage::Part& part : parts) {
    const auto* text = std::get_if<std::string>(&part);
    Dict dict;
    dict.Set("type", Value(text != nullptr ? "text" : "image"));
    if (text != nullptr) dict.Set("text", CallersText(*text));
    values.emplace_back(std::move(dict));
  }
  return Value(std::move(values));
}

void SetContent(Dict& dict, const ChatMessage& message, const VariableForm& form,
                std::string_view ending) {
  const auto* parts = std::get_if<ChatMessage::Parts>(&message.content);
  if (parts != nullptr && !parts->empty() &&
      (form.roles_with_parts.contains(message.role) || HasImages(message.content))) {
    return dict.Set("content", PartsValue(message.content, ending));
  }
  const bool is_none = std::holds_alternative<std::monostate>(message.content);
  if (is_none && !form.none_is_empty && ending.empty()) return;
  dict.Set("content", CallersText(TextOf(message.content).append(ending)));
}

absl::StatusOr<Value> MessageValue(const Conversation& conversation, size_t index,
                                   const VariableForm& form) {
  const ChatMessage& message = conversation.messages[index];
  const std::string field = absl::StrCat("messages[", index, "]");
  if (message.role.empty()) return Invalid(field, ".role must not be empty");
  Dict dict;
  const bool usual = std::ranges::count(kUsualRoles, message.role) > 0;
  dict.Set("role", Value(jinja::String(message.role, /*from_caller=*/!usual)));
  SetContent(dict, message, form, index + 1 == conversation.messages.size() ? form.ending : "");
  for (const char* key : {"reasoning_content", "reasoning", "thinking"}) {
    SetUnlessEmpty(dict, key, message.reasoning);
  }
  std::vector<Value> calls;
  for (const ToolCall& call : message.tool_calls) {
    ASSIGN_OR_RETURN(Value value,
                     CallValue(call, absl::StrCat(field, ".tool_calls[", calls.size(), "]")));
    calls.push_back(std::move(value));
  }
  if (!calls.empty()) dict.Set("tool_calls", Value(std::move(calls)));
  SetUnlessEmpty(dict, "tool_call_id", message.tool_call_id);
  SetUnlessEmpty(dict, "name", message.name);
  return Value(std::move(dict));
}

// Some templates drop the text of a message with calls, so that text gets a message of its own. As
// when the model wrote it, it does not end the turn.
void AddTextAndCalls(const Value& message, std::vector<Value>& messages) {
  Dict text, calls;
  for (const auto& [key, value] : message.dict()) {
    (key.view() == "tool_calls" ? calls : text).Set(key, value);
  }
  text.Set("end_turn", Value::Bool(false));
  calls.Set("role", *text.Find("role"));
  messages.emplace_back(std::move(text));
  messages.emplace_back(std::move(calls));
}

bool HasText(const ChatMessage& message) {
  if (const auto* text = std::get_if<std::string>(&message.content)) return !text->empty();
  const auto* parts = std::get_if<ChatMessage::Parts>(&message.content);
  return parts != nullptr && std::ranges::any_of(*parts, [](const ChatMessage::Part& part) {
           return !ChatMessage::IsImage(part) && !std::get<std::string>(part).empty();
         });
}

// A copy of `parent` whose member `key` has gone through `change`, if both are objects.
template <class Change>
Value WithChanged(const Value& parent, std::string_view key, Change change) {
  const Value* member = parent.is(Kind::kDict) ? parent.dict().Find(key) : nullptr;
  if (member == nullptr || !member->is(Kind::kDict)) return parent;
  Dict dict = parent.dict();
  dict.Set(key, change(member->dict()));
  return Value(std::move(dict));
}

Value WithDefaultsAsText(const Dict& properties) {
  Dict changed = properties;
  for (const auto& [key, schema] : properties) {
    if (!schema.is(Kind::kDict)) continue;
    Dict dict = schema.dict();
    const Value* value = dict.Find("default");
    const bool has_choices = dict.Find("enum") != nullptr || dict.Find("oneOf") != nullptr;
    if (!has_choices || value == nullptr || value->is(Kind::kString)) continue;
    dict.Set("default", CallersText(jinja::ToJson(*value, {}).view()));
    changed.Set(key, Value(std::move(dict)));
  }
  return Value(std::move(changed));
}

Value CompletedTools(const Value& tools, const TemplateQuirks& quirks) {
  const auto complete_parameters = [](const Dict& parameters) {
    return WithChanged(Value(parameters), "properties", WithDefaultsAsText);
  };
  const auto complete_function = [&](Dict function) {
    const Value* description = function.Find("description");
    if (description == nullptr || description->is(Kind::kNone)) {
      function.Set("description", CallersText(""));
    }
    if (function.Find("parameters") == nullptr) function.Set("parameters", Value(Dict()));
    if (!quirks.needs_text_defaults) return Value(std::move(function));
    return WithChanged(Value(std::move(function)), "parameters", complete_parameters);
  };
  std::vector<Value> completed;
  for (const Value& tool : tools) {
    completed.push_back(WithChanged(tool, "function", complete_function));
  }
  return Value(std::move(completed));
}

absl::Status AddArguments(std::string_view json, const VariableForm& form, Dict& variables) {
  if (json.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Value arguments, ParseAs(Kind::kDict, json, "the template's arguments"));
  for (const auto& [name, value] : arguments.dict()) {
    if (name.view() == "messages" || name.view() == "tools") {
      return Invalid("the template's arguments must not set ", Text(name.view()),
                     ", which has a field of its own");
    }
    variables.Set(name, value);
    const std::string_view effort = form.quirks.effort_variable;
    if (name.view() == "reasoning_effort" && arguments.dict().Find(effort) == nullptr)
      variables.Set(effort, value);
  }
  return absl::OkStatus();
}

// Templates know it by one name or the other.
void AddEffort(const Conversation& conversation, const VariableForm& form, Dict& variables) {
  const std::string& effort = conversation.reasoning_effort;
  SetUnlessEmpty(variables, form.quirks.effort_variable, effort);
  if (effort.empty() && !conversation.thinking) return;
  variables.Set("enable_thinking", Value::Bool(conversation.thinking.value_or(effort != "none")));
}

// Of two levels that are equally near, the higher wins.
void ReplaceRefusedEffort(const VariableForm& form, Dict& variables) {
  const Value* effort = variables.Find(form.quirks.effort_variable);
  if (effort == nullptr || !effort->is(Kind::kString)) return;
  const int count = std::size(kEffortLevels);
  const int wanted = std::ranges::find(kEffortLevels, effort->view()) - kEffortLevels;
  if (wanted == count || !form.refused_efforts[wanted]) return;
  for (int distance = 1; distance < count; ++distance) {
    for (const int level : {wanted + distance, wanted - distance}) {
      if (level < 0 || level >= count || form.refused_efforts[level]) continue;
      return variables.Set(form.quirks.effort_variable, Value(kEffortLevels[level]));
    }
  }
}

}  // namespace

absl::Status AddVariables(const Conversation& conversation, const VariableForm& form,
                          Dict& variables) {
  std::vector<Value> messages;
  for (size_t index = 0; index < conversation.messages.size(); ++index) {
    ASSIGN_OR_RETURN(Value message, MessageValue(conversation, index, form));
    const ChatMessage& given = conversation.messages[index];
    const bool is_continued = !form.ending.empty() && index + 1 == conversation.messages.size();
    if (form.quirks.text_before_calls == TemplateQuirks::TextBeforeCalls::kDropped &&
        given.role == "assistant" && !given.tool_calls.empty() &&
        (HasText(given) || is_continued)) {
      AddTextAndCalls(message, messages);
    } else {
      messages.push_back(std::move(message));
    }
  }
  variables.Set("messages", Value(std::move(messages)));
  Value tools = Value::None();
  if (!conversation.tools.empty()) {
    ASSIGN_OR_RETURN(tools, ParseAs(Kind::kList, conversation.tools, "tools"));
    if (form.quirks.needs_whole_tools) tools = CompletedTools(tools, form.quirks);
  }
  variables.Set("tools", std::move(tools));
  variables.Set("documents", Value::None());
  variables.Set("add_generation_prompt", Value::Bool(conversation.add_generation_prompt));
  if (!conversation.thinks_unasked) variables.Set("enable_thinking", Value::Bool(false));
  RETURN_IF_ERROR(AddArguments(conversation.default_arguments, form, variables));
  AddEffort(conversation, form, variables);
  RETURN_IF_ERROR(AddArguments(conversation.template_arguments, form, variables));
  ReplaceRefusedEffort(form, variables);
  return absl::OkStatus();
}

}  // namespace nibble
