// What a request gives back, in pieces that any protocol can send.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "backend/step.h"
#include "server/generation/served_model.h"
#include "server/metrics/endings.h"
#include "server/parse/answer_parser.h"
#include "server/template/conversation.h"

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

// How one choice ended. Its usage has the prompt, which all choices share, and its own tokens.
struct Completion {
  using Reason = Ending;

  Reason reason = Reason::kEos;
  Usage usage;
  Timings timings;
  uint64_t seed = 0;
};

// A piece of one choice. The deltas of several choices interleave.
struct Delta {
  int index = 0;  // Of the choice, below the request's `n`.
  std::string text;
  std::string reasoning;
  std::vector<ToolCall> tool_calls;  // Each is whole, and has an id.
  std::vector<TokenId> token_ids;
  std::vector<ScoredToken> logprobs;  // One for each of token_ids, if the request asked.
  // The prompt is told once, as part of choice 0 and before any choice's tokens. With `echo` the
  // first delta has all its ids. The scores are those of each token after the first.
  std::vector<TokenId> prompt_ids;
  std::vector<ScoredToken> prompt_logprobs;
  std::optional<Completion> completion;  // Set in each choice's last delta.
};

// The part of an answer that its reader has not taken yet. What is added to a choice merges into as
// few deltas as kMaxDeltaBytes allows. Not thread-safe.
class Backlog {
 public:
  Backlog(const ServedModel& model, int choices) : model_(model), last_entry_(choices, -1) {}

  void AddPromptScore(ScoredToken score);
  // `parts` are what the token released, and stay in one delta with it.
  void AddToken(int choice, ScoredToken token, bool scored, AnswerParts parts);
  void AddCompletion(int choice, const Completion& completion, AnswerParts last_parts);
  // Makes no delta of its own, since the request may yet be refused.
  void SetPromptIds(std::vector<TokenId> ids) { prompt_ids_ = std::move(ids); }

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
  // The choice's delta that takes `parts` and this many more bytes.
  Delta& Extend(int choice, int64_t bytes, AnswerParts parts);

  const ServedModel& model_;
  std::deque<Entry> entries_;
  // Entries are numbered from the request's first. Those below `taken_` are gone.
  int64_t taken_ = 0;
  std::vector<int64_t> last_entry_;  // By choice.
  std::vector<TokenId> prompt_ids_;
  int64_t bytes_ = 0;
};

}  // namespace nibble
