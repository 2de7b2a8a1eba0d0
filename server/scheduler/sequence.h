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
  // The state of the mask for the next sample. After kLate, no row is planned until the mask is
  // ready.
  enum class MaskState { kDue, kLate, kReady };

  Sequence(TokenRequest given, int64_t arrival_index, int sequence_limit);

  // Lower ranks run first, and are preempted last.
  std::pair<int, int64_t> rank() const { return {request.priority, arrival}; }
  bool running() const { return slot != kNoSlot; }
  bool wants_rows() const { return !paused && !last_row_planned && mask_state != MaskState::kLate; }
  // Whether prefill is over, so that the next row is just the token that the last row samples.
  bool decoding() const { return planned >= admitted_length; }
  // The position up to which the sequence needs pages, to go on for that many steps.
  int WantedEnd(int steps) const { return decoding() ? planned + steps : admitted_length; }

  // The keys of the pages that it may take from the prefix cache.
  std::span<const PrefixKey> ReusableKeys(int page_tokens) const;
  // Returns the keys of all the full pages below position `end`, hashing new ones as needed. It
  // returns none if the sequence is not to be cached.
  std::span<const PrefixKey> KeysUpTo(int end, const Capacity& capacity);
  // The sequence's known tokens from `position` on.
  Chunk Rest(int position) const;
  // The images that have tokens from `position` on.
  std::span<const PromptImage> ImagesFrom(int position) const;

  SlotReset MakeReset() const;
  // Fills in the row of its next `count` positions, for which it must hold pages.
  void PlanRow(int count, StepRow& row);
  // The greatest StepRow::latest_end of a decode row at `position`.
  int FarthestEnd(int position) const;
  // Widens the row that was planned last. It must hold the pages.
  void AddDrafts(int drafts, StepRow& row);
  // Lets go of its pages and its state.
  void Release(PagePool& pool);
  // Takes in the result of its oldest row in flight, whose drafts began at position `row_end`.
  RequestUpdate Accept(RowResult result, int row_end, int drafts);

  TokenRequest request;  // Its prompt and prefix keys have moved to `tokens` and `keys`.
  int64_t arrival;
  std::vector<TokenId> tokens;  // The prompt, and the output that the host has seen.
  std::vector<PrefixKey> keys;  // keys[i + 1] is that of page i. Empty if it is not to be cached.
  int prompt_length;
  int max_length;  // The most tokens of prompt and output together.

  bool paused = false;
  bool ended = false;  // Once set, only its rows in flight still refer to it.
  bool last_row_planned = false;
  bool has_preempted =
      false;  // Whether others were preempted for it, and it is yet to be admitted.
  int rows_in_flight = 0;
  // Positions whose next prompt token has been scored, or will be by a row in flight.
  int scored = 0;
  int cached_tokens = 0;
  std::optional<SteadyTime> scheduled_at;
  std::shared_ptr<MaskTask> mask_task;  // Set at the first admission, if it has a constraint.
  MaskState mask_state = MaskState::kDue;
  double draft_score = 0;  // As in Acceptance.
  int last_accepted = 0;   // The drafts that its last committed row kept.

  // The fields below are valid while the sequence is running, and start afresh after a preemption.
  int slot = kNoSlot;
  SequencePages pages;
  SequenceState state;
  int admitted_length = 0;  // The tokens that it had when admitted. Prefill computes them.
  // Once the rows in flight have run, the cache has `planned` positions, and up to `slack` more if
  // their drafts are accepted.
  int planned = 0, slack = 0;
};

struct ByRank {
  bool operator()(const Sequence* a, const Sequence* b) const { return a->rank() < b->rank(); }
};

}  // namespace nibble
