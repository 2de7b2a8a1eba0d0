// The memory that a request holds while it is in flight. Its size on the wire does not bound that:
// an empty message takes two bytes there, and about two hundred once it is parsed.
#pragma once

#include <cstdint>

#include "server/generation/request.h"

namespace nibble {

// The memory of a parsed request that took `wire_bytes`: its text, and the items of its lists.
int64_t ParsedBytes(const GenerationRequest& request, int64_t wire_bytes);

// The most memory that a request of `parsed_bytes` holds at any time, before or after its text is
// replaced by tokens. A request is charged before it is tokenized, so this assumes a token for each
// byte.
int64_t PeakBytes(int64_t parsed_bytes, int max_context);

}  // namespace nibble
