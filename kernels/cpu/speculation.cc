// The integer kernels of speculative decoding, whose arithmetic is in their specs.
#include <algorithm>

#include "kernels/cpu/kernels.h"

namespace nibble::cpu {

template <>
void Run(Context& /*context*/, const PlaceRowsParams& params, const PlaceRowsBuffers& buffers) {
  for (int item = 0; item < params.items(); ++item) PlaceToken(params, buffers, item);
}

template <>
void Run(Context& /*context*/, const AcceptParams& params, const AcceptBuffers& buffers) {
  for (int row = 0; row < params.rows; ++row) AcceptRow(params, buffers, row);
}

template <>
void Run(Context& /*context*/, const RememberTokensParams& params,
         const RememberTokensBuffers& buffers) {
  for (int token = 0; token < params.tokens; ++token) {
    if (buffers.places[token] >= 0) buffers.history[buffers.places[token]] = buffers.ids[token];
  }
}

template <>
void Run(Context& /*context*/, const LookupParams& params, const LookupBuffers& buffers) {
  for (int index = 0; index < params.rows; ++index) {
    const LookupRow row(params, buffers, index);
    uint64_t best = 0;
    for (int position = row.begin(); position < row.end(); ++position) {
      if (*row.Address(position) == row.last()) best = std::max(best, row.RankAt(position));
    }
    for (int draft = 0; draft < params.width; ++draft) row.Draft(best, draft);
  }
}

}  // namespace nibble::cpu
