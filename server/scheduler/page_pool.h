#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/status.h"
#include "server/scheduler/prefix_key.h"

namespace nibble {

using PageId = int32_t;

// What a snapshot remembers of the request that left it. It affects only the order of eviction.
struct SnapshotOrigin {
  int tokens = 0;      // The length of the prompt that a later round of its tool loop repeats.
  size_t hash = 0;     // The hash of those tokens.
  int loop_start = 0;  // The position of that loop's first snapshot, or 0.
};

// The pages of the KV cache, and the prefix cache over them. A page is held by one or more
// sequences, or free, or evictable: held by none, but still to be found by its key.
//
// A bundle is several pages that are held, found and evicted as one, under the id of the first.
class PagePool {
 public:
  explicit PagePool(int pages);

  int size() const { return pages_.size(); }
  int available() const { return free_.size() + evictable_count_; }
  int free_count() const { return free_.size(); }
  bool IsHeld(PageId page) const { return pages_[page].holders > 0; }

  // Holds a free page, or else evicts the one that was released longest ago. One must be available.
  PageId Allocate();
  PageId AllocateBundle(int pages);
  const std::vector<PageId>& PagesOfBundle(PageId first) const { return pages_[first].bundle; }
  SnapshotOrigin& OriginOfBundle(PageId first) { return origins_[first]; }
  // Holds a page that Find returned.
  void Share(PageId page);
  void Release(PageId page);

  // Enters a held, full page into the prefix cache, unless another held page has its key.
  void Publish(PageId page, const PrefixKey& key);
  // Takes a page that has one holder out of the prefix cache, so that it may be written again.
  void Withdraw(PageId page);
  // Takes the page with that key out of the prefix cache, if it is there, whoever holds it.
  void Forget(const PrefixKey& key);
  std::optional<PageId> Find(const PrefixKey& key) const;
  // If the page with that key is evictable, Refresh makes it the last to be evicted and Demote the
  // first.
  void Refresh(const PrefixKey& key);
  void Demote(const PrefixKey& key);

  // Checks the pool against itself, and against how many page tables each page is in.
  absl::Status Audit(std::span<const int> holders) const;

 private:
  static constexpr PageId kNone = -1;

  struct Page {
    int holders = 0;
    std::optional<PrefixKey> key;
    PageId older = kNone, newer = kNone;  // Its neighbours in the LRU list, while it is evictable.
    std::vector<PageId>
        bundle;  // In a bundle's first page, all of them. The others are held by it.

    int count() const { return std::max<int>(bundle.size(), 1); }
  };

  void Link(PageId page, PageId older, PageId newer);
  void Unlink(PageId page);
  void Evict(PageId page);
  void Free(PageId page);

  std::vector<Page> pages_;
  std::vector<PageId> free_;  // A stack, so that a CPU touches no more memory than it needs.
  PageId oldest_ = kNone, newest_ = kNone;
  int evictable_count_ = 0;
  absl::flat_hash_map<PrefixKey, PageId> by_key_;
  absl::flat_hash_map<PageId, SnapshotOrigin> origins_;  // Only bundles have one.
};

}  // namespace nibble
