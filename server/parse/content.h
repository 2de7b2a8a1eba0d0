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

// Both put `separator` where text meets text. Content stays one string unless it has images.
void AppendText(std::string_view more, std::string_view separator, std::string& text);
void AppendContent(ChatMessage::Content more, std::string_view separator,
                   ChatMessage::Content& content);

}  // namespace nibble
