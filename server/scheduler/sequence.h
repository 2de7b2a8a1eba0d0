#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "server/scheduler/mask_task.h"
#include "server/scheduler/request.h"
#include "server/scheduler/sequence_pages.h"
#include "server/scheduler/sequence_state.h"
#include "server/scheduler/step_budget.h"

namespace nibble {

// The scheduler's record of one request: what it has to compute, and how far it is.
struct Sequence : std::enable_shared_from_this<Sequence> {
  static constexpr int kNoSlot = -1;
  // Of the next mask that a row will use. After kLate no row is planned until it is ready.
  enum class MaskState { kDue, kLate, kReady };

  Sequence(TokenRequest given, int64_t arrival_index, int sequence_limit);

  // Lower ranks run first, and are preempted last.
  std::pair<int, int64_t> rank() const { return {request.priority, arrival}; }
  bool running() const { return slot != kNoSlot; }
  bool wants_rows() const { return !paused && !last_row_planned && mask_state != MaskState::kLate; }
  // Whether its next row is the one token that its last row samples.
  bool decoding() const { return planned >= admitted_length; }
  // The positions for which it needs pages, to go on for that many steps.
  int WantedEnd(int steps) const { return decoding() ? planned + steps : admitted_length; }

  // The keys of the pages that it may take from the prefix cache.
  std::span<const PrefixKey> ReusableKeys(int page_tokens) const;
  // The keys of all the pages below position `end`, which it makes as needed. None if it is not to
  // be cached.
  std::span<const PrefixKey> KeysUpTo(int end, const Capacity& capacity);
  // Its known tokens, from a position on.
  Chunk Rest(int position) const;

  SlotReset MakeReset() const;
  // Fills in the row of its next `count` positions, for which it must hold pages.
  void PlanRow(int count, StepRow& row);
  // Lets go of its pages and its state.
  void Release(PagePool& pool);
  // Takes in the result of its oldest row in flight, which ended before position `row_end`.
  RequestUpdate Accept(RowResult result, int row_end);

  TokenRequest request;  // Without its prompt and keys, which grow below.
  int64_t arrival;
  std::vector<TokenId> tokens;  // The prompt, and the output that the host has seen.
  std::vector<PrefixKey> keys;  // keys[i + 1] is that of page i. Empty if it is not to be cached.
  int prompt_length;
  int max_length;  // Of prompt and output together.

  bool paused = false;
  bool ended = false;  // Only its rows in flight still know of it.
  bool last_row_planned = false;
  int rows_in_flight = 0;
  // Positions whose next prompt token has been scored, or will be by a row in flight.
  int scored = 0;
  int cached_tokens = 0;
  std::optional<SteadyTime> scheduled_at;
  std::shared_ptr<MaskTask> mask_task;  // If it is constrained, from its first admission on.
  MaskState mask_state = MaskState::kDue;

  // These hold while it is running, and start afresh after a preemption.
  int slot = kNoSlot;
  SequencePages pages;
  SequenceState state;
  int admitted_length = 0;  // The tokens that it had then; they are computed in chunks.
  int planned = 0;          // Positions that are in the cache once the rows in flight have run.
};

struct ByRank {
  bool operator()(const Sequence* a, const Sequence* b) const { return a->rank() < b->rank(); }
};

}  // namespace nibble
