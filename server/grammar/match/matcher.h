#pragma once

#include <memory>
#include <string_view>

#include "server/grammar/constraint.h"
#include "server/grammar/match/program.h"
#include "server/grammar/match/text_mask.h"
#include "server/grammar/match/vocabulary.h"

namespace nibble::grammar {

// Every argument must outlive the result. `salt` is for the cache of masks.
std::unique_ptr<Matcher> NewProgramMatcher(const Program& program, const Vocabulary& vocabulary,
                                           const TextMaskCache& masks, std::string_view salt);

}  // namespace nibble::grammar
