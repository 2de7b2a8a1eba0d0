#include "server/scheduler/sequence_state.h"

#include <algorithm>
#include <utility>

#include "absl/hash/hash.h"
#include "absl/types/span.h"

namespace nibble {
namespace {

size_t Hash(std::span<const TokenId> tokens) { return absl::HashOf(absl::MakeConstSpan(tokens)); }

// The origin leaves out the prompt's last token, which may merge with the text that follows it.
SnapshotOrigin OriginOf(std::span<const TokenId> prompt, int loop_start) {
  const auto repeated = prompt.first(prompt.size() - 1);
  return {static_cast<int>(repeated.size()), Hash(repeated), loop_start};
}

// Each round of a tool loop repeats the whole prompt of the round before. A new turn of the user
// does not, because the template drops the loop's reasoning.
bool IsRoundAfter(const SnapshotOrigin& origin, std::span<const TokenId> prompt) {
  return origin.tokens < std::ssize(prompt) && Hash(prompt.first(origin.tokens)) == origin.hash;
}

}  // namespace

SequenceState::SequenceState(const Capacity& capacity, const SnapshotPlaces& places,
                             std::span<const TokenId> prompt, std::span<const PrefixKey> keys,
                             int reserved, PagePool& pool)
    : capacity_(&capacity), places_(places), position_(places.hit), refreshed_at_(places.hit) {
  const int new_turn = std::max(places.fork, places.turn);
  origin_ = OriginOf(prompt, new_turn > 0 ? new_turn : std::min(places.hit, places.opening));
  if (places.hit > 0) {
    const auto at = [&](int position) {
      return position > 0 ? Snapshot{position, SnapshotKey(capacity, keys, position)} : Snapshot{};
    };
    turn_ = at(std::min(places.hit, places.opening));
    if (places.hit > places.opening) progress_ = at(places.hit);
    read_ = pool.Find(at(places.hit).key);
    pool.Share(*read_);

    SnapshotOrigin& earlier = pool.OriginOfBundle(*read_);
    if (IsRoundAfter(earlier, prompt)) {
      origin_.loop_start = earlier.loop_start;
      if (earlier.loop_start <= places.hit) loop_start_ = at(earlier.loop_start);
      Refresh(pool);
    }
    if (new_turn == 0) earlier = origin_;
  }
  // If the pool has no room for a second state, the sequence takes the snapshot's pages over. No
  // other row reads them, since sharing a held snapshot would have needed no room.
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
  state.repeats = Repeats(row);
  position_ = row.position + static_cast<int>(row.tokens.size());
  return state.repeats || row.slack > 0 ? 0 : WantedSnapshot(row.position, position_);
}

// Returns the position in [begin, end) at which to take a snapshot, or 0. One at `end` is left to
// the next row, because only then does the host know the tokens of its key.
int SequenceState::WantedSnapshot(int begin, int end) const {
  for (const int place : {places_.fork, places_.turn}) {
    if (place > 0 && begin <= place && place < end) return place;
  }
  const int latest = end - 1;
  const int previous = std::max(progress_.position, turn_.position);
  if (places_.spacing == 0 || latest - previous < places_.spacing) return 0;
  const int place = latest - latest % capacity_->ResumeTokens();
  return place >= begin && place - previous >= places_.spacing ? place : 0;
}

int SequenceState::NextSnapshot(int position) const {
  if (places_.spacing == 0) return INT_MAX;
  const int due = std::max(progress_.position, turn_.position) + places_.spacing;
  const int step = capacity_->ResumeTokens();
  return CeilDiv(std::max(position, due), step) * step;
}

bool SequenceState::TakeSnapshot(int position, std::span<const PrefixKey> keys, Room room,
                                 StepRow& row, PagePool& pool) {
  const Snapshot snapshot{position, SnapshotKey(*capacity_, keys, position)};
  const bool is_progress = position != places_.fork && position != places_.turn;
  const bool is_spare = position == places_.turn && places_.turn_is_spare;
  // A progress snapshot needs room for the turn's and the tool loop's snapshots too. It must not
  // evict them, since they are more likely to be used. A protected one may, once it saves twice as
  // many tokens as the turn's.
  const bool in_loop = loop_start_.position < turn_.position && pool.Find(loop_start_.key);
  const bool may_evict = !is_progress || (room.is_protected && position / 2 >= turn_.position);
  const int states = may_evict ? 1 : 1 + (turn_.position > 0) + in_loop;
  const int pages = (is_spare ? pool.free_count() : pool.available()) - room.reserved;
  const bool is_new = !pool.Find(snapshot.key);
  if (is_new && pages < states * capacity_->state_pages) return false;

  Refresh(pool);
  if (is_progress) {
    if (progress_.position > 0) pool.Demote(progress_.key);
    progress_ = snapshot;
  } else if (!is_spare) {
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
  pool.OriginOfBundle(*written_) = origin_;
  if (is_spare) spare_ = snapshot.key;
  return true;
}

void SequenceState::FinishStep(PagePool& pool) {
  if (read_) pool.Release(*std::exchange(read_, std::nullopt));
  if (written_) pool.Release(*std::exchange(written_, std::nullopt));
  if (spare_) pool.Demote(*std::exchange(spare_, std::nullopt));
  // The sequence's snapshots stay recently used, however long its answer takes.
  if (position_ - refreshed_at_ >= capacity_->page_tokens) {
    refreshed_at_ = position_;
    Refresh(pool);
  }
}

void SequenceState::ForgetEvicted(const PagePool& pool) {
  for (Snapshot* snapshot : {&progress_, &turn_}) {
    if (snapshot->position > 0 && !pool.Find(snapshot->key)) *snapshot = {};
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
