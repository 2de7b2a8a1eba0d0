#include "server/scheduler/mask_task.h"

#include <algorithm>
#include <utility>

#include "base/check.h"

namespace nibble {
namespace {

// Clears the tokens' bits, unless the format would then have no way to go on.
void Ban(const std::vector<TokenId>& tokens, TokenMask& mask) {
  if (tokens.empty()) return;
  TokenMask left = mask;
  for (const TokenId token : tokens) left[token / 32] &= ~(1u << token % 32);
  if (std::ranges::any_of(left, [](uint32_t word) { return word != 0; })) mask = std::move(left);
}

absl::StatusOr<TokenMask> MaskAfter(std::span<const TokenId> tokens, const MaskRules& rules,
                                    Matcher& matcher) {
  for (const TokenId token : tokens) RETURN_IF_ERROR(matcher.Accept(token));
  ASSIGN_OR_RETURN(TokenMask mask, matcher.NextMask());
  Ban(rules.banned_tokens, mask);
  if (tokens.empty()) Ban(rules.banned_first_tokens, mask);
  return mask;
}

}  // namespace

DraftMaskTask::DraftMaskTask(std::shared_ptr<const MaskRules> rules,
                             std::unique_ptr<Matcher> matcher, const TokenMask& first,
                             std::vector<TokenId> drafts)
    : rules_(std::move(rules)),
      matcher_(std::move(matcher)),
      drafts_(std::move(drafts)),
      words_(first.size()),
      masks_(std::make_unique_for_overwrite<uint32_t[]>((1 + drafts_.size()) * words_)) {
  std::ranges::copy(first, masks_.get());
  done_ = !CanFollow(0);
}

// Whether that draft could be sampled, and the answer go on after it.
bool DraftMaskTask::CanFollow(size_t draft) const {
  if (draft == drafts_.size()) return false;
  const TokenId token = drafts_[draft];
  return token >= 0 && token < 32 * words_ && MaskAllows(&masks_[draft * words_], token) &&
         std::ranges::count(rules_->eos_tokens, token) == 0;
}

void DraftMaskTask::Run() {
  for (size_t draft = 0; !done_ && CanFollow(draft); ++draft) {
    const absl::StatusOr<TokenMask> mask = MaskAfter({&drafts_[draft], 1}, *rules_, *matcher_);
    // If the answer does come this way, the request's own task meets the error again.
    if (!mask.ok()) break;
    std::ranges::copy(*mask, &masks_[(draft + 1) * words_]);
    ++made_;
  }
  done_ = true;
}

RowMask DraftMaskTask::Take() {
  done_ = true;
  return {masks_.get(), made_ * words_};
}

MaskTask::MaskTask(const TokenRequest& request, bool may_draft)
    : id_(request.id),
      may_draft_(may_draft),
      rules_(std::make_shared<MaskRules>(MaskRules{request.constraint, request.banned_tokens,
                                                   request.banned_first_tokens,
                                                   request.eos_tokens})) {}

absl::StatusOr<TokenMask> MaskTask::Make() {
  if (!matcher_) matcher_ = rules_->constraint->NewMatcher();
  ASSIGN_OR_RETURN(TokenMask mask, MaskAfter(tokens_, *rules_, *matcher_));
  if (may_draft_) copy_for_drafts_ = matcher_->Clone();
  return mask;
}

std::shared_ptr<DraftMaskTask> MaskTask::ForDrafts(std::vector<TokenId> drafts) {
  NIBBLE_CHECK(copy_for_drafts_ != nullptr);
  return std::make_shared<DraftMaskTask>(rules_, std::move(copy_for_drafts_), *mask_,
                                         std::move(drafts));
}

}  // namespace nibble
