#include "server/generation/answer.h"

#include <utility>

#include "server/generation/limits.h"

namespace nibble {
namespace {

// With their tags and lengths.
constexpr int64_t kTokenIdBytes = 5;
constexpr int64_t kScoreBytes = 18;  // Without its piece.

}  // namespace

void Backlog::AddPromptScore(ScoredToken score) {
  Delta& delta = Extend(ScoreBytes(score));
  delta.prompt_logprobs.push_back(std::move(score));
}

void Backlog::AddToken(ScoredToken token, bool scored, std::string_view text) {
  Delta& delta = Extend(kTokenIdBytes + std::ssize(text) + (scored ? ScoreBytes(token) : 0));
  delta.text += text;
  delta.token_ids.push_back(token.token);
  if (scored) delta.logprobs.push_back(std::move(token));
}

void Backlog::AddCompletion(const Completion& completion, std::string_view last_text) {
  Delta& delta = Extend(std::ssize(last_text));
  delta.text += last_text;
  delta.completion = completion;
}

std::optional<Delta> Backlog::Take() {
  if (entries_.empty()) return std::nullopt;
  Entry entry = std::move(entries_.front());
  entries_.pop_front();
  bytes_ -= entry.bytes;
  return std::move(entry.delta);
}

void Backlog::Clear() {
  entries_.clear();
  bytes_ = 0;
}

int64_t Backlog::ScoreBytes(const ScoredToken& score) const {
  int64_t bytes = kScoreBytes + std::ssize(model_.Piece(score.token));
  for (const TokenScore& other : score.top) {
    bytes += kScoreBytes + std::ssize(model_.Piece(other.token));
  }
  return bytes;
}

Delta& Backlog::Extend(int64_t bytes) {
  if (entries_.empty() || entries_.back().bytes + bytes > kMaxDeltaBytes) entries_.emplace_back();
  entries_.back().bytes += bytes;
  bytes_ += bytes;
  return entries_.back().delta;
}

}  // namespace nibble
