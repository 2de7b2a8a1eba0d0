#include <algorithm>
#include <map>
#include <vector>

#include "server/scheduler/scheduler.h"

// Fails the audit with the text of a condition that should hold.
#define NIBBLE_AUDIT(condition)                                      \
  do {                                                               \
    if (!(condition)) return absl::InternalError("not " #condition); \
  } while (false)

namespace nibble {
namespace {

absl::Status AuditPages(const Sequence& sequence, const Capacity& capacity) {
  const int committed = sequence.pages.committed();
  const int resume = committed - committed % capacity.ResumeTokens();
  const int reach = sequence.planned + sequence.slack;
  const int wanted = std::max(sequence.admitted_length, reach);
  const int most = wanted + (sequence.mask_task != nullptr);  // It may have a position to repeat.
  NIBBLE_AUDIT(sequence.pages.tables().size() == capacity.groups.size());
  NIBBLE_AUDIT(sequence.pages.size() + capacity.state_pages <= capacity.PagesOfSequence(most));
  for (size_t i = 0; i < capacity.groups.size(); ++i) {
    const CacheGroup& group = capacity.groups[i];
    const SequencePages::Table& table = sequence.pages.tables()[i];
    NIBBLE_AUDIT(table.first == capacity.FirstPage(group, resume));
    NIBBLE_AUDIT(table.end() >= capacity.EndPage(group, group.window ? reach : wanted));
    NIBBLE_AUDIT(table.end() <= capacity.EndPage(group, most));
    NIBBLE_AUDIT(std::ssize(table.pages) <= capacity.MostPages(group));
  }
  return absl::OkStatus();
}

absl::Status AuditSequence(const Sequence& sequence, const Capacity& capacity) {
  const int known = sequence.tokens.size();
  NIBBLE_AUDIT(!sequence.ended && known <= sequence.max_length);
  NIBBLE_AUDIT(!sequence.last_row_planned || sequence.rows_in_flight > 0);
  if (!sequence.running()) {
    NIBBLE_AUDIT(sequence.pages.tables().empty() && !sequence.state.bundle());
    NIBBLE_AUDIT(sequence.slack == 0);
    return absl::OkStatus();
  }
  NIBBLE_AUDIT(sequence.planned <= std::min(known + 1, sequence.max_length));
  NIBBLE_AUDIT(sequence.slack == 0 || sequence.planned + sequence.slack < sequence.max_length);
  NIBBLE_AUDIT(sequence.slack == 0 || sequence.decoding());
  NIBBLE_AUDIT(sequence.pages.committed() <= std::min(known, sequence.planned));
  NIBBLE_AUDIT(sequence.state.bundle().has_value() == (capacity.state_pages > 0));
  if (sequence.state.bundle()) {
    const int ahead = sequence.state.position() - sequence.planned;
    NIBBLE_AUDIT(ahead == 0 || (ahead == 1 && sequence.mask_task));
  }
  return AuditPages(sequence, capacity);
}

}  // namespace

absl::Status Scheduler::Audit() const {
  std::map<const Sequence*, int> rows_in_flight, drafts_in_flight;
  for (const auto& step : steps_in_flight_) {
    for (const RowInFlight& row : step.rows) {
      ++rows_in_flight[row.sequence.get()];
      drafts_in_flight[row.sequence.get()] += row.drafts;
      NIBBLE_AUDIT(row.drafts == 0 || step.verifies());
    }
  }

  std::vector<int> page_holders(capacity_.pages), slot_holders(capacity_.slots);
  for (int slot : free_slots_) ++slot_holders[slot];
  std::vector<Sequence*> running, queued;
  for (const auto& [id, sequence] : sequences_) {
    RETURN_IF_ERROR(AuditSequence(*sequence, backend_capacity_));
    NIBBLE_AUDIT(sequence->rows_in_flight == rows_in_flight[sequence.get()]);
    NIBBLE_AUDIT(sequence->slack == drafts_in_flight[sequence.get()]);
    for (const SequencePages::Table& table : sequence->pages.tables()) {
      for (PageId page : table.pages) ++page_holders[page];
    }
    if (const std::optional<PageId> state = sequence->state.bundle()) {
      NIBBLE_AUDIT(std::ssize(pool_.PagesOfBundle(*state)) == capacity_.state_pages);
      NIBBLE_AUDIT(++page_holders[*state] == 1);
    }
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
  NIBBLE_AUDIT(!protected_snapshot_);
  NIBBLE_AUDIT(std::ranges::equal(queued, queue_));
  NIBBLE_AUDIT(std::ranges::count(slot_holders, 1) == capacity_.slots);
  RETURN_IF_ERROR(images_.Audit());
  return pool_.Audit(page_holders);
}

}  // namespace nibble
