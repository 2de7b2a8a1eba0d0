#include "server/generation/text_scores.h"

#include <algorithm>
#include <utility>

namespace nibble {

void TextScores::AddInput(size_t bytes) {
  if (bytes == 0) return;
  const ByteRange source{input_bytes_, input_bytes_ + bytes};
  for (ScoredToken& token : unplaced_) placed_.push_back({std::move(token), source});
  unplaced_.clear();
  input_bytes_ = source.end;
}

void TextScores::AddText(std::span<const ByteRange> sources) {
  unreleased_.insert(unreleased_.end(), sources.begin(), sources.end());
}

std::vector<ScoredToken> TextScores::Release(size_t bytes) {
  std::vector<ScoredToken> scores;
  while (bytes > 0) {
    ByteRange& text = unreleased_.front();
    const size_t end = std::min(text.end, text.begin + bytes);
    for (; !placed_.empty() && placed_.front().source.begin < end; placed_.pop_front()) {
      if (placed_.front().source.end > text.begin)
        scores.push_back(std::move(placed_.front().token));
    }
    bytes -= end - text.begin;
    text.begin = end;
    if (text.begin == text.end) unreleased_.pop_front();
  }
  return scores;
}

}  // namespace nibble
