#include "server/scheduler/sequence_state.h"

#include <algorithm>
#include <utility>

namespace nibble {

SequenceState::SequenceState(const Capacity& capacity, const SnapshotPlaces& places,
                             std::span<const PrefixKey> keys, int reserved, PagePool& pool)
    : capacity_(&capacity), places_(places), position_(places.hit), refreshed_at_(places.hit) {
  if (places.hit > 0) {
    const auto at = [&](int position) {
      return position > 0 ? Snapshot{position, SnapshotKey(capacity, keys, position)} : Snapshot{};
    };
    turn_ = at(std::min(places.hit, places.opening));
    if (places.hit > places.opening) progress_ = at(places.hit);
    read_ = pool.Find(at(places.hit).key);
    pool.Share(*read_);
  }
  // Had another row of the step held the snapshot, sharing it would have taken no room.
  if (pool.available() >= reserved + capacity.state_pages) {
    own_ = pool.AllocateBundle(capacity.state_pages);
  } else {
    pool.Withdraw(*read_);
    own_.swap(read_);
  }
}

int SequenceState::PlanRow(StepRow& row, const PagePool& pool) {
  RowState& state = row.state;
  state.pages = pool.PagesOfBundle(*own_);
  state.from.clear();
  if (read_) state.from = pool.PagesOfBundle(*read_);
  state.snapshot.clear();
  state.snapshot_tokens = 0;
  state.repeats = row.position < position_;
  position_ = row.position + static_cast<int>(row.tokens.size());
  return state.repeats ? 0 : WantedSnapshot(row.position, position_);
}

// One at `end` is left to the next row: by then the host knows the tokens that name it.
int SequenceState::WantedSnapshot(int begin, int end) const {
  for (const int place : {places_.fork, places_.turn}) {
    if (place > 0 && begin <= place && place < end) return place;
  }
  const int latest = std::min(end - 1, places_.last);
  const int previous = std::max(progress_.position, turn_.position);
  if (latest - previous < places_.spacing) return 0;
  const int place = latest - latest % capacity_->ResumeTokens();
  return place >= begin && place - previous >= places_.spacing ? place : 0;
}

bool SequenceState::TakeSnapshot(int position, std::span<const PrefixKey> keys, StepRow& row,
                                 PagePool& pool) {
  const Snapshot snapshot{position, SnapshotKey(*capacity_, keys, position)};
  const bool is_progress = position != places_.fork && position != places_.turn;
  // One of progress must not evict the next turn's, which is more likely to be used.
  const int states = is_progress && turn_.position > 0 ? 2 : 1;
  const bool is_new = !pool.Find(snapshot.key);
  if (is_new && pool.available() < states * capacity_->state_pages) return false;

  Refresh(pool);
  if (is_progress) {
    if (progress_.position > 0) pool.Demote(progress_.key);
    progress_ = snapshot;
  } else {
    progress_ = {};
    turn_ = snapshot;
  }
  if (!is_new) return false;

  written_ = pool.AllocateBundle(capacity_->state_pages);
  if (position > row.position) {
    row.state.snapshot = pool.PagesOfBundle(*written_);
    row.state.snapshot_tokens = position - row.position;
  } else {
    // The state as it is becomes the snapshot, and the row goes on from it in the new pages.
    own_.swap(written_);
    row.state.from.swap(row.state.pages);
    row.state.pages = pool.PagesOfBundle(*own_);
  }
  pool.Publish(*written_, snapshot.key);
  return true;
}

void SequenceState::FinishStep(PagePool& pool) {
  if (read_) pool.Release(*std::exchange(read_, std::nullopt));
  if (written_) pool.Release(*std::exchange(written_, std::nullopt));
  // However long the answer takes, they count as recently used.
  if (position_ - refreshed_at_ >= capacity_->page_tokens) {
    refreshed_at_ = position_;
    Refresh(pool);
  }
}

void SequenceState::Release(PagePool& pool) {
  if (own_) pool.Release(*own_);
  *this = {};
}

void SequenceState::Refresh(PagePool& pool) const {
  for (const Snapshot& snapshot : kept()) {
    if (snapshot.position > 0) pool.Refresh(snapshot.key);
  }
}

}  // namespace nibble
