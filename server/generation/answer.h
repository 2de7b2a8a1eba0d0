// What a request gives back, in pieces that any protocol can send.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "backend/step.h"
#include "server/generation/served_model.h"

namespace nibble {

struct Usage {
  int prompt_tokens = 0;
  int cached_tokens = 0;
  int generated_tokens = 0;
};

// Each counts from the request's arrival.
struct Timings {
  double queue_seconds = 0;
  double first_token_seconds = 0;  // 0 if nothing was generated.
  double total_seconds = 0;
};

struct Completion {
  enum class Reason { kEos, kStop, kLength };

  Reason reason = Reason::kEos;
  Usage usage;
  Timings timings;
  uint64_t seed = 0;
};

struct Delta {
  std::string text;
  std::vector<TokenId> token_ids;
  std::vector<ScoredToken> logprobs;  // One for each of token_ids, if the request asked.
  std::vector<ScoredToken> prompt_logprobs;
  std::optional<Completion> completion;  // Set in the last delta.
};

// The part of an answer that its reader has not taken yet. What is added merges into as few deltas
// as kMaxDeltaBytes allows. Not thread-safe.
class Backlog {
 public:
  explicit Backlog(const ServedModel& model) : model_(model) {}

  void AddPromptScore(ScoredToken score);
  // `text` is what the token released, and stays in one delta with it.
  void AddToken(ScoredToken token, bool scored, std::string_view text);
  void AddCompletion(const Completion& completion, std::string_view last_text);

  std::optional<Delta> Take();
  void Clear();

  // No less than the deltas take as Protocol Buffers.
  int64_t bytes() const { return bytes_; }

 private:
  struct Entry {
    Delta delta;
    int64_t bytes = 0;
  };

  int64_t ScoreBytes(const ScoredToken& score) const;
  // The delta that takes this many more bytes.
  Delta& Extend(int64_t bytes);

  const ServedModel& model_;
  std::deque<Entry> entries_;
  int64_t bytes_ = 0;
};

}  // namespace nibble
