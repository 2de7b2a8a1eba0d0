#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "server/api/errors.h"
#include "server/api/exchange.h"
#include "server/generation/generator.h"
#include "server/http/service.h"

namespace nibble {

// Above gRPC's limit, since JSON takes about four times the bytes.
inline constexpr int64_t kMaxWholeAnswerBytes = 16 << 20;

using ExchangeParser =
    std::function<absl::StatusOr<Exchange>(std::string_view body, const Caller& caller)>;

// A route whose calls parse a body and start its generations, which destroying the call cancels.
HttpPostHandler GenerationRoute(Generator& generator, ErrorShape shape, ExchangeParser parse);

}  // namespace nibble
