// Choosing and scoring tokens from fp32 logits. All spans are device memory.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>

#include "base/math.h"
#include "kernels/spec/validated.h"

namespace nibble {

// The settings apply in this order: mask, bias, penalties, temperature, top_k, top_p, min_p. A
// token that ties with the last one kept is kept too, and so is the best token always.
struct SamplingSettings {
  float temperature = 0;  // Below kMinTemperature it is greedy, and the lower id wins ties.
  int32_t top_k = 0;      // 0 keeps every token.
  float top_p = 1;        // Keeps the fewest best tokens that hold this share of what top_k kept.
  float min_p = 0;        // Drops tokens less likely than this times the best.
  float repetition_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  uint64_t seed = 0;

  // Whether the sampler needs to know the tokens of the prompt and the output.
  bool has_penalties() const {
    return repetition_penalty != 1 || presence_penalty != 0 || frequency_penalty != 0;
  }
};

inline constexpr float kMinTemperature = 1e-6f;
// The most drafts that a step verifies for one sequence.
inline constexpr int kMaxDrafts = 15;

// What a batch slot's sequence has recorded about one token of the vocabulary.
struct alignas(8) TokenState {
  static constexpr uint32_t kInPrompt = 1u << 31;
  // These mark the tokens that SampleRow::banned_marks may rule out: stop tokens before min_tokens,
  // tokens that are never sampled, and tokens that may not begin an answer.
  static constexpr uint32_t kStop = 1u << 30, kBanned = 1u << 29, kBannedFirst = 1u << 28;
  static constexpr uint32_t kCountMask = kBannedFirst - 1;

  float bias;
  uint32_t marks;  // The flags, and in the low bits how often the token was generated.
};

struct SampleRow {
  SamplingSettings settings;
  int32_t slot;           // The sequence's batch slot, or -1 to skip the row.
  int32_t position;       // The position of the token to be sampled.
  int32_t use_state;      // If 0, the slot's states are neither read nor counted in.
  uint32_t banned_marks;  // A token with any of these flags cannot be sampled. Needs use_state.
  int32_t mask = -1;      // Its row of SampleBuffers::masks, or -1 for none.
  // The penalties also count the drafts before this position, which are these of
  // SampleBuffers::drafts.
  int32_t first_draft = 0, drafts = 0;
  // The first position at which kStop bans nothing, for the kernel that moves a row (PlaceRows).
  int32_t first_stop_position = 0;
};

// A token's state as a row sees it, with the row's own drafts counted.
NIBBLE_HD TokenState WithDrafts(TokenState state, int token, const int32_t* drafts, int count) {
  for (int i = 0; i < count; ++i) state.marks += drafts[i] == token;
  return state;
}

// A mask has a bit for each token of the vocabulary, which is set if the token may be sampled.
NIBBLE_HD constexpr int MaskWords(int vocabulary) { return CeilDiv(vocabulary, 32); }
NIBBLE_HD bool MaskAllows(const uint32_t* mask, int token) {
  return mask[token / 32] >> token % 32 & 1;
}

NIBBLE_HD bool IsFinite(float value) { return fabsf(value) < INFINITY; }

// Limits a logit to a range in which the difference of two cannot overflow.
inline constexpr float kLargestLogit = 1e30f;
NIBBLE_HD float ClampLogit(float logit) {
  return fminf(fmaxf(logit, -kLargestLogit), kLargestLogit);
}

// Clamps a finite logit, and turns NaN and both infinities into plus infinity. The maximum of a row
// is then infinite exactly if the row has such a value, so detection needs no pass of its own.
NIBBLE_HD float ScreenLogit(float logit) { return IsFinite(logit) ? ClampLogit(logit) : INFINITY; }

// Applies bias and penalties to a finite logit. A banned token gets minus infinity.
NIBBLE_HD float AdjustLogit(float logit, TokenState state, const SampleRow& row) {
  if (state.marks & row.banned_marks) return -INFINITY;
  const SamplingSettings& settings = row.settings;
  const uint32_t count = state.marks & TokenState::kCountMask;
  logit += state.bias;
  if (count > 0 || (state.marks & TokenState::kInPrompt)) {
    logit = logit > 0 ? logit / settings.repetition_penalty : logit * settings.repetition_penalty;
  }
  if (count > 0) {
    logit -= fmaf(static_cast<float>(count), settings.frequency_penalty, settings.presence_penalty);
  }
  return ClampLogit(logit);
}

// Sampling is Gumbel-max: it takes the kept token with the highest (logit - best) / temperature +
// GumbelNoise. The noise is a pure function of the seed, the position and the token.
NIBBLE_HD uint64_t NoiseKey(const SampleRow& row) {
  return RandomWord(Mix(row.settings.seed), row.position);
}
// A uniform number in (0, 1): the probability that Gumbel noise exceeds this token's. Drawing the
// tail keeps full precision for the large noise that lets a rare token win. The noise is at most
// -log(tail).
NIBBLE_HD float NoiseTail(uint64_t key, int token) {
  const auto word = static_cast<uint32_t>(RandomWord(key, token) >> 32);
  const float tail = (static_cast<float>(word) + 0.5f) * 0x1p-32f;
  return tail < 1 ? tail : 1 - 0x1p-24f;
}
NIBBLE_HD float GumbelNoise(uint64_t key, int token) {
  return -logf(-log1pf(-NoiseTail(key, token)));
}

inline constexpr int32_t kNonFiniteLogits = -1;

// Samples a token for each row, and changes nothing else: AcceptParams gives it to the slot. If any
// sampleable logit of a row is not finite, even a masked or banned one, the token is
// kNonFiniteLogits.
struct SampleParams {
  using Buffers = struct SampleBuffers;
  static constexpr char kName[] = "sample";

