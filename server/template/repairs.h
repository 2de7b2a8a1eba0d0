// Rewrites conversations, as agents send them, into forms that a chat template takes. No repair
// drops any of the caller's text.
#pragma once

#include <optional>
#include <span>

#include "server/parse/conversation.h"
#include "server/parse/dialect.h"
#include "server/template/renderer.h"

namespace nibble {

struct RepairContext {
  const TemplateTraits& traits;
  const ChatDialect& dialect;
};

// The conversation with its tools, calls, results' images, and developer or system messages moved
// to where the template shows them, or nothing if the template shows them as they are.
std::optional<Conversation> WithNothingHidden(const Conversation& chat,
                                              const RepairContext& context);

// Returns whether it changed the conversation.
using Repair = bool (*)(Conversation& chat, const RepairContext& context);

// For a conversation that its template refuses: to be applied one after another, until the template
// takes it. The mildest come first.
std::span<const Repair> Repairs();

}  // namespace nibble
