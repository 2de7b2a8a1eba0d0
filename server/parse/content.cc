#include "server/parse/content.h"

#include <algorithm>
#include <utility>

namespace nibble {
namespace {

using Parts = ChatMessage::Parts;

Parts AsParts(ChatMessage::Content content) {
  if (auto* parts = std::get_if<Parts>(&content)) return std::move(*parts);
  std::string text = TextOf(content);
  return text.empty() ? Parts() : Parts{std::move(text)};
}

}  // namespace

bool HasImages(const ChatMessage::Content& content) {
  const auto* parts = std::get_if<Parts>(&content);
  return parts != nullptr && std::ranges::any_of(*parts, ChatMessage::IsImage);
}

std::vector<ImageFile> ImagesOf(std::span<const ChatMessage> messages) {
  std::vector<ImageFile> images;
  for (const ChatMessage& message : messages) {
    if (!HasImages(message.content)) continue;
    for (const ChatMessage::Part& part : std::get<Parts>(message.content)) {
      if (const auto* image = std::get_if<ImageFile>(&part)) images.push_back(*image);
    }
  }
  return images;
}

std::string TextOf(const ChatMessage::Content& content) {
  if (const auto* whole = std::get_if<std::string>(&content)) return *whole;
  std::string joined;
  if (const auto* parts = std::get_if<Parts>(&content)) {
    const char* separator = "";
    for (const ChatMessage::Part& part : *parts) {
      const auto* text = std::get_if<std::string>(&part);
      if (text != nullptr) joined.append(std::exchange(separator, "\n")).append(*text);
    }
  }
  return joined;
}

void AppendText(std::string_view more, std::string_view separator, std::string& text) {
  if (!text.empty() && !more.empty()) text += separator;
  text += more;
}

void AppendContent(ChatMessage::Content more, std::string_view separator,
                   ChatMessage::Content& content) {
  // It looks from the end, so that joining many pieces takes linear time.
  const auto* before = std::get_if<Parts>(&content);
  const bool had_images =
      before != nullptr && std::any_of(before->rbegin(), before->rend(), ChatMessage::IsImage);
  if (!had_images && !HasImages(more)) {
    if (!std::holds_alternative<std::string>(content)) content = TextOf(content);
    return AppendText(TextOf(more), separator, std::get<std::string>(content));
  }
  Parts parts = AsParts(std::move(content));
  for (ChatMessage::Part& part : AsParts(std::move(more))) {
    if (parts.empty() || ChatMessage::IsImage(parts.back()) || ChatMessage::IsImage(part)) {
      parts.push_back(std::move(part));
    } else {
      AppendText(std::get<std::string>(part), separator, std::get<std::string>(parts.back()));
    }
  }
  content = std::move(parts);
}

}  // namespace nibble
