#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/capacity.h"
#include "server/scheduler/page_pool.h"

namespace nibble {

// The pages of one sequence: a table for each cache group. Every call takes the same pool.
class SequencePages {
 public:
  // Consecutive pages of a group.
  struct Table {
    int first = 0;  // How many of the sequence's pages come before pages[0].
    std::vector<PageId> pages;

    int end() const { return first + static_cast<int>(pages.size()); }
  };

  // A sequence that is not running has no tables.
  SequencePages() = default;

  // The pages of the longest prefix from which every group can resume: all of that prefix's, or in
  // a group with a window those that the next token sees. They are not held until Share. keys[i]
  // stands for the first (i + 1) * page_tokens tokens. The capacity must outlive the result.
  static SequencePages Find(const Capacity& capacity, const PagePool& pool,
                            std::span<const PrefixKey> keys);
  // Takes every group's pages of that prefix out of the prefix cache.
  static void Forget(const Capacity& capacity, PagePool& pool, std::span<const PrefixKey> keys);
  // Counts the pages that nobody holds yet, which Share would take out of the available ones.
  int CountUnheld(const PagePool& pool) const;
  void Share(PagePool& pool) const;

  // Takes the pages of the positions up to `end`, but no more than Capacity::MostPages in a group.
  // That many must be available.
  int PagesToGrow(int end) const;
  void Grow(int end, PagePool& pool);
  // Takes all the pages of the positions up to `end`, or else takes none and returns false.
  bool TryToGrow(int end, PagePool& pool);
  // The same, whatever Capacity::MostPages says: a large step needs more of a window's pages.
  bool TryToGrowPastLimit(int end, PagePool& pool);
  // The position up to which every group has pages.
  int64_t Reach() const;
  // Lets go of the pages that no position before `end` needs. None of them may be committed.
  void Shrink(int end, PagePool& pool);

  // The positions up to `end` have been computed: enters the pages that they fill into the prefix
  // cache, as far as `keys` goes, and then lets go of the pages that have left their window.
  void Commit(int end, std::span<const PrefixKey> keys, PagePool& pool);
  // Lets go of the pages that end after `position`. Nothing but Release may follow.
  void ReleaseAfter(int position, PagePool& pool);
  // Lets go of all.
  void Release(PagePool& pool);

  // Sets StepRow::page_tables for the tokens from `position` up to `end`.
  void CopyTables(int position, int end, std::vector<std::vector<int32_t>>& tables) const;

  int committed() const { return committed_; }  // The positions that were hit or are computed.
  int size() const;
  const std::vector<Table>& tables() const { return tables_; }

 private:
  // Fills a group's table for a sequence that resumes at `position`, as far as the cache has its
  // pages. Returns the position that the table reaches.
  int FindTable(size_t group, int position, const PagePool& pool, std::span<const PrefixKey> keys);
  int Shortfall(size_t group, int end) const;
  PrefixKey KeyOf(size_t group, int page, std::span<const PrefixKey> keys) const;

  const Capacity* capacity_ = nullptr;
  std::vector<Table> tables_;
  int committed_ = 0;
};

}  // namespace nibble
