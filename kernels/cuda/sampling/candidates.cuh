// A row of logits, spread over the registers of a BlockGroup, and the reductions over it.
#pragma once

#include "kernels/cuda/arch/formulas.cuh"
#include "kernels/cuda/sampling/block_group.cuh"
#include "kernels/spec/sampling.h"

namespace nibble::cuda {

// A group is sized to give each thread about this many tokens. A thread holds kHeld of them in
// registers, and loads any others again for each pass.
constexpr int kCandidatesPerThread = 16;
#if __CUDA_ARCH__ >= 1000
constexpr int kHeld = 8;
#else
constexpr int kHeld = kCandidatesPerThread;
#endif

// A value and its token in one integer, so that an argmax is an integer maximum. The higher rank
// has the higher value or, in a tie, the lower token.
using Rank = unsigned long long;
__device__ inline Rank RankOf(float value, int token) {
  return Rank{OrderedKey(value)} << 32 | static_cast<uint32_t>(~token);
}
__device__ inline float RankValue(Rank rank) { return FromOrderedKey(rank >> 32); }
__device__ inline int RankToken(Rank rank) {
  return static_cast<int>(~static_cast<uint32_t>(rank));
}
// The maximum is plus infinity exactly if the row has a logit that is not finite (see ScreenLogit).
__device__ inline int GreedyToken(Rank best) {
  return RankValue(best) == INFINITY ? kNonFiniteLogits : RankToken(best);
}

// A row's logits after its mask, bias and penalties. Thread t of the group has the tokens t, t +
// threads() and so on. The logits in memory stay unchanged, since log-probabilities are computed
// from them.
class Candidates {
 public:
  struct Source {
    const float* logits;
    int count;
    const TokenState* states = nullptr;
    const uint32_t* mask = nullptr;
    const SampleRow* row = nullptr;
    const int32_t* drafts = nullptr;     // The row's own.
    const int32_t* token_ids = nullptr;  // As SampleBuffers::token_ids.
  };

  __device__ Candidates(BlockGroup& group, const Source& source) : group_(group), source_(source) {
    const auto token = [&](int i) {
      return min(group.thread() + i * group.threads(), source.count - 1);
    };
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held_[i] = source.logits[token(i)];
    // The usual row takes a short path, because the kernel runs once a step and its code is cold.
    if (source.states == nullptr && source.mask == nullptr) {
#pragma unroll
      for (float& logit : held_) logit = ScreenLogit(logit);
      return;
    }
    constexpr int kBatch = kHeld / 2;  // This many states are loaded at once.
#pragma unroll
    for (int first = 0; first < kHeld; first += kBatch) {
      TokenState known[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) known[i] = StateOf(token(first + i));
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        held_[first + i] = Adjusted(held_[first + i], known[i], token(first + i));
    }
  }

  __device__ BlockGroup& group() const { return group_; }
  __device__ int count() const { return source_.count; }

  __device__ int IdOf(int token) const {
    return source_.token_ids != nullptr ? source_.token_ids[token] : token;
  }

  // Calls visit(value, token) for each of this thread's tokens.
  template <class Visit>
  __device__ __forceinline__ void ForEach(Visit visit) const {
    int token = Opaque(group_.thread());
#pragma unroll
    for (int i = 0; i < kHeld; ++i, token += group_.threads()) {
      if (token < count()) visit(held_[i], token);
    }
#pragma unroll 1
    for (; token < count(); token += group_.threads()) {
      visit(Adjusted(source_.logits[token], StateOf(token), token), token);
    }
  }

  // The highest rank(value, token) of the whole row.
  template <class Ranker>
  __device__ __forceinline__ Rank Best(Ranker rank) const {
    Rank best = 0;
    ForEach([&](float value, int token) { best = max(best, rank(value, token)); });
    return group_.Reduce(best, [](Rank a, Rank b) { return max(a, b); });
  }
  __device__ __forceinline__ Rank Best() const {
    return Best([](float value, int token) { return RankOf(value, token); });
  }

  // The sum of term(value) over the whole row.
  template <class Term>
  __device__ __forceinline__ float Sum(Term term) const {
    float sum = 0;
    ForEach([&](float value, int) { sum += term(value); });
    return group_.Reduce(sum, [](float a, float b) { return a + b; });
  }

 private:
  __device__ TokenState StateOf(int token) const {
    return source_.states != nullptr ? source_.states[token] : TokenState{};
  }
  // A logit that is not finite becomes plus infinity on every path, as in ScreenLogit. One test
  // ahead of all three would spill registers.
  __device__ float Adjusted(float logit, TokenState state, int token) const {
    if (source_.mask != nullptr && !MaskAllows(source_.mask, token)) {
      return IsFinite(logit) ? -INFINITY : INFINITY;
    }
    if (source_.states == nullptr) return ScreenLogit(logit);
#pragma unroll 1
    for (int i = 0; i < source_.row->drafts; ++i)
      state = WithDrafts(state, token, source_.drafts + i, 1);
    return IsFinite(logit) ? AdjustLogit(logit, state, *source_.row) : INFINITY;
  }

  BlockGroup& group_;
  const Source& source_;
  float held_[kHeld];
};

}  // namespace nibble::cuda
