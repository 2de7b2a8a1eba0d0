#pragma once

#include <array>
#include <optional>
#include <span>

#include "backend/capacity.h"
#include "backend/step.h"
#include "server/scheduler/page_pool.h"
#include "server/scheduler/snapshots.h"

namespace nibble {

// The recurrent state of one running sequence, and its snapshots. Between steps it holds only its
// own state, so snapshots keep no page from anyone. Every call takes the same pool, and `keys` as
// snapshots.h has them.
class SequenceState {
 public:
  struct Snapshot {
    int position = 0;  // 0 for none.
    PrefixKey key{};
  };

  // What a sequence has while it is not running, and in a model without recurrent layers.
  SequenceState() = default;
  // Takes a state, which starts from the snapshot at places.hit unless that is 0, and leaves
  // `reserved` pages available. If the pool has no room for both, the snapshot becomes that state.
  // The step being planned must give it a row. The capacity must outlive it.
  SequenceState(const Capacity& capacity, const SnapshotPlaces& places,
                std::span<const TokenId> prompt, std::span<const PrefixKey> keys, int reserved,
                PagePool& pool);

  // Sets row.state. Returns the position at which the row should take a snapshot, or 0.
  int PlanRow(StepRow& row, const PagePool& pool);
  // Makes the row take it. False if the pool has it already, or has no room.
  bool TakeSnapshot(int position, std::span<const PrefixKey> keys, StepRow& row, PagePool& pool);
  // Lets go of the snapshots that its row reads and writes. No other row of the step may take pages
  // after this.
  void FinishStep(PagePool& pool);
  void Release(PagePool& pool);

  std::optional<PageId> bundle() const { return own_; }
  // The tokens that it has taken, once the rows in flight have run.
  int position() const { return position_; }
  const SnapshotPlaces& places() const { return places_; }
  // What it would resume from after a preemption, what the turn after its tool loop will, and what
  // its next turn or round will: the first to be evicted first. Any may have been evicted.
  std::array<Snapshot, 3> kept() const { return {progress_, loop_start_, turn_}; }
  int turn_position() const { return turn_.position; }

 private:
  int WantedSnapshot(int begin, int end) const;
  void Refresh(PagePool& pool) const;

  const Capacity* capacity_ = nullptr;
  SnapshotPlaces places_;
  std::optional<PageId> own_;
  std::optional<PageId> read_, written_;  // By its row of the step being planned.
  int position_ = 0;
  int refreshed_at_ = 0;
  Snapshot progress_, loop_start_, turn_;
  std::optional<PrefixKey> spare_;  // Of written_, if that is to be the first to be evicted.
  SnapshotOrigin origin_;           // For the snapshots that it leaves.
};

}  // namespace nibble
