#include "server/generation/request_log.h"

#include <optional>

#include "server/generation/answer_budget.h"
#include "server/generation/refusal.h"
#include "server/log/log.h"

namespace nibble {
namespace {

std::optional<Refusal> RefusalOf(const RequestRecord& record) {
  if (CauseOf(record.status) == RefusalCause::kTooLarge) return Refusal::kInvalid;
  switch (record.status.code()) {
    case absl::StatusCode::kInvalidArgument:
      return Refusal::kInvalid;
    case absl::StatusCode::kUnauthenticated:
      return Refusal::kUnauthenticated;
    case absl::StatusCode::kNotFound:
      return Refusal::kUnknownModel;
    case absl::StatusCode::kFailedPrecondition:
      return Refusal::kBrokenAdapter;
    case absl::StatusCode::kUnimplemented:
      return Refusal::kUnsupported;
    case absl::StatusCode::kResourceExhausted:
      return record.accepted && !IsAnswerBudgetFull(record.status) ? Refusal::kTooLarge
                                                                   : Refusal::kQueueFull;
    default:
      return record.accepted ? std::nullopt : std::optional(Refusal::kUnavailable);
  }
}

Outcome OutcomeOf(const RequestRecord& record) {
  if (record.status.ok()) return Outcome::kOk;
  if (RefusalOf(record)) return Outcome::kRefused;
  return absl::IsCancelled(record.status) ? Outcome::kCancelled : Outcome::kError;
}

}  // namespace

Outcome RecordEnd(Metrics& metrics, const RequestRecord& record) {
  const Outcome outcome = OutcomeOf(record);
  if (const std::optional<Refusal> refusal = RefusalOf(record)) metrics.CountRefusal(*refusal);
  metrics.CountRequest(outcome);
  if (outcome == Outcome::kOk) metrics.ObserveDuration(record.timings.total_seconds);

  const Caller& caller = record.caller;
  LogEvent event("request");
  event.Quote("id", record.request_id)
      .Word("outcome", OutcomeName(outcome))
      .Count("prompt_tokens", record.usage.prompt_tokens)
      .Count("cached_tokens", record.usage.cached_tokens)
      .Count("generated_tokens", record.usage.generated_tokens)
      .Seconds("seconds", record.timings.total_seconds)
      .Seconds("queue_seconds", record.timings.queue_seconds)
      .Seconds("first_token_seconds", record.timings.first_token_seconds)
      .Quote("model", record.model)
      .Word("protocol", caller.protocol)
      .Quote("caller", caller.address)
      .Quote("certificate", caller.certificate ? caller.certificate->common_name : "");
  if (caller.key) event.Count("key_line", caller.key->line);
  event.Quote("x_request_id", caller.x_request_id)
      .Quote("traceparent", caller.traceparent)
      .Quote("status", ForTheLog(record.status))
      .Write(outcome == Outcome::kError ? LogEvent::kWarning : LogEvent::kInfo);
  return outcome;
}

}  // namespace nibble
