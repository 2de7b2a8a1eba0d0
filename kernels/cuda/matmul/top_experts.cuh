// An MoE router's top-k for one token, by one warp. The router kernels use it, and so does the
// GEMV, which routes for itself.
//
// Lane l holds the scores of experts l, l + 32 and so on, as integer keys, and keeps its best two
// apart. Each round finds the highest of the lanes' best with a warp reduction, and gives a tie to
// the lower expert. The lanes search their other keys again only when one has run out. Lane p keeps
// the result of round p, which is pick p.
#pragma once

#include "kernels/cuda/arch/formulas.cuh"
#include "kernels/spec/sampling.h"

namespace nibble::cuda {

// A lane holds kEach scores.
template <int kEach>
class TopExperts {
 public:
  // Finds the first `picks` experts. With Router::has_shared, the lanes after theirs get that
  // expert.
  __device__ TopExperts(const float* scores, int experts, int picks, bool has_shared)
      : chosen_(LaneIndex() < picks),
        shared_(has_shared && !chosen_),
        expert_(has_shared ? experts : 0) {
    const int lane = LaneIndex();
    // The loads are predicated and come first, so that they travel together. Inside a branch each
    // would wait for the one before, which costs a layer a microsecond.
    float own[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      own[i] = LoadIf(32 * i + lane < experts, scores + lane + 32 * i);
    score_ = __ldcg(scores + expert_);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const uint32_t key = OrderedKey(ScreenLogit(own[i]));
      keys_[i] = 32 * i + lane < experts ? key : 0;
    }
    best_ = TakeBest(true);
    next_ = TakeBest(true);
#pragma unroll 1
    for (int pick = 0; pick < picks; ++pick) {
      const uint32_t highest = __reduce_max_sync(kAllLanes, best_.key);
      const int expert =
          __reduce_min_sync(kAllLanes, best_.key == highest ? best_.expert : experts);
      const bool wins = best_.expert == expert, lacks_next = next_.expert < 0;
      if (__any_sync(kAllLanes, wins && lacks_next)) {
        const Entry fresh = TakeBest(lacks_next);
        if (lacks_next) next_ = fresh;
      }
      if (wins) {
        best_ = next_;
        next_ = {0, -1};
      }
      if (lane == pick) {
        expert_ = expert;
        score_ = FromOrderedKey(highest);
      }
    }
  }

  __device__ int expert() const { return expert_; }

  // Returns the routing weight of this lane's pick, as RouterParams defines it.
  __device__ float Weight(bool renormalize) const {
    const float best = __shfl_sync(kAllLanes, score_, 0);
    const float odds = chosen_ ? expf(score_ - best) : 0;
    float total = odds;
    if (!renormalize) {
      const auto add = [&](uint32_t key) {
        total += key != 0 ? expf(FromOrderedKey(key) - best) : 0;
      };
      add(best_.key);
      add(next_.key);
#pragma unroll
      for (const uint32_t key : keys_) add(key);
    }
    const float share = odds / LaneSum(total);
    return shared_ ? Sigmoid(score_) : share;
  }

 private:
  struct Entry {
    uint32_t key;
    int expert;
  };

  __device__ static float LoadIf(bool load, const float* from) {
    float value = 0;
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.cg.f32 %0, [%1];}"
                 : "+f"(value)
                 : "l"(from), "r"(int{load})
                 : "memory");
    return value;
  }

  // Returns the lane's best entry that is still among keys_, and strikes it out if `takes`.
  __device__ __forceinline__ Entry TakeBest(bool takes) {
    uint32_t key = 0;
    int index = kEach;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (keys_[i] > key) index = i;
      key = max(key, keys_[i]);
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (takes && index == i) keys_[i] = 0;
    }
    return {key, 32 * index + LaneIndex()};
  }

  const bool chosen_, shared_;
  uint32_t keys_[kEach];  // A key is 0 once it is taken, and past the last expert.
  Entry best_, next_;
  int expert_;
  float score_;
};

}  // namespace nibble::cuda