  int rows;
  int vocabulary;
  int sampleable;  // Ids from here on are padding, and are never sampled.
  int slots;
  int token_pitch = 1;  // A row's token goes to tokens[row * token_pitch].

  absl::Status Validate() const;
  size_t output_elements() const;  // It counts up to the last row's token.
};
using SampleSpec = Validated<SampleParams>;
struct SampleBuffers {
  std::span<const float> logits;  // [rows][vocabulary]
  std::span<const SampleRow> rows;
  std::span<const TokenState> states;  // [slots][vocabulary]; empty with `token_ids`
  std::span<int32_t> tokens;           // A skipped row's entry is left as it is.
  // [any number][MaskWords(vocabulary)]. Each leaves its row a sampleable token that is not banned.
  std::span<const uint32_t> masks;
  std::span<const int32_t> drafts;  // [any number]
  // [vocabulary], or empty. It is for a drafter's reduced head, whose logit i is that of token
  // token_ids[i]. That id then picks the noise and is the result, and rows use no state or mask.
  std::span<const int32_t> token_ids;

  absl::Status Check(const SampleParams& params) const;
};

inline constexpr int kMaxTopLogprobs = 20;

struct TokenScore {
  int32_t token;
  float logprob;
};

struct PositionScores {
  float logprob;                    // The log-probability of tokens[row].
  TokenScore top[kMaxTopLogprobs];  // Best first, ties to the lower id.
};

// The log-softmax over each whole row of logits, at the row's token and at its best ones. If any
// logit of a row is not finite, its logprob is NaN, and its token may be kNonFiniteLogits.
struct ScoreParams {
  using Buffers = struct ScoreBuffers;
  static constexpr char kName[] = "score";

  int rows;
  int vocabulary;

  absl::Status Validate() const;
  size_t output_elements() const;
};
using ScoreSpec = Validated<ScoreParams>;
struct ScoreBuffers {
  std::span<const float> logits;        // [rows][vocabulary]
  std::span<const int32_t> tokens;      // [rows]
  std::span<const int32_t> top_counts;  // [rows]: at most the vocabulary; -1 skips the row
  std::span<PositionScores> scores;     // [rows]

  absl::Status Check(const ScoreParams& params) const;
};

}  // namespace nibble
