#include "server/openai/response_store.h"

#include <algorithm>
#include <utility>

#include "server/parse/content.h"

namespace nibble::openai {
namespace {

constexpr std::chrono::seconds kSweepPeriod(10);
constexpr int64_t kEntryOverheadBytes = 256;  // Its id, and its nodes in the containers.

}  // namespace

int64_t ResponseStore::BytesOf(const Messages& messages) {
  size_t bytes = messages.capacity() * sizeof(ChatMessage);
  for (const ChatMessage& message : messages) {
    if (const auto* text = std::get_if<std::string>(&message.content)) bytes += text->capacity();
    if (const auto* parts = std::get_if<ChatMessage::Parts>(&message.content)) {
      bytes += parts->capacity() * sizeof(ChatMessage::Part);
      for (const ChatMessage::Part& part : *parts) {
        const auto* image = std::get_if<ImageFile>(&part);
        bytes += (image != nullptr ? image->field : std::get<std::string>(part)).capacity();
      }
    }
    bytes += message.reasoning.capacity() + message.tool_call_id.capacity();
    bytes += message.tool_calls.capacity() * sizeof(ToolCall);
    for (const ToolCall& call : message.tool_calls) {
      bytes += call.id.capacity() + call.name.capacity() + call.arguments.capacity();
    }
  }
  return static_cast<int64_t>(bytes);
}

int64_t ResponseStore::ImageBytesOf(const Messages& messages) {
  size_t bytes = 0;
  for (const ImageFile& image : ImagesOf(messages)) bytes += image.bytes->capacity();
  return static_cast<int64_t>(bytes);
}

ResponseStore::ResponseStore(const StoreLimits& limits)
    : max_bytes_(int64_t{limits.mib} << 20),
      max_age_(limits.age),
      sweeper_(kSweepPeriod, [this] { DropExpired(); }) {}

bool ResponseStore::Put(const Caller& caller, const std::string& id, Messages messages) {
  messages.shrink_to_fit();
  const int64_t text = BytesOf(messages) + kEntryOverheadBytes, images = ImageBytesOf(messages);
  const int64_t bytes = text + images;
  if (bytes > max_bytes_ || text > kMaxEntryBytes || images > kMaxEntryImageBytes) return false;
  auto kept = std::make_shared<const Messages>(std::move(messages));

  const std::string identity = caller.Identity();
  const std::lock_guard lock(mutex_);
  Shelf& own = shelves_[identity];
  const auto [entry, is_new] =
      own.entries.emplace(id, Entry{std::move(kept), bytes, Clock::now() + max_age_});
  if (!is_new) return false;
  own.oldest_first.push_back(entry);
  own.bytes += bytes;
  bytes_ += bytes;
  while (bytes_ > max_bytes_) {
    const auto fullest =
        std::ranges::max_element(shelves_, {}, [](auto& shelf) { return shelf.second.bytes; });
    const bool is_own = fullest->first == identity;
    if (!DropOldest(fullest) && is_own) return false;
  }
  return true;
}

std::shared_ptr<const ResponseStore::Messages> ResponseStore::Find(const Caller& caller,
                                                                   const std::string& id) {
  const std::lock_guard lock(mutex_);
  const auto shelf = shelves_.find(caller.Identity());
  if (shelf == shelves_.end()) return nullptr;
  const auto entry = shelf->second.entries.find(id);
  if (entry == shelf->second.entries.end() || entry->second.expires_at <= Clock::now())
    return nullptr;
  return entry->second.messages;
}

void ResponseStore::DropExpired() {
  const std::lock_guard lock(mutex_);
  const Clock::time_point now = Clock::now();
  for (auto next = shelves_.begin(); next != shelves_.end();) {
    const auto shelf = next++;
    while (shelf->second.oldest_first.front()->second.expires_at <= now) {
      if (!DropOldest(shelf)) break;
    }
  }
}

bool ResponseStore::DropOldest(Shelves::iterator shelf) {
  auto& [entries, oldest_first, bytes] = shelf->second;
  bytes -= oldest_first.front()->second.bytes;
  bytes_ -= oldest_first.front()->second.bytes;
  entries.erase(oldest_first.front());
  oldest_first.pop_front();
  if (!entries.empty()) return true;
  shelves_.erase(shelf);
  return false;
}

}  // namespace nibble::openai
