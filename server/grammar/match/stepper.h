#pragma once

#include <cstdint>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "server/grammar/match/frames.h"
#include "server/grammar/match/program.h"

namespace nibble::grammar {

// Moves sets of threads through a program. Each of its first three functions replaces `next`.
class Stepper {
 public:
  explicit Stepper(const Program& program) : program_(program) {}

  void Start(Threads& next);
  // `special` tells whether the byte is part of a special token.
  void Step(std::span<const Thread> threads, uint8_t byte, bool special, Threads& next);
  // Gives the threads that follow if a call returns.
  void Finish(const CallPtr& call, const JsonPtr& value, Threads& next);

  // This counts the work so far, in steps of one thread.
  int64_t steps() const { return steps_; }
  // Whether a value was ever refused for being deeper than kMaxAnswerDepth.
  bool hit_depth_limit() const { return hit_depth_limit_; }

  // The remaining functions are for frames.
  bool special() const { return special_; }
  template <class Frame>
  void Keep(Frame frame, CallPtr call) {
    steps_ += 4;
    Thread& thread = next_->emplace_back();
    thread.frame.emplace<Frame>(std::move(frame));
    thread.call = std::move(call);
  }
  void Return(const CallPtr& call, const JsonPtr& value);
  // Whether the byte can begin a value of the rule, as far as its type tells.
  bool MayBegin(const ValueRule& rule, Syntax syntax, uint8_t byte) const;
  // Asks for a value that begins with the current byte. `call` has the one thread that waits for
  // it.
  void Descend(const ValueRule& rule, Call call);
  // Starts a text that `waiting` waits for.
  void AwaitText(TextFrame text, Thread waiting, bool contested);
  void Spend(int64_t steps) { steps_ += steps; }

 private:
  void Enter(int part);
  void BeginValues(uint8_t byte);
  void BeginValue(const ValueRule& rule, const CallPtr& call, uint8_t byte);
  void Settle();

  const Program& program_;
  Threads* next_ = nullptr;
  bool special_ = false, hit_depth_limit_ = false;
  int64_t steps_ = 0;
  // These hold what one step has done.
  std::vector<std::pair<const ValueRule*, Call>> descents_;
  absl::flat_hash_set<CallPtr> returned_;
  absl::flat_hash_set<int> entered_;
  absl::flat_hash_set<std::tuple<const Call*, size_t, Identity>> kept_;
};

}  // namespace nibble::grammar
