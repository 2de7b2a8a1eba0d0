#pragma once

#include <memory>
#include <optional>
#include <utility>

#include "server/grammar/constraint.h"
#include "server/scheduler/request.h"

namespace nibble {

// Makes a constrained request's masks, one for each Run. From Scheduler::TakeMaskTasks until
// Scheduler::MaskMade it belongs to whichever thread runs it, and otherwise to the scheduler.
class MaskTask {
 public:
  MaskTask(RequestId id, std::shared_ptr<const Constraint> constraint)
      : id_(id), constraint_(std::move(constraint)) {}

  // The next Run makes the mask of what follows this token.
  void Follow(TokenId token) { token_ = token; }
  void Run() { mask_ = Make(); }

  RequestId id() const { return id_; }
  const absl::StatusOr<TokenMask>& mask() const { return mask_; }

 private:
  absl::StatusOr<TokenMask> Make() {
    if (!matcher_) matcher_ = constraint_->NewMatcher();
    if (token_) RETURN_IF_ERROR(matcher_->Accept(*token_));
    return matcher_->NextMask();
  }

  const RequestId id_;
  const std::shared_ptr<const Constraint> constraint_;
  std::unique_ptr<Matcher> matcher_;
  std::optional<TokenId> token_;
  absl::StatusOr<TokenMask> mask_;
};

}  // namespace nibble
