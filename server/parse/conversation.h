// A conversation as plain values, whichever protocol it came by. All its text is the caller's, and
// so never becomes a control token.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace nibble {

struct ToolCall {
  std::string id;  // Templates see no id if it is empty.
  std::string name;
  std::string arguments;  // The text of a JSON object. In a request it may be any text.

  bool operator==(const ToolCall&) const = default;
};

// An image as the caller sent it. Copies share its bytes.
struct ImageFile {
  std::string field;  // What errors call it.
  std::shared_ptr<const std::string> bytes;
};

// Templates do not see the fields that are empty, apart from `role` and empty text in `content`.
struct ChatMessage {
  using Part = std::variant<std::string, ImageFile>;
  using Parts = std::vector<Part>;
  using Content = std::variant<std::monostate, std::string, Parts>;

  static bool IsImage(const Part& part) { return std::holds_alternative<ImageFile>(part); }

  std::string role;  // Usually system, user, assistant or tool. The template decides.
  // None, text, or parts. A template that has no use for parts gets those without images joined by
  // newlines, and one that needs content gets empty text in place of none.
  Content content;
  std::string reasoning;
  std::vector<ToolCall> tool_calls;
  std::string tool_call_id;  // Of the call that a tool's message answers.
  std::string name;
};

struct Conversation {
  std::vector<ChatMessage> messages;
  // The text of a JSON array of {"type": "function", "function": {"name": ..., ...}}, or empty for
  // no tools. Templates print keys in the order given.
  std::string tools;
  // Further tools in the same form, which the model may call but the template does not see. The
  // messages describe them, so that finding one leaves the start of the prompt as it was.
  std::string deferred_tools;
  // The text of a JSON object of further variables, such as {"enable_thinking": false}, or empty.
  std::string template_arguments;
  // How hard to think, such as "low" or "none", and whether to. Either may be unset, and
  // `template_arguments` win over both.
  std::string reasoning_effort;
  std::optional<bool> thinking;
  // The server's template arguments, over which all of the above win.
  std::string default_arguments;
  // If false, thinking is off unless one of the above turns it on. Otherwise the template decides.
  bool thinks_unasked = true;
  // Moves the system messages that the template would drop or displace. If false, a conversation
  // that the template takes gets transformers' prompt, whatever that leaves out.
  bool keeps_system_messages = false;
  // Ends the prompt with the start of the assistant's turn.
  bool add_generation_prompt = true;
  // Ends the prompt inside the last message, for the model to go on with. The two exclude each
  // other.
  bool continue_final_message = false;
};

}  // namespace nibble
