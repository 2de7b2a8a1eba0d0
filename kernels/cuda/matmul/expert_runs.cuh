// How a grouped product divides its work, on the device, so that the host never has to read the
// routes.
#pragma once

#include "base/math.h"
#include "kernels/cuda/arch/ptx.cuh"
#include "kernels/cuda/matmul/routes.h"

namespace nibble::cuda {

// A run is some consecutive sorted assignments of one expert: the tokens of one work tile.
struct ExpertRun {
  int expert, first, tokens;
  int all_runs;  // The number of runs of all the experts.
};

// Each expert's assignments are cut into the fewest runs of at most `length`, which are about
// equally long, so the GPU stays full when a few experts get all the tokens. Returns the run with
// this index, or one without tokens past the last. A whole warp calls it: its lanes count their
// experts' runs, and a prefix sum says which lane has the one that is wanted.
__device__ inline ExpertRun FindRun(const ExpertRoutes& routes, int index, int length) {
  constexpr int kEach = 4;  // A lane takes this many experts at a time.
  ExpertRun found{};
  int within = 0;
#pragma unroll 1
  for (int first = 0; first < routes.experts; first += 32 * kEach) {
    const int mine = first + LaneIndex() * kEach;
    int offsets[kEach + 1], counts[kEach], runs = 0;
#pragma unroll
    for (int i = 0; i <= kEach; ++i) {
      offsets[i] = __ldcg(routes.offsets + min(mine + i, routes.experts));
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      runs += counts[i] = CeilDiv(offsets[i + 1] - offsets[i], length);
    }
    const int end = found.all_runs + LanePrefixSum(runs);
#pragma unroll
    for (int i = 0, run = index - (end - runs); i < kEach; run -= counts[i++]) {
      if (run < 0 || run >= counts[i]) continue;
      found = {mine + i, offsets[i], offsets[i + 1] - offsets[i]};
      within = run;
    }
    found.all_runs = __shfl_sync(kAllLanes, end, 31);
  }
  // At most one lane has found the run, and the others hold zeros.
  const auto take = [](int value) { return __reduce_max_sync(kAllLanes, value); };
  found = {take(found.expert), take(found.first), take(found.tokens), found.all_runs};
  if (found.tokens <= length) return found;
  const int granule = length > 64 ? 32 : min(length, 16);  // It divides `length`.
  const int each = CeilDiv(found.tokens, CeilDiv(found.tokens, length) * granule) * granule;
  const int skipped = take(within) * each;
  return {found.expert, found.first + skipped, min(each, found.tokens - skipped), found.all_runs};
}

}  // namespace nibble::cuda
