// The ids and seeds that the server makes up. Thread-safe.
#pragma once

#include <cstdint>
#include <string>

namespace nibble {

uint64_t RandomBits();

// Nine letters and digits, since Mistral's templates refuse any other id when it is sent back.
std::string NewCallId();

// The seed of a request's choice. Choice 0 has the request's own.
uint64_t SeedOfChoice(uint64_t seed, int index);

}  // namespace nibble
