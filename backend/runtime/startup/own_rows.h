#pragma once

#include <vector>

#include "backend/capacity.h"
#include "backend/step.h"

namespace nibble {

// Rows for the steps that a back end runs by itself as it starts, without a scheduler. Each slot
// reads one prompt and then decodes, on a range of pages of its own. Every row samples.
class OwnRows {
 public:
  // It refers to `capacity`, of which it needs only the sizes of groups and states.
  OwnRows(const Capacity& capacity, int prompt_tokens, int decode_steps);

  int pages_per_slot() const { return pages_per_slot_; }
  StepRow Prompt(int slot, std::vector<TokenId> tokens) const;
  StepRow Decode(int slot, int step) const;

 private:
  StepRow Row(int slot, int position, std::vector<TokenId> tokens) const;

  const Capacity& capacity_;
  const int prompt_tokens_, positions_, pages_per_slot_;
};

}  // namespace nibble
