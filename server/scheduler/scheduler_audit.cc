#include <algorithm>
#include <map>
#include <vector>

#include "base/math.h"
#include "server/scheduler/scheduler.h"

// Fails the audit with the text of a condition that should hold.
#define NIBBLE_AUDIT(condition)                                      \
  do {                                                               \
    if (!(condition)) return absl::InternalError("not " #condition); \
  } while (false)

namespace nibble {
namespace {

absl::Status AuditSequence(const Sequence& sequence, int page_tokens) {
  const int known = sequence.tokens.size();
  NIBBLE_AUDIT(!sequence.ended && known <= sequence.max_length);
  NIBBLE_AUDIT(!sequence.last_row_planned || sequence.rows_in_flight > 0);
  if (!sequence.running()) {
    NIBBLE_AUDIT(sequence.pages.empty());
    return absl::OkStatus();
  }
  const int held_positions = std::max(sequence.admitted_length, sequence.planned);
  NIBBLE_AUDIT(sequence.pages.size() == CeilDiv(held_positions, page_tokens));
  NIBBLE_AUDIT(sequence.planned <= std::min(known + 1, sequence.max_length));
  NIBBLE_AUDIT(sequence.published_pages * page_tokens <= std::min(known, sequence.planned));
  return absl::OkStatus();
}

}  // namespace

absl::Status Scheduler::Audit() const {
  std::map<const Sequence*, int> rows_in_flight;
  for (const auto& step : steps_in_flight_) {
    for (const RowInFlight& row : step) ++rows_in_flight[row.sequence.get()];
  }

  std::vector<int> page_holders(capacity_.pages), slot_holders(capacity_.slots);
  for (int slot : free_slots_) ++slot_holders[slot];
  std::vector<Sequence*> running, queued;
  for (const auto& [id, sequence] : sequences_) {
    RETURN_IF_ERROR(AuditSequence(*sequence, capacity_.page_tokens));
    NIBBLE_AUDIT(sequence->rows_in_flight == rows_in_flight[sequence.get()]);
    for (PageId page : sequence->pages) ++page_holders[page];
    if (sequence->running()) {
      ++slot_holders[sequence->slot];
      running.push_back(sequence.get());
    } else if (sequence->wants_rows()) {
      queued.push_back(sequence.get());
    }
  }
  std::ranges::sort(running, ByRank());
  std::ranges::sort(queued, ByRank());
  NIBBLE_AUDIT(running == running_);
  NIBBLE_AUDIT(std::ranges::equal(queued, queue_));
  NIBBLE_AUDIT(std::ranges::count(slot_holders, 1) == capacity_.slots);
  return pool_.Audit(page_holders);
}

}  // namespace nibble
