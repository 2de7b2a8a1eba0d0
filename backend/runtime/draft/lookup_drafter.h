#pragma once

#include <memory>

#include "backend/runtime/draft/drafter.h"

namespace nibble {

inline DrafterNeeds LookupNeeds() { return {.guesses = true}; }

// Drafts by copying from the sequence's own prompt and answer, as LookupParams defines it.
std::unique_ptr<Drafter> MakeLookupDrafter();

}  // namespace nibble
