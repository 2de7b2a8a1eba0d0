#pragma once

#include <cstddef>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>

namespace nibble::grammar {

// Keeps the most recently used values, up to a total size. It is thread-safe.
template <class Value>
class LruCache {
 public:
  explicit LruCache(size_t max_bytes) : max_bytes_(max_bytes) {}

  // Returns null if the key is absent.
  std::shared_ptr<const Value> Find(std::string_view key) {
    const std::lock_guard lock(mutex_);
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return found->second->value;
  }

  void Insert(std::string key, std::shared_ptr<const Value> value, size_t value_bytes) {
    const size_t bytes = value_bytes + key.capacity() + 2 * sizeof(Entry);
    std::list<Entry> evicted;  // These are freed after the lock is released.
    const std::lock_guard lock(mutex_);
    if (bytes > max_bytes_ || index_.contains(key)) return;
    entries_.push_front({std::move(key), std::move(value), bytes});
    index_.emplace(entries_.front().key, entries_.begin());
    for (bytes_ += bytes; bytes_ > max_bytes_; bytes_ -= evicted.front().bytes) {
      index_.erase(entries_.back().key);
      evicted.splice(evicted.begin(), entries_, std::prev(entries_.end()));
    }
  }

 private:
  struct Entry {
    std::string key;
    std::shared_ptr<const Value> value;
    size_t bytes;
  };

  const size_t max_bytes_;
  std::mutex mutex_;
  std::list<Entry> entries_;  // The most recently used comes first.
  std::unordered_map<std::string_view, typename std::list<Entry>::iterator> index_;
  size_t bytes_ = 0;
};

}  // namespace nibble::grammar
