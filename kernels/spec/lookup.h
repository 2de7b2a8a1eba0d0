// Drafting by prompt lookup. The *history* has a token id for each place of the KV cache, so a
// sequence's page table leads to its tokens too, and a hit in the prefix cache brings them along.
// All spans are device memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/spec/attention.h"

namespace nibble {

// history[places[t]] = ids[t], unless that place is -1.
struct RememberTokensParams {
  using Buffers = struct RememberTokensBuffers;
  static constexpr char kName[] = "remember tokens";

  int tokens;

  absl::Status Validate() const;
};
struct RememberTokensBuffers {
  std::span<const int32_t> ids, places;  // [tokens]
  std::span<int32_t> history;

  absl::Status Check(const RememberTokensParams& params) const;
};

// Longer matches than this count as equal.
inline constexpr int kLongestMatch = 16;

// For each row, finds the longest earlier occurrence of the tokens that end with the row's first,
// and of equal ones the latest. The drafts are the tokens that followed it, and go on with
// themselves if they reach the row. So without a match they repeat the row's first token.
struct LookupParams {
  using Buffers = struct LookupBuffers;
  static constexpr char kName[] = "lookup";

  int rows, width;
  int page_tokens;
  int window = 0;  // As AttentionParams::window. Tokens before it are not read.

  absl::Status Validate() const;
};
struct LookupBuffers {
  std::span<const AttentionRow> rows;
  std::span<const int32_t> pages;
  std::span<const int32_t> history;
  std::span<int32_t> ids;      // [rows][width]: each row's first token, and then gets its drafts
  std::span<int32_t> guesses;  // [rows]: gets the first draft, even of a row that has none

  absl::Status Check(const LookupParams& params) const;
};

// The tokens of one row's sequence, up to its first in the step.
class LookupRow {
 public:
  NIBBLE_HD LookupRow(const LookupParams& p, const LookupBuffers& b, int index)
      : p_(p), b_(b), index_(index), row_(b.rows.data()[index]), last_(ids()[0]) {}

  // Matches may end at the positions from begin() up to end(). A padding row has none.
  NIBBLE_HD int begin() const {
    return p_.window > 0 && end() >= p_.window ? end() - p_.window + 1 : 0;
  }
  NIBBLE_HD int end() const { return row_.tokens > 0 ? row_.first_position : 0; }
  NIBBLE_HD int32_t last() const { return last_; }

  // Where the history has a position before end().
  NIBBLE_HD const int32_t* Address(int position) const {
    const size_t page = b_.pages.data()[row_.first_page + position / p_.page_tokens];
    return b_.history.data() + page * p_.page_tokens + position % p_.page_tokens;
  }

  // Orders the matches, given that the token at `position` is last(). The best has the highest.
  NIBBLE_HD uint64_t RankAt(int position) const {
    int length = 1;
    while (length < kLongestMatch && position - length >= begin() &&
           *Address(position - length) == *Address(end() - length)) {
      ++length;
    }
    return static_cast<uint64_t>(length) << 32 | static_cast<uint32_t>(position);
  }

  // Writes draft j, which counts from 0, after the match with this rank, or 0 if there is none.
  NIBBLE_HD void Draft(uint64_t rank, int j) const {
    if (row_.tokens == 0 || (j > 0 && j + 1 >= row_.tokens)) return;
    const int match = rank == 0 ? end() - 1 : static_cast<int>(rank & UINT32_MAX);
    const int position = match + 1 + j % (end() - match);
    const int32_t token = position == end() ? last_ : *Address(position);
    if (j == 0) b_.guesses.data()[index_] = token;
    if (j + 1 < row_.tokens) ids()[1 + j] = token;
  }

 private:
  NIBBLE_HD int32_t* ids() const { return b_.ids.data() + index_ * p_.width; }

  const LookupParams& p_;
  const LookupBuffers& b_;
  const int index_;
  const AttentionRow row_;
  const int32_t last_;
};

}  // namespace nibble
