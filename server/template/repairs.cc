#include "server/template/repairs.h"

#include <algorithm>
#include <cstdint>
#include <deque>
#include <iterator>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "server/parse/content.h"
#include "server/parse/json_text.h"
#include "server/template/tool_text.h"

namespace nibble {
namespace {

using Messages = std::vector<ChatMessage>;

constexpr char kBlankLine[] = "\n\n";

// Makes the message's content one string, without any images, and returns it.
std::string& AsOneText(ChatMessage& message) {
  return message.content.emplace<std::string>(TextOf(message.content));
}

// Joins each message to the one before it wherever `joins` says so. Returns whether any were.
template <class Predicate>
bool JoinNeighbours(Messages& messages, Predicate joins) {
  Messages joined;
  for (ChatMessage& message : messages) {
    if (joined.empty() || joined.back().role != message.role || !joins(joined, message)) {
      joined.push_back(std::move(message));
      continue;
    }
    AppendContent(std::move(message.content), kBlankLine, joined.back().content);
    AppendText(message.reasoning, kBlankLine, joined.back().reasoning);
    std::ranges::move(message.tool_calls, std::back_inserter(joined.back().tool_calls));
  }
  const bool changed = joined.size() < messages.size();
  messages = std::move(joined);
  return changed;
}

bool RenameDeveloper(Conversation& chat, const RepairContext&) {
  bool changed = false;
  for (ChatMessage& message : chat.messages) {
    if (message.role != "developer") continue;
    message.role = "system";
    changed = true;
  }
  return changed;
}

// Nine letters and digits that depend on `id` alone, so that a later turn finds this one's prompt
// in the prefix cache.
std::string ShortId(std::string_view id) {
  constexpr size_t kLength = 9;
  if (id.size() == kLength && std::ranges::all_of(id, absl::ascii_isalnum)) return std::string(id);
  std::string short_id(kLength, ' ');
  uint64_t hash = std::hash<std::string_view>()(id);
  for (char& character : short_id) {
    character = "0123456789abcdefghijklmnopqrstuvwxyz"[hash % 36];
    hash /= 36;
  }
  return short_id;
}

// Mistral's templates take no other ids. Calls and results without any are paired in order.
bool ShortenCallIds(Conversation& chat, const RepairContext&) {
  bool changed = false;
  int calls = 0;
  std::deque<std::string> unanswered;
  const auto replace = [&](std::string& id, const std::string& fallback) {
    const std::string old = std::exchange(id, ShortId(id.empty() ? fallback : id));
    changed |= old != id;
  };
  for (ChatMessage& message : chat.messages) {
    if (!message.tool_calls.empty()) unanswered.clear();
    for (ToolCall& call : message.tool_calls) {
      replace(call.id, std::to_string(calls++));
      unanswered.push_back(call.id);
    }
    if (message.role != "tool") continue;
    replace(message.tool_call_id, unanswered.empty() ? "" : unanswered.front());
    if (!unanswered.empty()) unanswered.pop_front();
  }
  return changed;
}

// The leading system messages become one. A later one becomes a user's message and keeps its place,
// so that the prompt before it stays in the prefix cache.
bool KeepOneSystemMessage(Conversation& chat, const RepairContext& context) {
  Messages& messages = chat.messages;
  bool changed = JoinNeighbours(messages, [](const Messages& before, const ChatMessage&) {
    return before.size() == 1 && before[0].role == "system";
  });
  const auto is_result = [](const ChatMessage& message) { return message.role == "tool"; };
  const auto in_results = [&](const ChatMessage& message) {
    return is_result(message) || message.role == "system";
  };
  // Nothing may stand between a call and its results.
  for (auto call = messages.begin(); call != messages.end(); ++call) {
    if (call->tool_calls.empty() || call->role != "assistant") continue;
    std::stable_partition(call + 1, std::find_if_not(call + 1, messages.end(), in_results),
                          is_result);
  }
  for (size_t index = context.traits.shows_system ? 1 : 0; index < messages.size(); ++index) {
    if (messages[index].role != "system") continue;
    messages[index].role = "user";
    changed = true;
  }
  return changed;
}

// Each call gets a message of its own, followed by its result. Results without ids go in order.
bool SplitCalls(Conversation& chat) {
  Messages split;
  for (auto next = chat.messages.begin(); next != chat.messages.end();) {
    ChatMessage message = std::move(*next++);
    if (message.tool_calls.size() < 2) {
      split.push_back(std::move(message));
      continue;
    }
    std::multimap<std::string, ChatMessage> results;
    for (; next != chat.messages.end() && next->role == "tool"; ++next) {
      std::string id = next->tool_call_id;
      results.emplace(std::move(id), std::move(*next));
    }
    for (const ToolCall& call : std::exchange(message.tool_calls, {})) {
      split.push_back(std::exchange(message, {.role = "assistant", .content = ""}));
      split.back().tool_calls = {call};
      const std::string id = results.contains(call.id) ? call.id : "";
      const auto result = results.lower_bound(id);
      if (result == results.end() || result->first != id) continue;
      split.push_back(std::move(results.extract(result).mapped()));
    }
    for (auto& [id, result] : results) split.push_back(std::move(result));
  }
  const bool changed = split.size() > chat.messages.size();
  chat.messages = std::move(split);
  return changed;
}

// Llama 3's template refuses a message with several calls.
bool SplitRefusedCalls(Conversation& chat, const RepairContext& context) {
  return !context.traits.takes_several_calls && SplitCalls(chat);
}

// A space goes before the last marker of each refused quote.
void BreakQuotes(const TemplateQuirks& quirks, std::string& text) {
  for (const std::string_view quote : quirks.refused_quotes) {
    if (quote.empty()) continue;
    const std::string broken = std::string(quote).insert(quote.rfind('<'), " ");
    absl::StrReplaceAll({{Text(quote), broken}}, &text);
  }
}

// The conversation as a template with these quirks shows it whole, or nothing if it has none that
// concern messages.
std::optional<Conversation> AroundQuirks(const Conversation& given, const RepairContext& context) {
  const TemplateQuirks& quirks = context.traits.quirks;
  const bool joins_text = quirks.text_before_calls == TemplateQuirks::TextBeforeCalls::kAsReasoning;
  if (!quirks.shows_only_first_system && !quirks.shows_only_first_call && !joins_text &&
      quirks.refused_quotes[0].empty()) {
    return std::nullopt;
  }
  Conversation chat = given;
  if (quirks.shows_only_first_system) {
    RenameDeveloper(chat, context);
    KeepOneSystemMessage(chat, context);
  }
  if (quirks.shows_only_first_call) {
    // Such a template takes each result for that of the call before it.
    JoinNeighbours(chat.messages, [](const Messages& before, const ChatMessage& next) {
      return !before.back().tool_calls.empty() && !next.tool_calls.empty();
    });
    SplitCalls(chat);
  }
  for (ChatMessage& message : chat.messages) {
    if (message.role != "assistant") continue;
    std::string& text = AsOneText(message);
    BreakQuotes(quirks, text);
    BreakQuotes(quirks, message.reasoning);
    if (!joins_text || message.tool_calls.empty() || message.reasoning.empty()) continue;
    AppendText(text, kBlankLine, message.reasoning);
    message.content = std::exchange(message.reasoning, "");
  }
  return chat;
}

// Calls become the assistant's text, and their results the user's.
bool WriteCallsAsText(Conversation& chat, const RepairContext& context) {
  bool changed = false;
  for (ChatMessage& message : chat.messages) {
    for (const ToolCall& call : std::exchange(message.tool_calls, {})) {
      AppendContent(CallAsText(call, context.dialect), kBlankLine, message.content);
      changed = true;
    }
    if (message.role != "tool") continue;
    ChatMessage result{"user", kResultHeading};
    AppendContent(std::move(message.content), "", result.content);
    message = std::move(result);
    changed = true;
  }
  return changed;
}

bool WriteHiddenCallsAsText(Conversation& chat, const RepairContext& context) {
  return !context.traits.shows_calls && WriteCallsAsText(chat, context);
}

// Many templates demand that the user speaks first, and that the two then take turns.
bool AlternateTurns(Conversation& chat, const RepairContext&) {
  Messages& messages = chat.messages;
  const bool joined = JoinNeighbours(messages, [](const Messages& before, const ChatMessage&) {
    const ChatMessage& last = before.back();
    return (last.role == "user" || last.role == "assistant") && last.tool_calls.empty();
  });
  // Some templates refuse an empty message.
  const std::string blank = " ";
  Messages turns;
  for (ChatMessage& message : messages) {
    const std::string last_role = turns.empty() ? "system" : turns.back().role;
    if (last_role == "system" && message.role == "assistant") turns.push_back({"user", blank});
    if (last_role == "tool" && message.role == "user") turns.push_back({"assistant", blank});
    turns.push_back(std::move(message));
  }
  if (turns.back().role == "system" && chat.add_generation_prompt) turns.push_back({"user", blank});
  const bool changed = joined || turns.size() > messages.size();
  messages = std::move(turns);
  return changed;
}

// An answer that was stopped, or that was all reasoning, comes back without text.
bool FillEmptyMessages(Conversation& chat, const RepairContext&) {
  bool changed = false;
  for (ChatMessage& message : chat.messages) {
    const bool is_continued = chat.continue_final_message && &message == &chat.messages.back();
    if (is_continued || !message.tool_calls.empty() || HasImages(message.content)) continue;
    if (!AsOneText(message).empty()) continue;
    message.content = " ";
    changed = true;
  }
  return changed;
}

void DescribeToolsInText(Conversation& chat, const RepairContext& context) {
  std::string description = DescribeTools(chat.tools, context.dialect);
  Messages& messages = chat.messages;
  const bool is_continued = chat.continue_final_message && messages.size() == 1;
  if (messages[0].role == "system" && !is_continued) {
    AppendContent(std::move(description), kBlankLine, messages[0].content);
  } else if (context.traits.shows_system) {
    messages.insert(messages.begin(), {"system", std::move(description)});
  } else {
    ChatMessage::Content rest = std::exchange(messages[0].content, std::move(description));
    AppendContent(std::move(rest), kBlankLine, messages[0].content);
  }
}

bool IsResultWithImages(const ChatMessage& message) {
  return message.role == "tool" && HasImages(message.content);
}

// The images of each run of results go to a user's message after it.
void MoveImagesOutOfResults(Messages& messages) {
  Messages moved;
  ChatMessage::Parts images;
  for (auto next = messages.begin(); next != messages.end();) {
    ChatMessage& message = moved.emplace_back(std::move(*next++));
    if (IsResultWithImages(message)) {
      std::ranges::copy(ImagesOf({&message, 1}), std::back_inserter(images));
      AsOneText(message);
    }
    if (!images.empty() && (next == messages.end() || next->role != "tool")) {
      moved.push_back({"user", std::exchange(images, {})});
    }
  }
  messages = std::move(moved);
}

}  // namespace

std::optional<Conversation> WithNothingHidden(const Conversation& chat,
                                              const RepairContext& context) {
  if (context.traits.shows_tools) {
    if (std::optional<Conversation> repaired = AroundQuirks(chat, context)) return repaired;
  }
  const bool hides_developer =
      context.traits.drops_developer &&
      std::ranges::count(chat.messages, "developer", &ChatMessage::role) > 0;
  const bool hides_tools =
      !context.traits.shows_tools && IsJson(chat.tools) && !JsonItems(Trimmed(chat.tools)).empty();
  const auto has_calls = [](const ChatMessage& message) { return !message.tool_calls.empty(); };
  const bool hides_calls = !context.traits.shows_tools && !context.traits.shows_calls &&
                           std::ranges::any_of(chat.messages, has_calls);
  // With tools the user does not speak last in most turns, and all turns must start alike.
  TemplateTraits traits = context.traits;
  const bool hides_first_system = chat.keeps_system_messages && traits.forgets_system &&
                                  (!chat.tools.empty() || chat.messages.back().role != "user");
  const bool hides_later_system = chat.keeps_system_messages &&
                                  (traits.drops_system || !traits.takes_late_system) &&
                                  std::ranges::count(chat.messages.begin() + 1, chat.messages.end(),
                                                     "system", &ChatMessage::role) > 0;
  const bool hides_system = hides_first_system || hides_later_system;
  const bool hides_images =
      !traits.shows_result_images && std::ranges::any_of(chat.messages, IsResultWithImages);
  if (!hides_developer && !hides_tools && !hides_calls && !hides_system && !hides_images) {
    return std::nullopt;
  }
  if (hides_first_system) traits.shows_system = false;
  const RepairContext shown_by{traits, context.dialect};
  Conversation shown = chat;
  RenameDeveloper(shown, context);
  if (traits.drops_system || hides_system) KeepOneSystemMessage(shown, shown_by);
  if (hides_tools || hides_calls) WriteHiddenCallsAsText(shown, context);
  if (hides_tools) DescribeToolsInText(shown, shown_by);
  if (hides_images) MoveImagesOutOfResults(shown.messages);
  return shown;
}

std::span<const Repair> Repairs() {
  // The last two are for templates that show calls, but refuse a call without its result or a
  // result without its call.
  static constexpr Repair kRepairs[] = {
      RenameDeveloper,   KeepOneSystemMessage,   ShortenCallIds,
      SplitRefusedCalls, WriteHiddenCallsAsText, FillEmptyMessages,
      AlternateTurns,    WriteCallsAsText,       AlternateTurns};
  return kRepairs;
}

}  // namespace nibble
