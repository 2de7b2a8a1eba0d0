#include "server/generation/answer_budget.h"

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
  int64_t used = budget_.used_bytes_;
  while (growth <= 0 || used + growth <= ceiling) {
    if (!budget_.used_bytes_.compare_exchange_weak(used, used + growth)) continue;
    bytes_ = bytes;
    return absl::OkStatus();
  }
  absl::Status full =
      LoggableError(absl::StatusCode::kResourceExhausted, "the memory for unread answers is full",
                    absl::StrCat(": it holds ", used, " of at most ", budget_.max_bytes_,
                                 " bytes, and this answer needs ", growth,
                                 " more; try again later, or raise --answer-memory-mib"));
  full.SetPayload(kBudgetFullKey, absl::Cord());
  return full;
}

void AnswerBudget::Charge::Set(int64_t bytes) {
  budget_.used_bytes_ += bytes - std::exchange(bytes_, bytes);
}

bool IsAnswerBudgetFull(const absl::Status& status) {
  return status.GetPayload(kBudgetFullKey).has_value();
}

}  // namespace nibble
