#pragma once

#include <string>
#include <string_view>

#include "server/api/errors.h"
#include "server/generation/generator.h"
#include "server/http/service.h"

namespace nibble {

// Turns a body into the JSON of its answer. It runs on a tokenizing thread.
using TextHandler = absl::StatusOr<std::string> (*)(std::string_view body,
                                                    const ServedModel& served);

// A route that needs the tokenizer, but generates nothing. It shares the limits of gRPC's Tokenize.
HttpPostHandler TextRoute(Generator& generator, ErrorShape shape, TextHandler handler);

}  // namespace nibble
