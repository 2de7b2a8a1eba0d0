#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "server/grammar/constraint.h"
#include "server/scheduler/request.h"

namespace nibble {

// Makes a constrained request's masks, one for each Run. From Scheduler::TakeMaskTasks until
// Scheduler::MaskMade it belongs to whichever thread runs it, and otherwise to the scheduler.
class MaskTask {
 public:
  explicit MaskTask(const TokenRequest& request)
      : id_(request.id),
        constraint_(request.constraint),
        banned_(request.banned_tokens),
        banned_first_(request.banned_first_tokens) {}

  // The next Run makes the mask of what follows this token.
  void Follow(TokenId token) { token_ = token; }
  void Run() { mask_ = Make(); }

  RequestId id() const { return id_; }
  const absl::StatusOr<TokenMask>& mask() const { return mask_; }

 private:
  absl::StatusOr<TokenMask> Make() {
    if (!matcher_) matcher_ = constraint_->NewMatcher();
    if (token_) RETURN_IF_ERROR(matcher_->Accept(*token_));
    ASSIGN_OR_RETURN(TokenMask mask, matcher_->NextMask());
    Ban(banned_, mask);
    if (!token_) Ban(banned_first_, mask);
    return mask;
  }

  // Clears the tokens' bits, unless the format would then have no way to go on.
  static void Ban(const std::vector<TokenId>& tokens, TokenMask& mask) {
    if (tokens.empty()) return;
    TokenMask left = mask;
    for (const TokenId token : tokens) left[token / 32] &= ~(1u << token % 32);
    if (std::ranges::any_of(left, [](uint32_t word) { return word != 0; })) mask = std::move(left);
  }

  const RequestId id_;
  const std::shared_ptr<const Constraint> constraint_;
  const std::vector<TokenId> banned_, banned_first_;
  std::unique_ptr<Matcher> matcher_;
  std::optional<TokenId> token_;
  absl::StatusOr<TokenMask> mask_;
};

}  // namespace nibble
