// A request as the scheduler sees it, and what comes back: tokens, and no text.
#pragma once

#include <chrono>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "backend/backend.h"
#include "backend/step.h"
#include "base/status.h"
#include "server/scheduler/prefix_key.h"

namespace nibble {

class Constraint;

// Chosen by the caller, and never used twice.
using RequestId = uint64_t;
using SteadyTime = std::chrono::steady_clock::time_point;

struct TokenRequest {
  RequestId id = 0;
  std::vector<TokenId> prompt;
  std::vector<PromptImage> images;  // In order.
  // From MakePrefixKeys. If empty, the request neither reads nor fills the prefix cache.
  std::vector<PrefixKey> prefix_keys;
  int adapter = kNoAdapter;
  int priority = 0;  // Lower runs first, and is preempted last.

  SamplingSettings sampling;                          // The caller checks its ranges.
  std::vector<std::pair<TokenId, float>> logit_bias;  // No token twice.
  // Set if its seed must repeat its answer on an idle server, although drafts would change the
  // rounding. While it runs alone, measured times then choose no drafts for it.
  bool repeats_alone = false;

  // The first list is never sampled, and the second does not begin the output. They give way where
  // a constraint allows nothing else.
  std::vector<TokenId> banned_tokens, banned_first_tokens;

  // Cut so that prompt and output fit the context. 0 only runs, and perhaps scores, the prompt.
  int max_tokens = std::numeric_limits<int>::max();
  int min_tokens = 0;  // Until then, none of eos_tokens and stop_tokens can be sampled.
  std::vector<TokenId> eos_tokens;
  std::vector<TokenId> stop_tokens;
  bool ignore_eos = false;  // The eos_tokens end nothing, unless they are stop_tokens too.

  bool logprobs = false;
  bool prompt_logprobs = false;
  int top_logprobs = 0;

  // Null for none. It decides when EOS may come, so it goes with neither min_tokens nor ignore_eos.
  std::shared_ptr<const Constraint> constraint;
};

// INVALID_ARGUMENT if the request could never run, or would make a step fail for everyone: an empty
// prompt, one that fits neither context nor cache, a token out of range, too many alternatives.
absl::Status CheckRequest(const TokenRequest& request, const Capacity& capacity,
                          int vocabulary_size);

enum class FinishReason {
  kEos,
  kStopToken,
  kLength,   // max_tokens, or the context is full.
  kAborted,  // The engine has stopped, or the request has a RequestUpdate::failure.
};

// The results of one step for one request. A step without results for it gives no update.
struct RequestUpdate {
  RequestId id = 0;
  // Over all updates, one for each prompt token after the first: in order, and each once.
  std::vector<ScoredToken> prompt_scores;
  // Newly generated, up to and with the one that ends the text: one, and one more for each accepted
  // draft.
  std::vector<ScoredToken> tokens;
  std::optional<FinishReason> finish;  // Set in the last update.
  // With kAborted, why this request alone failed: its constraint's error, or INTERNAL for logits
  // that are not finite. It is OK if the whole engine stopped.
  absl::Status failure;

  // The same in each of a request's updates, unless it is aborted before it ever ran.
  int cached_tokens = 0;    // Of the prompt, found in the prefix cache at first admission.
  SteadyTime scheduled_at;  // When its first step was planned.
};

// How busy the scheduler is now.
struct SchedulerLoad {
  int running = 0;         // Requests that hold a slot, paused ones included.
  int waiting = 0;         // All others, preempted ones included.
  double cache_usage = 0;  // 0 to 1. Pages that can be evicted count as free.
};

// Totals since the start.
struct SchedulerCounts {
  int64_t prompt_tokens = 0;  // Of admitted requests, each once. Includes the cached ones.
  int64_t cached_tokens = 0;
  int64_t generated_tokens = 0;
  int64_t drafted_rows = 0;  // Rows that verified drafts.
  int64_t draft_tokens = 0;  // Their drafts, accepted or not.
  int64_t preemptions = 0;
  int64_t dropped_rows = 0;         // Computed for a request that had ended or left by then.
  int64_t late_masks = 0;           // Each made its row repeat a position.
  int64_t snapshots = 0;            // Of recurrent states.
  int64_t non_finite_requests = 0;  // Requests that failed for a NaN or infinite logit.
  int64_t encoded_images = 0;
};

}  // namespace nibble
