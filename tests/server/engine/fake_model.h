// A model made of hashes. Each token and score depends on every token before it, and on all that a
// slot holds, so that any slip in the bookkeeping changes the output.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "backend/step.h"
#include "server/scheduler/request.h"

namespace nibble::test {

// A request's updates, joined.
struct Completion {
  std::vector<ScoredToken> prompt_scores, tokens;
  std::optional<FinishReason> finish;

  void Append(const RequestUpdate& update);
  std::vector<TokenId> token_ids() const;
  // Whether this could have been received so far, if `whole` is received in the end.
  bool IsPrefixOf(const Completion& whole) const;
  bool operator==(const Completion& other) const;
};

class FakeModel {
 public:
  // A hash of all the cells of a sequence so far; 0 for none.
  using Context = uint64_t;

  // With `forms_differ`, decode's attention leaves other cells than prefill's, as on a GPU.
  FakeModel(int vocabulary_size, bool forms_differ)
      : vocabulary_size_(vocabulary_size), forms_differ_(forms_differ) {}

  // What the cache holds for a token, and the context that includes it.
  uint64_t Cell(Context before, TokenId token, bool decoded) const;
  static Context Extend(Context before, uint64_t cell);

  // Picks the token at `position`, and adds it to slot.output. A mask moves the choice on to the
  // next token that it allows.
  TokenId Sample(Context context, int position, int prompt_length, SlotReset& slot,
                 RowMask mask = {}) const;
  ScoredToken Score(Context context, TokenId token, int top_logprobs) const;

  // An empty prompt stands for every prompt that has no script of its own.
  void Script(const std::vector<TokenId>& prompt, const std::vector<TokenId>& output);

  // What the request must give, worked out with no scheduler, pages or steps.
  Completion Complete(const TokenRequest& request, int max_context) const;

 private:
  int vocabulary_size_;
  bool forms_differ_;
  std::map<Context, TokenId> scripted_;
  std::vector<TokenId> common_script_;
};

}  // namespace nibble::test
