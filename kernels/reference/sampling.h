#pragma once

#include <span>
#include <vector>

#include "kernels/reference/expected.h"
#include "kernels/spec/sampling.h"

namespace nibble::reference {

// In both, `logits` holds the row's sampleable ids, `states` is its slot's, and `mask` is its
// own if it has one.

// How likely each token is to be sampled.
std::vector<double> Probabilities(const SampleRow& row, std::span<const float> logits,
                                  std::span<const TokenState> states,
                                  std::span<const uint32_t> mask = {});
// The token that the row's noise selects; several only if rounding could decide between them.
std::vector<int> AcceptableSamples(const SampleRow& row, std::span<const float> logits,
                                   std::span<const TokenState> states,
                                   std::span<const uint32_t> mask = {});

Values LogSoftmax(std::span<const float> logits);
// Best first, ties to the lower id.
std::vector<int> TopTokens(std::span<const float> logits, int count);

}  // namespace nibble::reference
