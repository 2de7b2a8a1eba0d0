// Sampling and scoring on the CPU, with one thread for each row. Top-k and top-p find their cut-off
// by selection and not by sorting, and the draw is Gumbel-max, as on CUDA.
#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "kernels/cpu/kernels.h"

namespace nibble::cpu {
namespace {

struct Candidate {
  float logit, weight;
};

// One row's adjusted logits, and the weight exp((logit - best) / temperature) of each.
struct Distribution {
  std::span<const float> logits, weights;
  float best;
  std::span<const int32_t> token_ids;  // As SampleBuffers::token_ids.

  int IdOf(int index) const { return token_ids.empty() ? index : token_ids[index]; }
};

// The lowest logit that top_k and top_p keep. `candidates` has room for every token.
float LowestKept(const SamplingSettings& settings, const Distribution& row, double mass,
                 Candidate* candidates, float* top_logits) {
  const size_t size = row.logits.size();
  float lowest = -INFINITY;
  if (settings.top_k > 0 && settings.top_k < size) {
    std::partial_sort_copy(row.logits.begin(), row.logits.end(), top_logits,
                           top_logits + settings.top_k, std::greater());
    lowest = top_logits[settings.top_k - 1];
    mass = 0;
    for (size_t i = 0; i < size; ++i) {
      if (row.logits[i] >= lowest) mass += row.weights[i];
    }
  }
  if (!(settings.top_p < 1)) return lowest;

  // Even all the tokens below this weight hold less than what top_p drops.
  const double negligible = std::min((1 - settings.top_p) * mass / size, 1.0);
  Candidate *begin = candidates, *end = candidates;
  for (size_t i = 0; i < size; ++i) {
    if (row.logits[i] >= lowest && row.weights[i] >= negligible) {
      *end++ = {row.logits[i], row.weights[i]};
    }
  }
  // Each round halves the range that holds the last token kept, so the whole search takes linear
  // time.
  double missing = settings.top_p * mass;
  while (end - begin > 1) {
    Candidate* middle = begin + (end - begin) / 2;
    std::nth_element(begin, middle, end,
                     [](Candidate a, Candidate b) { return a.logit > b.logit; });
    const double held =
        std::accumulate(begin, middle, 0.0, [](double sum, Candidate c) { return sum + c.weight; });
    if (held >= missing) {
      end = middle;
    } else {
      missing -= held;
      begin = middle;
    }
  }
  return begin == end ? row.best : begin->logit;
}

int NoisyBest(const SampleRow& settings, const Distribution& row, float lowest, int best_token) {
  const uint64_t key = NoiseKey(settings);
  const float min_weight = std::min(settings.settings.min_p, 1.0f);
  int winner = best_token;
  float winning_score = GumbelNoise(key, row.IdOf(winner));
  // A token's score is at most log(weight / tail), so nearly all lose without taking a logarithm.
  const auto bar_of = [](float score) { return 0.99f * std::exp(score); };
  float bar = bar_of(winning_score);
  for (int token = 0; token < std::ssize(row.logits); ++token) {
    const float weight = row.weights[token];
    if (row.logits[token] < lowest || weight < min_weight) continue;
    if (weight <= bar * NoiseTail(key, row.IdOf(token))) continue;
    const float score = (row.logits[token] - row.best) / settings.settings.temperature +
                        GumbelNoise(key, row.IdOf(token));
    if (score > winning_score) {
      winner = token;
      winning_score = score;
      bar = bar_of(score);
    }
  }
  return winner;
}

void ApplyMask(const uint32_t* mask, std::span<float> logits) {
  for (int token = 0; token < std::ssize(logits); ++token) {
    if (!MaskAllows(mask, token)) logits[token] = -INFINITY;
  }
}

void ApplyStates(const SampleRow& row, std::span<const TokenState> states,
                 std::span<const int32_t> drafts, std::span<const float> given,
                 std::span<float> logits) {
  for (int token = 0; token < std::ssize(logits); ++token) {
    const TokenState state = states[token];
    if (state.bias != 0 || state.marks != 0) logits[token] = AdjustLogit(given[token], state, row);
  }
  for (const int32_t token : drafts) {
    if (token < 0 || token >= std::ssize(logits)) continue;
    const TokenState state = WithDrafts(states[token], token, drafts.data(), row.drafts);
    logits[token] = AdjustLogit(given[token], state, row);
  }
}

// `scratch` holds five floats for each token.
int SampleToken(const Simd& simd, const SampleParams& params, const SampleBuffers& buffers,
                size_t index, float* scratch) {
  const SampleRow& row = buffers.rows[index];
  const size_t vocabulary = params.vocabulary, mask_words = MaskWords(params.vocabulary);
  const int size = params.sampleable;
  const std::span<const float> given = buffers.logits.subspan(index * vocabulary, size);
  const bool reduced = !buffers.token_ids.empty();
  const bool adjusts = row.use_state && !reduced, masks = row.mask >= 0 && !reduced;
  const std::span<float> logits(scratch, size), weights(scratch + size, size);
  simd.screen_logits(given.data(), size, logits.data());
  float best = simd.max(logits.data(), size);
  if (best == INFINITY) return kNonFiniteLogits;
  if (adjusts) {
    ApplyStates(row, buffers.states.subspan(row.slot * vocabulary),
                buffers.drafts.subspan(row.first_draft, row.drafts), given, logits);
  }
  if (masks) ApplyMask(&buffers.masks[row.mask * mask_words], logits);
  if (adjusts || masks) best = simd.max(logits.data(), size);
  const Distribution distribution{logits, weights, best, buffers.token_ids};
  const int best_token = std::ranges::find(logits, best) - logits.begin();
  const float temperature = row.settings.temperature;
  if (!(temperature >= kMinTemperature)) return distribution.IdOf(best_token);

  const double mass = simd.exponentials(logits.data(), size, best, 1 / temperature, weights.data());
  float* spare = weights.data() + size;
  const float lowest = LowestKept(row.settings, distribution, mass,
                                  reinterpret_cast<Candidate*>(spare + size), spare);
  return distribution.IdOf(NoisyBest(row, distribution, lowest, best_token));
}

// Fills `top` with the highest logits, best first and ties to the lower id.
void FindTop(std::span<const float> logits, std::span<TokenScore> top) {
  if (top.empty()) return;
  std::ranges::fill(top, TokenScore{0, -INFINITY});
  for (int token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] <= top.back().logprob) continue;
    size_t place = top.size() - 1;
    for (; place > 0 && top[place - 1].logprob < logits[token]; --place)
      top[place] = top[place - 1];
    top[place] = {token, logits[token]};
  }
}

}  // namespace

