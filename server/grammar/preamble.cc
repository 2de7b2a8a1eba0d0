#include "server/grammar/preamble.h"

#include <algorithm>
#include <span>
#include <string_view>
#include <utility>

namespace nibble {
namespace {

constexpr std::string_view kLongestGap = "\n\n";

std::vector<TokenMask> ReasoningMasks(std::string_view marker, const Vocabulary& vocabulary) {
  std::vector<TokenMask> masks(marker.size(), vocabulary.EmptyMask());
  std::string text;
  for (int32_t token = 0; token < vocabulary.size(); ++token) {
    const std::string_view piece = vocabulary.tokenizer().Piece(token);
    // Of the control tokens, only those that the marker is made of.
    if (piece.empty() || (vocabulary.TextOf(token).empty() && marker.find(piece) == marker.npos)) {
      continue;
    }
    for (size_t matched = 0; matched < marker.size(); ++matched) {
      text.assign(marker, 0, matched).append(piece, 0, piece.size() - 1);
      if (text.find(marker) == text.npos) Allow(masks[matched], token);
    }
  }
  return masks;
}

}  // namespace

class CompiledPreamble::Follower final : public Matcher {
 public:
  Follower(const CompiledPreamble& preamble, std::unique_ptr<Matcher> value,
           std::unique_ptr<Matcher> escaped)
      : preamble_(preamble), value_(std::move(value)), escaped_(std::move(escaped)) {
    if (preamble.reasoning_end_.empty()) return;
    if (preamble.reasoning_start_.empty()) phase_ = Phase::kReasoning;
    may_reason_ = phase_ == Phase::kChoosing;
  }

  absl::StatusOr<TokenMask> NextMask() override {
    if (!forced_.empty()) {
      TokenMask mask(preamble_.mask_words_);
      Allow(mask, forced_[0]);
      return mask;
    }
    if (phase_ == Phase::kValue) return value_->NextMask();
    if (phase_ == Phase::kReasoning) return preamble_.reasoning_masks_[matched_.size()];

    ASSIGN_OR_RETURN(value_starts_, value_->NextMask());
    TokenMask mask = value_starts_;
    if (may_reason_) Allow(mask, preamble_.reasoning_start_[0]);
    if (escaped_) Allow(mask, preamble_.escape_[0]);
    for (const int32_t token : preamble_.newlines_) {
      if (Piece(token).size() <= newlines_left_) Allow(mask, token);
    }
    return mask;
  }

  absl::Status Accept(int32_t token) override {
    if (!forced_.empty()) {
      forced_ = forced_.subspan(1);
    } else if (phase_ == Phase::kReasoning) {
      Reason(Piece(token));
    } else if (phase_ == Phase::kChoosing) {
      Choose(token);
    }
    return phase_ == Phase::kValue ? value_->Accept(token) : absl::OkStatus();
  }

 private:
  enum class Phase { kChoosing, kReasoning, kValue };

  std::string_view Piece(int32_t token) const { return preamble_.tokenizer_->Piece(token); }

  // A token that could begin several things begins the first of them.
  void Choose(int32_t token) {
    if (MaskAllows(value_starts_.data(), token)) {
      phase_ = Phase::kValue;
    } else if (may_reason_ && token == preamble_.reasoning_start_[0]) {
      phase_ = Phase::kReasoning;
      forced_ = std::span(preamble_.reasoning_start_).subspan(1);
    } else if (escaped_ && token == preamble_.escape_[0]) {
      value_ = std::move(escaped_);
      newlines_left_ = 1;
      forced_ = std::span(preamble_.escape_).subspan(1);
    } else {
      newlines_left_ -= Piece(token).size();
    }
    may_reason_ = false;
  }

  void Reason(std::string_view piece) {
    matched_ += piece;
    while (!preamble_.reasoning_end_.starts_with(matched_)) matched_.erase(0, 1);
    if (matched_ != preamble_.reasoning_end_) return;
    phase_ = Phase::kChoosing;
    newlines_left_ = kLongestGap.size();
  }

  const CompiledPreamble& preamble_;
  std::unique_ptr<Matcher> value_, escaped_;
  Phase phase_ = Phase::kChoosing;
  bool may_reason_ = false;
  size_t newlines_left_ = 0;
  std::span<const int32_t> forced_;  // The rest of a marker that has begun.
  std::string matched_;              // The longest end of the reasoning that begins its end marker.
  TokenMask value_starts_;
};

absl::StatusOr<CompiledPreamble> CompiledPreamble::Create(const Preamble& preamble,
                                                          const Vocabulary& vocabulary) {
  const Tokenizer& tokenizer = vocabulary.tokenizer();
  const auto encode = [&](const std::string& marker) -> absl::StatusOr<std::vector<int32_t>> {
    // After a line break, since some tokenizers put a space before a text.
    ASSIGN_OR_RETURN(const auto start, tokenizer.Encode("\n", /*add_special_tokens=*/false));
    ASSIGN_OR_RETURN(auto tokens, tokenizer.Encode("\n" + marker, /*add_special_tokens=*/false));
    tokens.erase(tokens.begin(), std::ranges::mismatch(tokens, start).in1);
    // The model cannot write a marker that it has no row for.
    if (!tokens.empty() && std::ranges::max(tokens) >= vocabulary.size()) {
      return Invalid("the marker ", marker, " is not in the model's vocabulary");
    }
    return tokens;
  };

  CompiledPreamble compiled;
  compiled.tokenizer_ = &tokenizer;
  compiled.reasoning_end_ = preamble.reasoning_end;
  ASSIGN_OR_RETURN(compiled.reasoning_start_, encode(preamble.reasoning_start));
  ASSIGN_OR_RETURN(compiled.escape_, encode(preamble.escape));
  compiled.reasoning_masks_ = ReasoningMasks(preamble.reasoning_end, vocabulary);
  compiled.mask_words_ = MaskWords(vocabulary.size());
  for (int32_t token = 0; token < vocabulary.size(); ++token) {
    const std::string_view text = vocabulary.TextOf(token);
    if (!text.empty() && kLongestGap.starts_with(text)) compiled.newlines_.push_back(token);
  }
  return compiled;
}

std::unique_ptr<Matcher> CompiledPreamble::Before(std::unique_ptr<Matcher> value,
                                                  std::unique_ptr<Matcher> escaped) const {
  return std::make_unique<Follower>(*this, std::move(value),
                                    escape_.empty() ? nullptr : std::move(escaped));
}

}  // namespace nibble
