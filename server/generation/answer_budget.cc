#include "server/generation/answer_budget.h"

#include <algorithm>
#include <utility>

#include "server/log/log.h"

namespace nibble {
namespace {

constexpr char kBudgetFullKey[] = "nibble/answer-budget-full";

}  // namespace

absl::Status AnswerBudget::Charge::TrySet(int64_t bytes) {
  const int64_t growth = bytes - bytes_;
  const int64_t ceiling =
      budget_.max_bytes_ - (bytes > kSmallAnswerBytes ? budget_.max_bytes_ / 8 : 0);
  const int64_t streams = std::min(budget_.stream_bytes_.load(), budget_.max_bytes_ / 2);
  int64_t whole = budget_.whole_bytes_;
  while (growth <= 0 || streams + whole + growth <= ceiling) {
    if (!budget_.whole_bytes_.compare_exchange_weak(whole, whole + growth)) continue;
    bytes_ = bytes;
    return absl::OkStatus();
  }
  absl::Status full =
      LoggableError(absl::StatusCode::kResourceExhausted, "the memory for unread answers is full",
                    absl::StrCat(": it holds ", streams + whole, " of at most ", budget_.max_bytes_,
                                 " bytes, and this answer needs ", growth,
                                 " more; try again later, or raise --answer-memory-mib"));
  full.SetPayload(kBudgetFullKey, absl::Cord());
  return full;
}

void AnswerBudget::Charge::Set(int64_t bytes) {
  budget_.whole_bytes_ += bytes - std::exchange(bytes_, bytes);
}

void AnswerBudget::StreamCharge::Set(int64_t bytes) {
  budget_.stream_bytes_ += bytes - std::exchange(bytes_, bytes);
}

AnswerBudget::Pressure AnswerBudget::pressure() const {
  const int64_t bytes = stream_bytes_;
  if (bytes > max_bytes_ / 4 * 3) return Pressure::kEveryone;
  return bytes > max_bytes_ / 2 ? Pressure::kLaggingConnections : Pressure::kNone;
}

bool IsAnswerBudgetFull(const absl::Status& status) {
  return status.GetPayload(kBudgetFullKey).has_value();
}

}  // namespace nibble
