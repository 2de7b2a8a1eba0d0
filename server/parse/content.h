// Reads and joins the contents of messages, which may have images.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "server/parse/conversation.h"

namespace nibble {

bool HasImages(const ChatMessage::Content& content);
std::vector<ImageFile> ImagesOf(std::span<const ChatMessage> messages);  // In order.

// Its text alone, with a newline between parts.
std::string TextOf(const ChatMessage::Content& content);

// Puts `separator` where text meets text. The result is one string unless it has images.
void AppendContent(ChatMessage::Content more, std::string_view separator,
                   ChatMessage::Content& content);

}  // namespace nibble
