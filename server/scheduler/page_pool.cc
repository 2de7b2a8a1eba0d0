#include "server/scheduler/page_pool.h"

#include "base/check.h"

namespace nibble {

PagePool::PagePool(int pages) : pages_(pages) {
  for (PageId page = pages - 1; page >= 0; --page) free_.push_back(page);
  by_key_.reserve(pages);
}

PageId PagePool::Allocate() {
  NIBBLE_CHECK(available() > 0);
  if (free_.empty()) Evict(oldest_);
  const PageId page = free_.back();
  free_.pop_back();
  pages_[page].holders = 1;
  return page;
}

PageId PagePool::AllocateBundle(int pages) {
  const PageId first = Allocate();
  std::vector<PageId>& bundle = pages_[first].bundle;
  bundle.push_back(first);
  while (std::ssize(bundle) < pages) bundle.push_back(Allocate());
  return first;
}

void PagePool::Share(PageId page) {
  if (pages_[page].holders++ == 0) Unlink(page);
}

void PagePool::Release(PageId page) {
  if (--pages_[page].holders > 0) return;
  if (pages_[page].key) {
    Link(page, newest_, kNone);
  } else {
    Free(page);
  }
}

void PagePool::Publish(PageId page, const PrefixKey& key) {
  if (const auto twin = by_key_.find(key); twin != by_key_.end()) {
    if (IsHeld(twin->second)) return;
    // The older page with this key gives way. If it stayed, it would be evicted before the pages
    // that follow the new one, and no hit could reach them.
    Evict(twin->second);
  }
  by_key_.emplace(key, page);
  pages_[page].key = key;
}

void PagePool::Withdraw(PageId page) {
  by_key_.erase(*pages_[page].key);
  pages_[page].key.reset();
}

std::optional<PageId> PagePool::Find(const PrefixKey& key) const {
  const auto entry = by_key_.find(key);
  if (entry == by_key_.end()) return std::nullopt;
  return entry->second;
}

void PagePool::Forget(const PrefixKey& key) {
  if (const std::optional<PageId> page = Find(key)) IsHeld(*page) ? Withdraw(*page) : Evict(*page);
}

void PagePool::Refresh(const PrefixKey& key) {
  if (const std::optional<PageId> page = Find(key); page && !IsHeld(*page)) {
    Unlink(*page);
    Link(*page, newest_, kNone);
  }
}

void PagePool::Demote(const PrefixKey& key) {
  if (const std::optional<PageId> page = Find(key); page && !IsHeld(*page)) {
    Unlink(*page);
    Link(*page, kNone, oldest_);
  }
}

void PagePool::Link(PageId page, PageId older, PageId newer) {
  pages_[page].older = older;
  pages_[page].newer = newer;
  (older == kNone ? oldest_ : pages_[older].newer) = page;
  (newer == kNone ? newest_ : pages_[newer].older) = page;
  evictable_count_ += pages_[page].count();
}

void PagePool::Unlink(PageId page) {
  const PageId older = pages_[page].older, newer = pages_[page].newer;
  (older == kNone ? oldest_ : pages_[older].newer) = newer;
  (newer == kNone ? newest_ : pages_[newer].older) = older;
  evictable_count_ -= pages_[page].count();
}

void PagePool::Evict(PageId page) {
  Unlink(page);
  Withdraw(page);
  Free(page);
}

void PagePool::Free(PageId page) {
  std::vector<PageId>& bundle = pages_[page].bundle;
  for (; bundle.size() > 1; bundle.pop_back()) Release(bundle.back());
  if (!bundle.empty()) origins_.erase(page);
  bundle.clear();
  free_.push_back(page);
}

absl::Status PagePool::Audit(std::span<const int> holders) const {
  const auto broken = [](PageId page, const char* how) {
    return absl::InternalError(absl::StrCat("page ", page, " ", how));
  };
  std::vector<int> listed(size());
  for (PageId page : free_) {
    if (pages_[page].key) return broken(page, "is free, but has a key");
    if (!pages_[page].bundle.empty()) return broken(page, "is free, but heads a bundle");
    ++listed[page];
  }
  int evictable = 0;
  for (PageId page = oldest_, older = kNone; page != kNone; page = pages_[page].newer) {
    if (!pages_[page].key || pages_[page].older != older) return broken(page, "is badly linked");
    ++listed[page];
    evictable += pages_[page].count();
    older = page;
  }
  std::vector<int> bundled(size());
  for (const Page& page : pages_) {
    for (size_t i = 1; i < page.bundle.size(); ++i) ++bundled[page.bundle[i]];
  }
  int keyed = 0;
  for (PageId page = 0; page < size(); ++page) {
    if (pages_[page].holders != holders[page] + bundled[page])
      return broken(page, "miscounts its holders");
    if (bundled[page] > 0 && (pages_[page].holders > 1 || pages_[page].key)) {
      return broken(page, "is in a bundle, and in other use");
    }
    if (listed[page] != (IsHeld(page) ? 0 : 1)) return broken(page, "is lost or given out twice");
    if (!pages_[page].key) continue;
    const auto entry = by_key_.find(*pages_[page].key);
    if (entry == by_key_.end() || entry->second != page) return broken(page, "cannot be found");
    ++keyed;
  }
  if (evictable != evictable_count_ || keyed != by_key_.size()) {
    return absl::InternalError("the prefix cache miscounts its pages");
  }
  return absl::OkStatus();
}

}  // namespace nibble
