#pragma once

#include <string>
#include <string_view>

#include "base/status.h"
#include "server/http/service.h"

namespace nibble::openai {

HttpResponse JsonResponse(std::string body, int status = 200);

// In OpenAI's shape. Clients tell some errors apart by `code`.
HttpResponse ErrorResponse(int status, std::string_view message, std::string_view code = "");
// RESOURCE_EXHAUSTED is taken for a full queue.
HttpResponse ErrorResponse(const absl::Status& error);

}  // namespace nibble::openai
