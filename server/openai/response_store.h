#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "base/periodic.h"
#include "server/guard/caller.h"
#include "server/parse/conversation.h"

namespace nibble::openai {

struct StoreLimits {
  int mib = 256;  // With 0 nothing is kept.
  std::chrono::milliseconds age = std::chrono::hours(1);
};

// Keeps in memory the conversation that each response ended, for previous_response_id. A caller
// finds only what was kept for its own key and certificate. When the store is full, the caller who
// holds the most loses its oldest entry, so nobody can push out those who hold less. Thread-safe.
class ResponseStore {
 public:
  using Messages = std::vector<ChatMessage>;

  // Each request that continues a conversation copies it, so one has no more text than two bodies.
  static constexpr int64_t kMaxEntryBytes = 16 << 20;
  static constexpr int64_t kMaxEntryImageBytes = 64 << 20;

  // The first leaves out the images' files, which copies share.
  static int64_t BytesOf(const Messages& messages);
  static int64_t ImageBytesOf(const Messages& messages);

  explicit ResponseStore(const StoreLimits& limits);

  bool enabled() const { return max_bytes_ > 0; }
  // Returns false if the messages are too large to keep.
  bool Put(const Caller& caller, const std::string& id, Messages messages);
  // Null if there is none.
  std::shared_ptr<const Messages> Find(const Caller& caller, const std::string& id);

 private:
  using Clock = std::chrono::steady_clock;

  struct Entry {
    std::shared_ptr<const Messages> messages;
    int64_t bytes = 0;
    Clock::time_point expires_at;
  };
  using Entries = std::map<std::string, Entry>;  // By id.
  // One caller's entries. It has at least one.
  struct Shelf {
    Entries entries;
    std::deque<Entries::iterator> oldest_first;
    int64_t bytes = 0;
  };
  using Shelves = std::map<std::string, Shelf>;  // By Caller::Identity.

  void DropExpired();
  // It needs the lock. Returns false if that was the shelf's last entry, and the shelf is gone.
  bool DropOldest(Shelves::iterator shelf);

  const int64_t max_bytes_;
  const Clock::duration max_age_;
  std::mutex mutex_;
  Shelves shelves_;
  int64_t bytes_ = 0;
  Periodic sweeper_;  // Frees expired text even if no request comes.
};

}  // namespace nibble::openai
