#include "backend/capacity.h"

#include <climits>
#include <numeric>

#include "backend/backend.h"

namespace nibble {
namespace {

// The greatest value from 0 to `most` that fits, given that all below it do.
template <class Fits>
int Greatest(int most, Fits fits) {
  int low = 0;
  while (low < most) {
    const int middle = most - (most - low) / 2;
    if (fits(middle)) {
      low = middle;
    } else {
      most = middle - 1;
    }
  }
  return low;
}

}  // namespace

int Capacity::ResumeTokens() const {
  int scale = 1;
  for (const CacheGroup& group : groups) scale = std::lcm(scale, group.page_scale);
  return std::lcm(scale * page_tokens, state_chunk);
}

int Capacity::MostPages(const CacheGroup& group) const {
  if (group.window == 0) return INT_MAX;
  // Either side of the last point from which the sequence could resume.
  const int64_t before = group.window - 1;
  const int64_t after = ResumeTokens() - 1 + int64_t{Backend::kMaxOutstanding} * max_batch_tokens;
  const int64_t tokens = PageTokens(group);
  return std::min<int64_t>(CeilDiv(before, tokens) + CeilDiv(after, tokens), INT_MAX);
}

int64_t Capacity::PagesOfSequence(int length) const {
  int64_t sum = state_pages;
  for (const CacheGroup& group : groups) {
    sum += std::min<int64_t>(CeilDiv<int64_t>(length, PageTokens(group)), MostPages(group));
  }
  return sum;
}

int64_t Capacity::PagesOfTokens(int tokens) const {
  int64_t sum = state_pages;
  for (const CacheGroup& group : groups) sum += CeilDiv<int64_t>(tokens, PageTokens(group));
  return sum;
}

int Capacity::LongestSequence() const {
  return Greatest(max_context, [&](int length) { return PagesOfSequence(length) <= pages; });
}

int Capacity::CacheTokens() const {
  return Greatest(INT_MAX, [&](int tokens) { return PagesOfTokens(tokens) <= pages; });
}

}  // namespace nibble
