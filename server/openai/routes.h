#pragma once

#include "server/generation/generator.h"
#include "server/http/site.h"

namespace nibble::openai {

// The routes under /v1, with refusals in OpenAI's shape. The generator must outlive their server.
HttpSite MakeSite(Generator& generator);

}  // namespace nibble::openai
