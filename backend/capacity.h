// What a back end offers the scheduler, and the arithmetic of pages on which the two must agree.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "backend/image.h"
#include "base/math.h"

namespace nibble {

// Layers whose keys and values lie in the same pages. A sequence has a page table for each group.
// All pages have the same bytes, so any group may take any page.
struct CacheGroup {
  int window = 0;      // Position p sees p - window + 1 to p; 0 sees everything.
  int page_scale = 1;  // Its pages hold this many times Capacity::page_tokens.
  // The group's share of Capacity::attended_position_cost.
  double attention_share = 1;

  int FirstVisible(int position) const {
    return window == 0 ? 0 : std::max(0, position - window + 1);
  }
};

// What a plan may ask for.
struct Capacity {
  int pages = 0;  // Their ids run from 0, and all of them are the scheduler's to give out.
  int page_tokens = 0;
  int slots = 0;
  int max_context = 0;  // Positions in a sequence: the model's limit, the flag's or the cache's.
  int max_batch_tokens = 0;  // Tokens in a step; at least `slots`.
  // Estimates of work, in units of one token's pass through the layers. The first is for one token
  // attending to one position in every layer, and the second for one position going through the
  // head.
  double attended_position_cost = 0;
  double scored_position_cost = 0;
  double token_operations = 0;  // The floating-point operations in that unit.
  std::vector<CacheGroup> groups = {CacheGroup{}};
  // In deterministic mode, a position's attention kernel depends on the prompt's length alone. So
  // no row may span a prompt's end, and each generated token of a row takes decode attention by
  // itself.
  bool deterministic = false;
  int adapters = 0;
  // The pages of one state of the recurrent layers, which a running sequence holds besides those of
  // its groups. 0 without such layers.
  int state_pages = 0;
  // A row takes a snapshot only at a multiple of this.
  int state_chunk = 1;

  // The numbers of drafts for which steps are prepared, ascending. It is empty without a drafter. A
  // step costs as much as if each row had the first of these that covers its longest.
  std::vector<int> draft_counts;
  // Whether rows should take as many drafts as they can, whatever those gain (--draft-tokens).
  bool drafts_are_fixed = false;
  // The most positions of a step that verifies, counting each row as its longest.
  int draft_positions = 0;

  ImageCapacity images;

  // The greatest of draft_counts that a step of that many rows may have, or 0.
  int MostDrafts(int rows) const {
    int most = 0;
    for (const int count : draft_counts) {
      if (rows * (1 + count) <= draft_positions) most = count;
    }
    return most;
  }

  int PageTokens(const CacheGroup& group) const { return page_tokens * group.page_scale; }
  // A group's pages are numbered from a sequence's start. The tokens from `position` up to `end`
  // need those from FirstPage(position) up to EndPage(end).
  int FirstPage(const CacheGroup& group, int position) const {
    return group.FirstVisible(position) / PageTokens(group);
  }
  int EndPage(const CacheGroup& group, int end) const { return CeilDiv(end, PageTokens(group)); }

  // A prompt may be cut into rows only at the multiples of this.
  int CutTokens() const { return deterministic ? state_chunk : 1; }
  // A sequence can resume from the prefix cache only at multiples of this. There a page of every
  // group ends, and a recurrent state may have a snapshot.
  int ResumeTokens() const;
  // The most pages of a group that one sequence holds. With a sliding window, they are the window
  // at the last point of resumption, and the rows of two outstanding steps.
  int MostPages(const CacheGroup& group) const;
  // The most pages in all that a sequence of up to `length` tokens holds.
  int64_t PagesOfSequence(int length) const;
  // The pages that hold every layer's keys and values of that many tokens, and their state.
  int64_t PagesOfTokens(int tokens) const;

  // These invert PagesOfSequence and PagesOfTokens for `pages`. The first is at most max_context.
  int LongestSequence() const;
  int CacheTokens() const;
};

}  // namespace nibble
