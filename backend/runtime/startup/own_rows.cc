#include "backend/runtime/startup/own_rows.h"

#include <utility>

namespace nibble {

OwnRows::OwnRows(const Capacity& capacity, int prompt_tokens, int decode_steps)
    : capacity_(capacity),
      prompt_tokens_(prompt_tokens),
      positions_(prompt_tokens + decode_steps),
      pages_per_slot_(static_cast<int>(capacity.PagesOfTokens(positions_))) {}

StepRow OwnRows::Prompt(int slot, std::vector<TokenId> tokens) const {
  return Row(slot, 0, std::move(tokens));
}

StepRow OwnRows::Decode(int slot, int step) const {
  return Row(slot, prompt_tokens_ + step, {kLastSampled});
}

StepRow OwnRows::Row(int slot, int position, std::vector<TokenId> tokens) const {
  const int end = position + static_cast<int>(tokens.size());
  StepRow row{.slot = slot,
              .position = position,
              .prompt_length = prompt_tokens_,
              .tokens = std::move(tokens),
              .sample = true,
              .score_sample = true};
  int taken = slot * pages_per_slot_;  // The pages that earlier slots and groups have taken.
  for (const CacheGroup& group : capacity_.groups) {
    std::vector<int32_t>& table = row.page_tables.emplace_back();
    for (int page = capacity_.FirstPage(group, position); page < capacity_.EndPage(group, end);
         ++page) {
      table.push_back(taken + page);
    }
    taken += capacity_.EndPage(group, positions_);
  }
  for (int page = 0; page < capacity_.state_pages; ++page) row.state.pages.push_back(taken + page);
  return row;
}

}  // namespace nibble
