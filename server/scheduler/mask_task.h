// The work of constrained decoding that is too slow for the engine's thread.
#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <vector>

#include "server/grammar/constraint.h"
#include "server/scheduler/request.h"

namespace nibble {

// What a request's masks follow from, besides its tokens.
struct MaskRules {
  std::shared_ptr<const Constraint> constraint;
  std::vector<TokenId> banned_tokens, banned_first_tokens, eos_tokens;
};

// Makes the masks of the samples after one row's drafts, as far as the constraint allows those. It
// walks a copy of the request's matcher, so nothing ever has to wait for it. One thread calls Run,
// and another may call the other methods meanwhile.
class DraftMaskTask {
 public:
  // `first` is the matcher's next mask.
  DraftMaskTask(std::shared_ptr<const MaskRules> rules, std::unique_ptr<Matcher> matcher,
                const TokenMask& first, std::vector<TokenId> drafts);

  void Run();
  // Whether all the masks are made. If that holds from the start, Run may be left out.
  bool done() const { return done_; }
  // Returns `first` and the masks made so far, and tells Run to make no more.
  RowMask Take();

 private:
  bool CanFollow(size_t draft) const;

  const std::shared_ptr<const MaskRules> rules_;
  const std::unique_ptr<Matcher> matcher_;
  const std::vector<TokenId> drafts_;
  const size_t words_;
  const std::unique_ptr<uint32_t[]> masks_;  // [1 + drafts][words_]
  std::atomic<size_t> made_ = 1;
  std::atomic<bool> done_ = false;
};

// Makes the mask of each of a constrained request's rows, one for each Run. From
// Scheduler::TakeMaskTasks until Scheduler::MaskMade it belongs to whichever thread runs it, and
// otherwise to the scheduler.
class MaskTask {
 public:
  MaskTask(const TokenRequest& request, bool may_draft);

  // The next Run makes the mask of what follows these tokens.
  void Follow(std::span<const TokenId> tokens) { tokens_.assign(tokens.begin(), tokens.end()); }
  void Run() { mask_ = Make(); }
  // Returns the task for drafts that come after those tokens. Call it at most once after each Run
  // that succeeded.
  std::shared_ptr<DraftMaskTask> ForDrafts(std::vector<TokenId> drafts);

  RequestId id() const { return id_; }
  const absl::StatusOr<TokenMask>& mask() const { return mask_; }

 private:
  absl::StatusOr<TokenMask> Make();

  const RequestId id_;
  const bool may_draft_;
  const std::shared_ptr<const MaskRules> rules_;
  std::unique_ptr<Matcher> matcher_, copy_for_drafts_;
  std::vector<TokenId> tokens_;
  absl::StatusOr<TokenMask> mask_;
};

}  // namespace nibble
