#include "server/scheduler/sequence_pages.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/check.h"

namespace nibble {

// Each cache group has its own page for the same tokens, so the group's index is folded into the
// key. Two keys are then equal only by a near collision of the hash.
PrefixKey SequencePages::KeyOf(size_t group, int page, std::span<const PrefixKey> keys) const {
  PrefixKey key = keys[(page + 1) * capacity_->groups[group].page_scale - 1];
  for (size_t byte = 0; group != 0; group >>= 8) key[byte++] ^= static_cast<uint8_t>(group);
  return key;
}

// Finds the longest prefix that every group can resume from. A missing page rules out every longer
// prefix too, because none of their windows starts later than the one just tried. So each group
// shortens the candidate in turn, until all accept it.
SequencePages SequencePages::Find(const Capacity& capacity, const PagePool& pool,
                                  std::span<const PrefixKey> keys) {
  SequencePages hit;
  hit.capacity_ = &capacity;
  hit.tables_.resize(capacity.groups.size());
  const int step = capacity.ResumeTokens();
  int length = static_cast<int>(keys.size()) * capacity.page_tokens / step * step;
  for (size_t group = 0, agreed = 0; agreed < hit.tables_.size();) {
    const int reached = hit.FindTable(group, length, pool, keys);
    agreed = reached == length ? agreed + 1 : 0;
    length = reached / step * step;
    group = (group + 1) % hit.tables_.size();
  }
  hit.committed_ = length;
  return hit;
}

int SequencePages::FindTable(size_t group, int position, const PagePool& pool,
                             std::span<const PrefixKey> keys) {
  const CacheGroup& kind = capacity_->groups[group];
  const int first = capacity_->FirstPage(kind, position), end = capacity_->EndPage(kind, position);
  Table& table = tables_[group];
  if (table.first != first) table = {.first = first};
  if (table.end() > end) table.pages.resize(end - first);
  while (table.end() < end) {
    const std::optional<PageId> page = pool.Find(KeyOf(group, table.end(), keys));
    if (!page) break;
    table.pages.push_back(*page);
  }
  return table.end() * capacity_->PageTokens(kind);
}

int SequencePages::CountUnheld(const PagePool& pool) const {
  int count = 0;
  for (const Table& table : tables_) {
    for (const PageId page : table.pages) count += !pool.IsHeld(page);
  }
  return count;
}

void SequencePages::Share(PagePool& pool) const {
  for (const Table& table : tables_) {
    for (const PageId page : table.pages) pool.Share(page);
  }
}

void SequencePages::Forget(const Capacity& capacity, PagePool& pool,
                           std::span<const PrefixKey> keys) {
  SequencePages pages;
  pages.capacity_ = &capacity;
  for (size_t group = 0; group < capacity.groups.size(); ++group) {
    for (int page = 0; page < std::ssize(keys) / capacity.groups[group].page_scale; ++page) {
      pool.Forget(pages.KeyOf(group, page, keys));
    }
  }
}

int SequencePages::Shortfall(size_t group, int end) const {
  const CacheGroup& kind = capacity_->groups[group];
  const Table& table = tables_[group];
  if (end <= int64_t{table.end()} * capacity_->PageTokens(kind)) return 0;
  return std::clamp<int>(capacity_->MostPages(kind) - std::ssize(table.pages), 0,
                         capacity_->EndPage(kind, end) - table.end());
}

int SequencePages::PagesToGrow(int end) const {
  int count = 0;
  for (size_t group = 0; group < tables_.size(); ++group) count += Shortfall(group, end);
  return count;
}

void SequencePages::Grow(int end, PagePool& pool) {
  for (size_t group = 0; group < tables_.size(); ++group) {
    for (int count = Shortfall(group, end); count > 0; --count) {
      tables_[group].pages.push_back(pool.Allocate());
    }
  }
}

bool SequencePages::TryToGrow(int end, PagePool& pool) {
  for (size_t group = 0; group < tables_.size(); ++group) {
    const CacheGroup& kind = capacity_->groups[group];
    const int pages = capacity_->EndPage(kind, end) - tables_[group].first;
    if (pages > capacity_->MostPages(kind)) return false;
  }
  return TryToGrowPastLimit(end, pool);
}

bool SequencePages::TryToGrowPastLimit(int end, PagePool& pool) {
  const auto missing = [&](size_t group) {
    return std::max(capacity_->EndPage(capacity_->groups[group], end) - tables_[group].end(), 0);
  };
  int count = 0;
  for (size_t group = 0; group < tables_.size(); ++group) count += missing(group);
  if (count > pool.available()) return false;
  for (size_t group = 0; group < tables_.size(); ++group) {
    while (missing(group) > 0) tables_[group].pages.push_back(pool.Allocate());
  }
  return true;
}

int64_t SequencePages::Reach() const {
  int64_t reach = INT64_MAX;
  for (size_t group = 0; group < tables_.size(); ++group) {
    const int page_tokens = capacity_->PageTokens(capacity_->groups[group]);
    reach = std::min(reach, int64_t{tables_[group].end()} * page_tokens);
  }
  return reach;
}

void SequencePages::Shrink(int end, PagePool& pool) {
  for (size_t group = 0; group < tables_.size(); ++group) {
    Table& table = tables_[group];
    while (table.end() > capacity_->EndPage(capacity_->groups[group], end)) {
      pool.Release(table.pages.back());
      table.pages.pop_back();
    }
  }
}

void SequencePages::Commit(int end, std::span<const PrefixKey> keys, PagePool& pool) {
  const int begin = std::exchange(committed_, end);
  if (begin / capacity_->page_tokens == end / capacity_->page_tokens) return;
  const int named = std::min(end, static_cast<int>(keys.size()) * capacity_->page_tokens);

  // A sliding window is kept back to the last position at which the sequence could resume. A
  // preempted sequence, or a conversation's next turn, then finds that whole window.
  const int resume = end - end % capacity_->ResumeTokens();
  for (size_t group = 0; group < tables_.size(); ++group) {
    const CacheGroup& kind = capacity_->groups[group];
    const int page_tokens = capacity_->PageTokens(kind);
    Table& table = tables_[group];
    for (int page = begin / page_tokens; page < named / page_tokens; ++page) {
      pool.Publish(table.pages[page - table.first], KeyOf(group, page, keys));
    }
    const int left = capacity_->FirstPage(kind, resume) - table.first;
    for (int i = 0; i < left; ++i) pool.Release(table.pages[i]);
    table.pages.erase(table.pages.begin(), table.pages.begin() + left);
    table.first += left;
  }
}

// Releases pages from the last position backwards, across all groups. That is the order of
// eviction, because later pages are useless without the earlier ones.
void SequencePages::ReleaseAfter(int position, PagePool& pool) {
  for (int left = size(); left > 0; --left) {
    const auto last_position = [&](size_t group) {
      const Table& table = tables_[group];
      return table.pages.empty() ? 0 : int64_t{table.end()} * capacity_->groups[group].page_scale;
    };
    size_t last = 0;
    for (size_t group = 1; group < tables_.size(); ++group) {
      if (last_position(group) > last_position(last)) last = group;
    }
    if (last_position(last) * capacity_->page_tokens <= position) return;
    pool.Release(tables_[last].pages.back());
    tables_[last].pages.pop_back();
  }
}

void SequencePages::Release(PagePool& pool) {
  ReleaseAfter(0, pool);
  *this = {};
}

void SequencePages::CopyTables(int position, int end,
                               std::vector<std::vector<int32_t>>& tables) const {
  tables.resize(tables_.size());
  for (size_t group = 0; group < tables_.size(); ++group) {
    const CacheGroup& kind = capacity_->groups[group];
    const Table& table = tables_[group];
    const int from = capacity_->FirstPage(kind, position), to = capacity_->EndPage(kind, end);
    NIBBLE_CHECK(table.first <= from && to <= table.end());
    tables[group].assign(table.pages.begin() + (from - table.first),
                         table.pages.begin() + (to - table.first));
  }
}

int SequencePages::size() const {
  int count = 0;
  for (const Table& table : tables_) count += static_cast<int>(table.pages.size());
  return count;
}

}  // namespace nibble
