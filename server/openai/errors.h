#pragma once

#include <string>

#include "server/api/errors.h"

namespace nibble::openai {

// OpenAI's ErrorShape.
std::string ErrorJson(const ApiError& error);

}  // namespace nibble::openai
