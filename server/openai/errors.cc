#include "server/openai/errors.h"

#include <utility>

#include "server/generation/refusal.h"
#include "server/openai/json_writer.h"

namespace nibble::openai {

HttpResponse JsonResponse(std::string body, int status) {
  return {status, std::move(body), "application/json"};
}

HttpResponse ErrorResponse(int status, std::string_view message, std::string_view code) {
  const char* type = status >= 500   ? "server_error"
                     : status == 429 ? "rate_limit_error"
                                     : "invalid_request_error";
  JsonWriter json;
  json.BeginObject().Key("error").BeginObject();
  json.Key("message").String(message).Key("type").String(type);
  json.Key("param").Null().Key("code").StringOrNull(code);
  HttpResponse response = JsonResponse(json.EndObject().EndObject().Take(), status);
  if (status == 401) response.headers.emplace("WWW-Authenticate", "Bearer");
  if (status == 429) response.headers.emplace("Retry-After", "1");
  return response;
}

HttpResponse ErrorResponse(const absl::Status& error) {
  const std::string message(error.message());
  switch (error.code()) {
    case absl::StatusCode::kInvalidArgument: {
      const bool too_long = CauseOf(error) == RefusalCause::kContextLength;
      return ErrorResponse(400, message, too_long ? "context_length_exceeded" : "");
    }
    case absl::StatusCode::kUnimplemented:
      return ErrorResponse(400, message, "unsupported_parameter");
    case absl::StatusCode::kUnauthenticated:
      return ErrorResponse(401, message, "invalid_api_key");
    case absl::StatusCode::kNotFound:
      return ErrorResponse(404, message, "model_not_found");
    case absl::StatusCode::kCancelled:  // Only a reader that had stalled is there to see it.
      return ErrorResponse(408, message);
    case absl::StatusCode::kResourceExhausted:
      return ErrorResponse(429, message);
    case absl::StatusCode::kUnavailable:
      return ErrorResponse(503, message);
    default:
      return ErrorResponse(500, message);
  }
}

}  // namespace nibble::openai
