// A drafter guesses the next few tokens of each sequence, so that one step can verify them all. It
// can change only how many tokens a step yields, never which. docs/speculation.md has the design.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/runtime/blocks/block.h"
#include "backend/runtime/cache/kv_cache.h"

namespace nibble {

// The limits of a drafter's own layers, which run only in steps that verify, and without adapters.
inline Limits DrafterLimits(Limits limits) {
  limits.max_batch_tokens = limits.draft_positions;
  limits.adapters = 0;
  return limits;
}

// What a drafter asks of the steps.
struct DrafterNeeds {
  // It reads the target's residual stream after each of these numbers of layers, for every token.
  std::vector<int> taps;
  // Whether it reads the residual stream after the last layer, for every token.
  bool last_residual = false;
  // The DraftRound::passes of a row whose first token is at position p are at p - 1, and then each
  // this much further, which is 0 or 1.
  int pass_advance = 1;
  // Whether it costs so little that Draft also runs in steps of width 1, for DraftRound::guesses.
  bool guesses = false;
};

// The start of a step that only decodes. The spans are device memory, apart from `passes`.
struct DraftRound {
  // The step's own pass, which has not run yet: `rows` rows of `width` tokens, with the positions
  // and tables of the token that each slot sampled last, and of its drafts. Its caches are those of
  // the target's layers, and then those of the drafter's. Its residual and scratch are free for
  // use.
  const Pass& step;
  // [rows][width]. It is step.ids. Each row's first is its token, and the drafter writes the
  // others. Those of padding may be left as they are. kNonFiniteLogits is a valid draft, and is
  // rejected.
  std::span<int32_t> ids;
  std::span<const int32_t> slots;  // [rows]; 0 for a padding row

  // [width - 1]. Pass j has one token of each row, which is ids[row][j], and is meant to
  // make ids[row][j + 1]. Pass 0 appends nothing to a cache.
  std::span<const Pass> passes;
  // [width - 1][rows]: how to sample those, with the noise that the target will use. They go with
  // `states`, and with `ids` as SampleBuffers::drafts.
  std::span<const SampleRow> samples;
  std::span<const TokenState> states;
  int sampleable;
  std::span<float> logits;  // Room for [rows][width][the target's vocabulary].

  std::span<int32_t> guesses;  // [rows], for DrafterNeeds::guesses
};

// The end of any step, once its samples are accepted. The spans are device memory.
struct StepOutcome {
  // The step's pass, with its caches as in DraftRound. It has tokens that were rejected too, whose
  // positions a later step writes again. Its residual is the last layer's if the drafter needs
  // that, and no id of it stands for a recent token. The drafter may overwrite the scratch, but not
  // the residual.
  const Pass& step;
  std::span<const Bf16> taps;  // [tokens][taps][hidden_size]
  // The token after each of the step's, as EmbeddingBuffers::ids and EmbeddingBuffers::recent.
  std::span<const int32_t> next_ids, next_recent;
  // For each row that samples, its slot, and the token that comes before the slot's next one, or -1
  // if the row was skipped. They suit CopyRowsBuffers, and are empty if no row samples.
  std::span<const int32_t> slots, last_tokens;
};

// Both calls only enqueue kernels, under the rules of Block::Run. A step with masks calls Absorb
// twice, first with every row skipped.
class Drafter {
 public:
  virtual ~Drafter() = default;

  virtual const DrafterNeeds& needs() const = 0;
  // Called before the first step, and whenever the cache is replaced.
  virtual absl::Status UseCache(Device& /*device*/, const KvCache& /*cache*/) {
    return absl::OkStatus();
  }
  virtual absl::Status Draft(const DraftRound& round) = 0;
  virtual absl::Status Absorb(const StepOutcome& outcome) = 0;
};

}  // namespace nibble
