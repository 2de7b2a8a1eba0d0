// The values that pass between the scheduler and a back end: a step's plan and its result.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "backend/image.h"
#include "kernels/spec/adapters.h"
#include "kernels/spec/linear.h"
#include "kernels/spec/sampling.h"

namespace nibble {

using TokenId = int32_t;

// Stands for the token that the row's slot sampled last, which the host may not have seen yet.
inline constexpr TokenId kLastSampled = -1;

// Gives a batch slot to a sequence, when it is admitted and again after a preemption. A slot holds
// a running sequence's sampler state on the device.
struct SlotReset {
  int slot = 0;
  SamplingSettings sampling;
  std::vector<std::pair<TokenId, float>> logit_bias;
  // None of these is sampled at a position below `first_stop_position`.
  std::vector<TokenId> stop_tokens;
  int first_stop_position = 0;
  // The tokens that the penalties count. Both may be left empty if there are no penalties.
  std::vector<TokenId> prompt, output;
  // The first list is never sampled, and the second is not sampled at `first_output_position`.
  std::vector<TokenId> banned_tokens, banned_first_tokens;
  int first_output_position = 0;
};

// What a row does with the state of the recurrent layers. Each table is empty, or has
// Capacity::state_pages pages. No page that one row writes is in another table of the step.
struct RowState {
  std::vector<int32_t> pages;  // These pages get the state after the row's tokens.
  // The state before the row's tokens. If this is empty, that state is in `pages`, or is all zeros
  // at position 0.
  std::vector<int32_t> from;
  // These pages get the state after the first `snapshot_tokens` tokens, whose position is a
  // multiple of Capacity::state_chunk.
  std::vector<int32_t> snapshot;
  int snapshot_tokens = 0;
  // If true, the state in `pages` has already absorbed the row's one token, and stays as it is.
  // `from` and `snapshot` are then empty.
  bool repeats = false;
};

// A row is the consecutive tokens of one sequence in a step: a chunk of a prompt, or a decoded
// token and the drafts that follow it.
struct StepRow {
  int slot = 0;
  // The position of tokens[0]. The cache holds every earlier position that it attends to.
  int position = 0;
  // Tokens from this position on were generated. A row of one such token takes the decode attention
  // kernel, and with Capacity::deterministic so does a row of several.
  int prompt_length = 0;
  int adapter = kNoAdapter;
  std::vector<TokenId> tokens;  // Only a row of one token may hold kLastSampled.
  // A page table for each of Capacity::groups. It runs from the page of the first position that
  // tokens[0] attends to, through the page of the position before latest_end().
  std::vector<std::vector<int32_t>> page_tables;
  RowState state;  // Empty without recurrent layers.

  // Known tokens to score: targets[i] is the one that follows tokens[first_scored + i].
  int first_scored = 0;
  std::vector<TokenId> targets;
  bool sample = false;        // Whether to sample the token that follows the row.
  bool score_sample = false;  // Whether to return that token's log-probability.
  int top_logprobs = 0;       // Alternatives at each scored position.
  bool masked = false;        // The sample needs a mask, which Backend::Sample brings.

  // The drafter guesses this many tokens after tokens[0], and the step verifies them: it samples at
  // each of their positions too, and keeps a sample only if every draft before it was right. The
  // row's one token is the last that its slot sampled, whether or not it is named kLastSampled.
  int drafts = 0;
  // The drafts of the slot's previous row, if the host has not seen that row's result. The row then
  // begins after `position` by as many as were accepted, which only the device knows.
  int slack = 0;
  // The known token that follows a row which does not sample, for the drafter's cache.
  TokenId next_token = 0;

  // The images that it has tokens of, in order. They lie in the prompt, and their embeddings
  // replace those of `tokens`.
  std::vector<RowImage> images;
  // What the images that end before the row add to a position in the cache, to make it one of RoPE.
  int rope_offset = 0;

  // The position after the row, if every draft in flight is accepted.
  int latest_end() const { return position + slack + static_cast<int>(tokens.size()) + drafts; }
};

// Rows of SampleBuffers::masks, in host memory: the mask of a row's first sample, and then of the
// sample after each of its first few drafts. No position without a mask is sampled. So if this is
// empty, its row samples nothing after all.
using RowMask = std::span<const uint32_t>;

struct StepPlan {
  std::vector<SlotReset> resets;  // Applied first.
  // At least one unless there is a `tower`, in any order. No two share a slot. If any has drafts,
  // the step *verifies*. Then:
  //
  // - every row has one generated token, samples, scores no targets, and has neither
  //   RowState::snapshot nor RowState::repeats;
  // - the rows and their most drafts are within Capacity::MostDrafts;
  // - a recurrent state takes a token only if the sample after it is kept. So RowState::pages gets
  //   the state before the row if its mask is empty.
  std::vector<StepRow> rows;
  std::optional<TowerPiece> tower;
};

struct ScoredToken {
  TokenId token = 0;
  float logprob = 0;  // It is 0 unless the token was scored.
  std::vector<TokenScore> top;
};

struct RowResult {
  std::vector<ScoredToken> targets;  // One for each of StepRow::targets.
  // One if StepRow::sample, unless its mask was empty, and one more for each accepted draft.
  std::vector<ScoredToken> sampled;
  // Whether a logit that the row sampled from or scored was NaN or infinite. Both lists are then
  // empty.
  bool non_finite_logits = false;
  // Whether a draft would have been accepted. A drafter that costs next to nothing sets this for
  // the rows of a step that only decodes and has no drafts.
  std::optional<bool> guessed;
};

// The drafts of each masked row of a step, in order. A draft may be any number, negative too.
using MaskedDrafts = std::vector<std::vector<TokenId>>;

struct StepResult {
  std::vector<RowResult> rows;  // In the order of the plan.
  LinearPath path = LinearPath::kGemv;
};

}  // namespace nibble
