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

  // What a new snapshot may take of the pool's available pages.
  struct Room {
    int reserved = 0;           // It must leave this many.
    bool is_protected = false;  // Whether it may evict the sequence's other snapshots.
  };

  // A sequence has this empty state while it is not running, and in a model without recurrent
  // layers.
  SequenceState() = default;
  // Takes a state, which starts from the snapshot at places.hit unless that is 0, and leaves
  // `reserved` pages available. If the pool has no room for both, the snapshot becomes that state.
  // The step being planned must give it a row. The capacity must outlive it.
  SequenceState(const Capacity& capacity, const SnapshotPlaces& places,
                std::span<const TokenId> prompt, std::span<const PrefixKey> keys, int reserved,
                PagePool& pool);

  // Whether the state has absorbed the row's token already. Call it before PlanRow.
  bool Repeats(const StepRow& row) const { return row.position < position_; }
  // The first place from `position` on where generated tokens get a snapshot, or INT_MAX.
  int NextSnapshot(int position) const;
  // The rows so far have absorbed this many more tokens than was planned.
  void Shift(int tokens) { position_ += own_ ? tokens : 0; }

  // Sets row.state. Returns the position at which the row should take a snapshot, or 0.
  int PlanRow(StepRow& row, const PagePool& pool);
  // Makes the row write a snapshot at `position`. Returns false if the pool has that snapshot
  // already, or has no room.
  bool TakeSnapshot(int position, std::span<const PrefixKey> keys, Room room, StepRow& row,
                    PagePool& pool);
  // Lets go of the snapshots that its row reads and writes. No other row of the step may take pages
  // after this.
  void FinishStep(PagePool& pool);
  // Drops the progress and turn snapshots that the pool has lost, so that a new one is due sooner.
  void ForgetEvicted(const PagePool& pool);
  void Release(PagePool& pool);

  std::optional<PageId> bundle() const { return own_; }
  // How many tokens the state has absorbed, once the rows in flight have run, but for their drafts.
  int position() const { return position_; }
  const SnapshotPlaces& places() const { return places_; }
  // The snapshots that the sequence keeps recently used, in the order in which they should be
  // evicted: its progress snapshot, its tool loop's first, and its turn's. Any may have been
  // evicted already.
  std::array<Snapshot, 3> kept() const { return {progress_, loop_start_, turn_}; }
  const Snapshot& latest() const { return progress_.position > 0 ? progress_ : turn_; }
  int turn_position() const { return turn_.position; }

 private:
  int WantedSnapshot(int begin, int end) const;
  void Refresh(PagePool& pool) const;

  const Capacity* capacity_ = nullptr;
  SnapshotPlaces places_;
  std::optional<PageId> own_;
  // The snapshots that its row of the step being planned reads and writes.
  std::optional<PageId> read_, written_;
  int position_ = 0;
  int refreshed_at_ = 0;
  Snapshot progress_, loop_start_, turn_;
  // The key of `written_`, if that snapshot is to be evicted first.
  std::optional<PrefixKey> spare_;
  SnapshotOrigin origin_;  // Each snapshot that the sequence writes gets this origin.
};

}  // namespace nibble
