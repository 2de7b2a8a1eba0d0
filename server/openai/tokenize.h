// The handlers of /tokenize and /detokenize, whose fields are vLLM's.
#pragma once

#include <string>
#include <string_view>

#include "base/status.h"
#include "server/generation/served_model.h"

namespace nibble::openai {

absl::StatusOr<std::string> Tokenize(std::string_view body, const ServedModel& served);
absl::StatusOr<std::string> Detokenize(std::string_view body, const ServedModel& served);

}  // namespace nibble::openai
