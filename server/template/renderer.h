#pragma once

#include <map>
#include <string>
#include <string_view>

#include "backend/checkpoint/template_files.h"
#include "base/status.h"
#include "server/jinja/template.h"
#include "server/parse/conversation.h"
#include "server/template/variables.h"

namespace nibble {

using NamedTokens = std::map<std::string, std::string>;

// What a template can express. It is found by rendering small conversations.
struct TemplateTraits {
  bool shows_tools = true;          // The tools' descriptions reach the prompt.
  bool shows_calls = true;          // Earlier calls and their results do.
  bool shows_system = true;         // A first system message does, and the user's after it.
  bool drops_system = false;        // Of several system messages, one is left out without an error.
  bool takes_late_system = true;    // A system message between turns stays in its place.
  bool forgets_system = false;      // The first one is left out unless the user speaks last.
  bool drops_developer = false;     // A developer message is left out without an error.
  bool takes_several_calls = true;  // One message may have more than one call.
  bool shows_result_images = true;  // An image in a tool's result leaves a mark in the prompt.
  TemplateQuirks quirks;  // These are not found so, but come with the template's own dialect.
};

// One Jinja template, which renders a conversation exactly as it is given. It never changes.
class Renderer {
 public:
  static absl::StatusOr<Renderer> Create(TemplateSource source, NamedTokens tokens);

  const std::string& source() const { return source_; }
  const TemplateTraits& traits() const { return traits_; }
  bool Spells(std::string_view text) const { return template_.Spells(text); }
  // Whether a message with this role is left out without an error.
  bool Drops(const std::string& role) const;

  // `ending` is appended to the last message. A passed limit is RESOURCE_EXHAUSTED, and any other
  // failure INVALID_ARGUMENT.
  absl::StatusOr<MarkedText> Render(const Conversation& chat, std::string_view ending = "") const;

 private:
  Renderer(std::string source, jinja::Template parsed, NamedTokens tokens);

  absl::StatusOr<MarkedText> RenderAs(const Conversation& chat, const VariableForm& form) const;
  void Probe();
  bool TakesParts(const std::string& role) const;

  std::string source_;
  jinja::Template template_;
  NamedTokens tokens_;
  VariableForm form_;
  TemplateTraits traits_;
};

}  // namespace nibble
