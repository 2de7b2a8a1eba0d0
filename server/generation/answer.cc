#include "server/generation/answer.h"

#include <utility>

#include "server/generation/limits.h"

namespace nibble {
namespace {

// With their tags and lengths.
constexpr int64_t kTokenIdBytes = 5;
constexpr int64_t kScoreBytes = 18;  // Without its piece.
constexpr int64_t kCallBytes = 24;   // Without its strings.

}  // namespace

int64_t BytesInMemory(const std::vector<ScoredToken>& tokens) {
  size_t bytes = tokens.size() * sizeof(ScoredToken);
  for (const ScoredToken& token : tokens) bytes += token.top.size() * sizeof(TokenScore);
  return static_cast<int64_t>(bytes);
}

void Backlog::AddPromptScore(ScoredToken score) {
  Delta& delta = Extend(0, ScoreBytes(score), {});
  delta.prompt_logprobs.push_back(std::move(score));
}

void Backlog::AddToken(int choice, ScoredToken token, bool scored, ReleasedParts parts) {
  Delta& delta = Extend(choice, kTokenIdBytes + (scored ? ScoreBytes(token) : 0), std::move(parts));
  delta.token_ids.push_back(token.token);
  if (scored) delta.logprobs.push_back(std::move(token));
}

void Backlog::AddCompletion(int choice, const Completion& completion, ReleasedParts last_parts) {
  Extend(choice, 0, std::move(last_parts)).completion = completion;
}

std::optional<Delta> Backlog::Take() {
  if (entries_.empty()) return std::nullopt;
  std::optional<Delta> delta = std::move(entries_.front().delta);
  bytes_ -= entries_.front().bytes;
  entries_.pop_front();
  if (taken_++ == 0) delta->prompt_ids = std::move(prompt_ids_);
  return delta;
}

void Backlog::Clear() {
  taken_ += std::ssize(entries_);
  entries_.clear();
  bytes_ = 0;
}

int64_t Backlog::ScoreBytes(const ScoredToken& score) const {
  int64_t bytes = kScoreBytes + std::ssize(model_->Piece(score.token));
  for (const TokenScore& other : score.top) {
    bytes += kScoreBytes + std::ssize(model_->Piece(other.token));
  }
  return bytes;
}

Delta& Backlog::Extend(int choice, int64_t bytes, ReleasedParts parts) {
  bytes += std::ssize(parts.text) + std::ssize(parts.reasoning);
  for (const ToolCall& call : parts.tool_calls) {
    bytes += kCallBytes + std::ssize(call.id) + std::ssize(call.name) + std::ssize(call.arguments);
  }
  for (const ToolCallPiece& piece : parts.call_pieces) {
    bytes +=
        kCallBytes + std::ssize(piece.id) + std::ssize(piece.name) + std::ssize(piece.arguments);
  }
  for (const ScoredToken& score : parts.text_scores) bytes += ScoreBytes(score);
  int64_t& last = last_entry_[choice];
  if (last < taken_ || entries_[last - taken_].bytes + bytes > kMaxDeltaBytes) {
    last = taken_ + std::ssize(entries_);
    entries_.emplace_back().delta.index = choice;
  }
  Entry& entry = entries_[last - taken_];
  entry.bytes += bytes;
  bytes_ += bytes;
  entry.delta.text += parts.text;
  entry.delta.reasoning += parts.reasoning;
  for (ToolCall& call : parts.tool_calls) entry.delta.tool_calls.push_back(std::move(call));
  for (ToolCallPiece& piece : parts.call_pieces)
    AddPiece(std::move(piece), entry.delta.call_pieces);
  for (ScoredToken& score : parts.text_scores) entry.delta.logprobs.push_back(std::move(score));
  return entry.delta;
}

}  // namespace nibble
