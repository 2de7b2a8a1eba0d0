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
#include "server/parse/answer_form.h"
#include "server/parse/conversation.h"

namespace nibble {

struct Usage {
  int prompt_tokens = 0;
  int cached_tokens = 0;
  int generated_tokens = 0;
  int reasoning_tokens = 0;  // Of those, with the markers. Only a Completion counts them.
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
  std::string stop_string;  // The one that ended the text, if any did.
};

// A piece of one choice. The deltas of several choices interleave.
struct Delta {
  int index = 0;  // Of the choice, below the request's `n`.
  std::string text;
  std::string reasoning;
  std::vector<ToolCall> tool_calls;        // Each is whole, and has an id.
  std::vector<ToolCallPiece> call_pieces;  // With `stream_calls`, the same calls as they grow.
  std::vector<TokenId> token_ids;
  // If the request asked, one for each of `token_ids`, or with `logprobs_of_text` for each token of
  // `text`.
  std::vector<ScoredToken> logprobs;
  // The prompt is told once, as part of choice 0 and before any choice's tokens. With `echo` the
  // first delta has all its ids. The scores are those of each token after the first.
  std::vector<TokenId> prompt_ids;
  std::vector<ScoredToken> prompt_logprobs;
  std::optional<Completion> completion;  // Set in each choice's last delta.
};

// The memory that tokens and their scores take. A Backlog counts their size on the wire instead.
int64_t BytesInMemory(const std::vector<ScoredToken>& tokens);

// What one token, or the end of a choice, makes certain.
struct ReleasedParts : AnswerParts {
  std::vector<ScoredToken> text_scores;  // Of the tokens of `text`, with `logprobs_of_text`.
};

// The part of an answer that its reader has not taken yet. What is added to a choice merges into as
// few deltas as kMaxDeltaBytes allows. Not thread-safe.
class Backlog {
 public:
  explicit Backlog(int choices) : last_entry_(choices, -1) {}

  // Call it before anything is added. The model must outlive the backlog.
  void SetModel(const ServedModel& model) { model_ = &model; }

  void AddPromptScore(ScoredToken score);
  // `parts` are what the token released, and stay in one delta with it.
  void AddToken(int choice, ScoredToken token, bool scored, ReleasedParts parts);
  void AddCompletion(int choice, const Completion& completion, ReleasedParts last_parts);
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
  Delta& Extend(int choice, int64_t bytes, ReleasedParts parts);

  const ServedModel* model_ = nullptr;
  std::deque<Entry> entries_;
  // Entries are numbered from the request's first. Those below `taken_` are gone.
  int64_t taken_ = 0;
  std::vector<int64_t> last_entry_;  // By choice.
  std::vector<TokenId> prompt_ids_;
  int64_t bytes_ = 0;
};

}  // namespace nibble
