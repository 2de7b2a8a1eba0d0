#pragma once

#include "server/generation/generator.h"
#include "server/http/service.h"

namespace nibble::anthropic {

// Adds /v1/messages and /v1/messages/count_tokens, with refusals in Anthropic's shape. The
// generator must outlive their server.
void AddRoutes(Generator& generator, HttpService& service);

}  // namespace nibble::anthropic
