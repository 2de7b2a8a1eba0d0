#include "server/api/errors.h"

#include <utility>

#include "server/generation/answer_budget.h"
#include "server/generation/refusal.h"

namespace nibble {

ApiError ApiError::From(const absl::Status& error) {
  const std::string message(error.message());
  const std::optional<RefusalCause> cause = CauseOf(error);
  if (cause == RefusalCause::kContextLength) return {400, message, "context_length_exceeded"};
  if (cause == RefusalCause::kUnknownResponse) return {400, message, "previous_response_not_found"};
  if (cause == RefusalCause::kTooLarge) return {413, message};
  switch (error.code()) {
    case absl::StatusCode::kInvalidArgument:
      return {400, message};
    case absl::StatusCode::kUnimplemented:
      return {400, message, "unsupported_parameter"};
    case absl::StatusCode::kNotFound:
      return {404, message, "model_not_found"};
    case absl::StatusCode::kCancelled:  // Only a reader that had stalled is there to see it.
      return {408, message};
    case absl::StatusCode::kResourceExhausted:
      return {429, message};
    case absl::StatusCode::kUnavailable:
      return {503, message};
    default:
      return {500, message};
  }
}

ApiError ApiError::OfAnswer(const absl::Status& error) {
  if (!absl::IsResourceExhausted(error) || IsAnswerBudgetFull(error)) return From(error);
  return {413, std::string(error.message())};
}

HttpResponse JsonResponse(std::string body, int status) {
  return {status, std::move(body), "application/json"};
}

HttpResponse ErrorResponse(ErrorShape shape, const ApiError& error) {
  HttpResponse response = JsonResponse(shape(error), error.status);
  if (error.status == 401) response.headers.emplace("WWW-Authenticate", "Bearer");
  if (error.status == 429) response.headers.emplace("Retry-After", "1");
  return response;
}

}  // namespace nibble
