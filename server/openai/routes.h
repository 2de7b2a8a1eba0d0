#pragma once

#include "server/generation/generator.h"
#include "server/guard/guard.h"
#include "server/http/service.h"
#include "server/openai/response_store.h"

namespace nibble::openai {

// OpenAI's routes and vLLM's for tokens, with refusals in OpenAI's shape. The arguments must
// outlive their server. Of the routes that are added later, only those under /v1 need a key.
HttpService MakeService(Generator& generator, const Guard& guard, ResponseStore& store);

}  // namespace nibble::openai
