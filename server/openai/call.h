#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "server/generation/generator.h"
#include "server/http/service.h"
#include "server/openai/request.h"

namespace nibble::openai {

// Above gRPC's limit, since JSON takes about four times the bytes.
inline constexpr int64_t kMaxWholeAnswerBytes = 16 << 20;

// Parses a body and starts its generations, which destroying the call cancels.
std::unique_ptr<HttpCall> StartCall(Generator& generator, Route route, std::string_view body,
                                    const Caller& caller, const HttpCall::Wake& wake);

}  // namespace nibble::openai
