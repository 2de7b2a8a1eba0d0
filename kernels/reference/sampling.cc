#include "kernels/reference/sampling.h"

#include <functional>
#include <numeric>

namespace nibble::reference {
namespace {

// What fp32 sums, exponentials and logarithms over a whole vocabulary may be off by.
constexpr double kSlack = 1e-4;

double Clamped(double logit) { return std::clamp(logit, -1e30, 1e30); }

std::vector<double> Adjusted(const SampleRow& row, std::span<const float> logits,
                             std::span<const TokenState> states, std::span<const uint32_t> mask) {
  const SamplingSettings& settings = row.settings;
  std::vector<double> adjusted;
  for (size_t token = 0; token < logits.size(); ++token) {
    const TokenState state = row.use_state ? states[token] : TokenState{};
    const double count = state.marks & TokenState::kCountMask;
    double logit = double{logits[token]} + state.bias;
    if (count > 0 || state.marks & TokenState::kInPrompt) {
      logit *= logit > 0 ? 1.0 / settings.repetition_penalty : settings.repetition_penalty;
    }
    if (count > 0) logit -= settings.presence_penalty + count * settings.frequency_penalty;
    const bool banned = (state.marks & row.banned_marks) != 0;
    const bool masked = row.mask >= 0 && (mask[token / 32] & 1u << token % 32) == 0;
    adjusted.push_back(banned || masked ? -INFINITY : Clamped(logit));
  }
  return adjusted;
}

// (logit - best) / temperature for the tokens that are kept, and minus infinity for the rest. A
// positive slack keeps those on the edge of top_p or min_p, and a negative one drops them.
std::vector<double> Filtered(const SamplingSettings& settings, std::vector<double> logits,
                             double slack) {
  if (settings.temperature < kMinTemperature) {
    std::vector<double> only_best(logits.size(), -INFINITY);
    only_best[std::ranges::max_element(logits) - logits.begin()] = 0;
    return only_best;
  }
  const double best = std::ranges::max(logits);
  for (double& logit : logits) logit = (logit - best) / settings.temperature;
  std::vector<double> kept = logits;
  std::ranges::sort(kept, std::greater());
  if (settings.top_k > 0 && settings.top_k < kept.size()) {
    std::erase_if(kept, [last = kept[settings.top_k - 1]](double logit) { return logit < last; });
  }
  if (settings.top_p < 1) {
    double mass = 0;
    for (const double logit : kept) mass += std::exp(logit);
    size_t count = 1;
    for (double held = 1; count < kept.size() && held < (settings.top_p + slack) * mass; ++count) {
      held += std::exp(kept[count]);
    }
    kept.resize(count);
  }
  const double least = std::min(1.0, settings.min_p * (1 - slack));
  for (double& logit : logits) {
    if (logit < kept.back() || std::exp(logit) < least) logit = -INFINITY;
  }
  return logits;
}

}  // namespace

std::vector<double> Probabilities(const SampleRow& row, std::span<const float> logits,
                                  std::span<const TokenState> states,
                                  std::span<const uint32_t> mask) {
  std::vector<double> shares = Filtered(row.settings, Adjusted(row, logits, states, mask), 0);
  for (double& share : shares) share = std::exp(share);
  const double mass = std::accumulate(shares.begin(), shares.end(), 0.0);
  for (double& share : shares) share /= mass;
  return shares;
}

std::vector<int> AcceptableSamples(const SampleRow& row, std::span<const float> logits,
                                   std::span<const TokenState> states,
                                   std::span<const uint32_t> mask) {
  if (!std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); })) {
    return {kNonFiniteLogits};
  }
  const std::vector<double> adjusted = Adjusted(row, logits, states, mask);
  const std::vector<double> surely = Filtered(row.settings, adjusted, -kSlack);
  const std::vector<double> maybe = Filtered(row.settings, adjusted, kSlack);
  const uint64_t key = NoiseKey(row);
  double to_beat = -INFINITY;
  for (int token = 0; token < std::ssize(logits); ++token) {
    to_beat = std::max(to_beat, surely[token] + GumbelNoise(key, token));
  }
  std::vector<int> tokens;
  for (int token = 0; token < std::ssize(logits); ++token) {
    if (maybe[token] + GumbelNoise(key, token) >= to_beat - kSlack) tokens.push_back(token);
  }
  return tokens;
}

Values LogSoftmax(std::span<const float> logits) {
  double best = -INFINITY, mass = 0;
  for (const float logit : logits) best = std::max(best, Clamped(logit));
  for (const float logit : logits) mass += std::exp(Clamped(logit) - best);
  Values logprobs;
  for (const float logit : logits) {
    const double magnitude = std::fabs(Clamped(logit)) + std::fabs(best);
    logprobs.push_back(
        {Clamped(logit) - best - std::log(mass), kSlack + 4 * kF32Rounding * magnitude});
  }
  return logprobs;
}

std::vector<int> TopTokens(std::span<const float> logits, int count) {
  std::vector<int> tokens(logits.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  std::ranges::stable_sort(tokens, std::greater(),
                           [&](int token) { return Clamped(logits[token]); });
  tokens.resize(count);
  return tokens;
}

}  // namespace nibble::reference