template <>
void Run(Context& context, const SampleParams& params, const SampleBuffers& buffers) {
  const size_t vocabulary = params.vocabulary;
  context.ReserveOwn<float>(5 * vocabulary);
  context.ForEach(params.rows, vocabulary, [&](int64_t index, int thread) {
    if (buffers.rows[index].slot < 0) return;
    buffers.tokens[index * params.token_pitch] = SampleToken(
        context.simd, params, buffers, index, context.own[thread].Get<float>(5 * vocabulary));
  });
}

template <>
void Run(Context& context, const ScoreParams& params, const ScoreBuffers& buffers) {
  const Simd& simd = context.simd;
  const size_t size = params.vocabulary;
  context.ReserveOwn<float>(2 * size);
  context.ForEach(params.rows, size, [&](int64_t row, int thread) {
    if (buffers.top_counts[row] < 0) return;
    float* logits = context.own[thread].Get<float>(2 * size);
    simd.screen_logits(&buffers.logits[row * size], size, logits);
    const float best = simd.max(logits, size);
    PositionScores& scores = buffers.scores[row];
    if (best == INFINITY) {
      scores = {.logprob = NAN};
      return;
    }
    const double log_mass = std::log(simd.exponentials(logits, size, best, 1, logits + size));
    const auto logprob = [&](double logit) { return static_cast<float>(logit - best - log_mass); };

    scores.logprob = logprob(logits[buffers.tokens[row]]);
    const std::span top(scores.top, std::min(buffers.top_counts[row], kMaxTopLogprobs));
    FindTop({logits, size}, top);
    for (TokenScore& entry : top) entry.logprob = logprob(entry.logprob);
  });
}

}  // namespace nibble::cpu
