#pragma once

#include "server/generation/generator.h"
#include "server/guard/guard.h"
#include "server/http/service.h"

namespace nibble::openai {

// The routes under /v1, with refusals in OpenAI's shape. The generator and the guard must outlive
// their server. Other routes need no key.
HttpService MakeService(Generator& generator, const Guard& guard);

}  // namespace nibble::openai
