// What the errors of all HTTP APIs have in common. Each API gives them its own shape.
#pragma once

#include <string>

#include "base/status.h"
#include "server/http/service.h"

namespace nibble {

struct ApiError {
  // RESOURCE_EXHAUSTED is taken for a full queue.
  static ApiError From(const absl::Status& error);
  // For a request that was accepted. An answer that is too large in itself gets 413, because trying
  // again would not help.
  static ApiError OfAnswer(const absl::Status& error);

  int status = 500;
  std::string message;
  std::string code;  // OpenAI's word for the cause, by which clients tell some errors apart.
};

// Gives the JSON of an error.
using ErrorShape = std::string (*)(const ApiError& error);

HttpResponse JsonResponse(std::string body, int status = 200);
HttpResponse ErrorResponse(ErrorShape shape, const ApiError& error);

}  // namespace nibble
