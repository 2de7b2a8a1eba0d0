// The kernels that only drafters with weights need. All spans are device memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/spec/attention.h"
#include "kernels/spec/linear.h"
#include "kernels/spec/rope.h"
#include "kernels/spec/sampling.h"

namespace nibble {

// An RMSNorm inside a larger kernel. Without a weight there is no norm. Its result is bf16.
struct InnerNorm {
  std::span<const float> weight;
  float eps = 0;
};

// Puts a token's embedding and a row of features side by side:
//
//   y[i] = embedding_norm(embedding of ids[i]) ‖ second_norm(first_norm(x[sources[i]]))
struct JoinParams {
  using Buffers = struct JoinBuffers;
  static constexpr char kName[] = "join";
  static constexpr int kMaxColumns = 8192;  // Of either half.

  int rows;
  int columns;  // Of the features.
  int x_pitch, y_pitch;
  MatrixShape table{};  // With no columns, y has the features alone.
  float scale = 1;      // As EmbeddingParams::scale.
  bool copies_normed = false;

  absl::Status Validate() const;
};
struct JoinBuffers {
  std::span<const int32_t> ids, recent;  // As in EmbeddingBuffers.
  const Matrix* table = nullptr;
  InnerNorm embedding_norm;

  std::span<const Bf16> x;           // It reaches at least to the end of its last row.
  std::span<const int32_t> sources;  // [rows], or empty for each row in turn
  InnerNorm first_norm, second_norm;

  std::span<Bf16> y;  // It reaches at least to the end of its last row.
  // [rows][columns], or empty. It gets the features as well: as they were read, or as they are in y
  // if `copies_normed`. Without `sources` it may be x.
  std::span<Bf16> copy;

  absl::Status Check(const JoinParams& params) const;
};

// For each of several layers: RmsNorm on each key head, Rope on the keys, and CacheAppend.
struct AppendKeysParams {
  using Buffers = struct AppendKeysBuffers;
  static constexpr char kName[] = "append keys";
  static constexpr int kMaxLayers = 8;

  int tokens, layers;
  int pitch;  // From one token's projections to the next one's.
  CacheShape cache;
  Rotation rotation;

  absl::Status Validate() const;
  NIBBLE_HD int key_columns() const { return cache.kv_heads * cache.head_dim; }
};
struct AppendKeysBuffers {
  struct Layer {
    InnerNorm key_norm;
    std::span<const int32_t> places;  // As in CacheAppendBuffers.
    std::span<std::byte> cache;
  };

  // Each token has [layers][keys, values][kv_heads][head_dim]. It reaches at least to the end of
  // the last token's.
  std::span<const Bf16> x;
  std::span<const int32_t> positions;  // [tokens]
  std::span<const uint64_t> turns;     // As in RopeBuffers.
  std::array<Layer, AppendKeysParams::kMaxLayers> layers;

  absl::Status Check(const AppendKeysParams& params) const;
};

// DFlash 2's causal convolution along each block of `width` tokens. For token i of a block:
//
//   y[i][c] = the sum over j < min(kernel, i + 1) of
//             (base[j][c] + dynamic[i][j][c / group]) * x[i - j][c]
struct BlockConvolutionParams {
  using Buffers = struct BlockConvolutionBuffers;
  static constexpr char kName[] = "block convolution";

  int blocks, width, columns;
  int kernel, group;
  int dynamic_pitch;  // From one token's part of `dynamic` to the next one's.
  bool adds = false;  // Whether the sum is added to y.

  absl::Status Validate() const;
  size_t output_elements() const;
};
struct BlockConvolutionBuffers {
  std::span<const Bf16> x;        // [blocks][width][columns]
  std::span<const float> base;    // [kernel][columns]
  std::span<const Bf16> dynamic;  // It reaches at least to the end of the last token's part.
  std::span<Bf16> y;              // As x, which it may not be.
  std::span<Bf16> cleared;        // As y, or empty. It is set to zero.

  absl::Status Check(const BlockConvolutionParams& params) const;
};

// Computes one element of y.
NIBBLE_HD void Convolve(const BlockConvolutionParams& p, const BlockConvolutionBuffers& b,
                        size_t token, int column) {
  const size_t index = token * p.columns + column;
  const Bf16* dynamic = b.dynamic.data() + token * p.dynamic_pitch + column / p.group;
  const int earlier = static_cast<int>(token % p.width), groups = p.columns / p.group;
  float sum = p.adds ? ToFloat(b.y.data()[index]) : 0;
  for (size_t j = 0; j < static_cast<size_t>(p.kernel <= earlier ? p.kernel : earlier + 1); ++j) {
    const float weight = b.base.data()[j * p.columns + column] + ToFloat(dynamic[j * groups]);
    sum = fmaf(weight, ToFloat(b.x.data()[index - j * p.columns]), sum);
  }
  b.y.data()[index] = ToBf16(sum);
  if (!b.cleared.empty()) b.cleared.data()[index] = Bf16{};
}

// DFlash 2's choice of each row's drafts, from left to right. With a the token before, a candidate
// b has the logit
//
//   logits[b] + pair_scale * the sum over r of predecessors[a][r] * hidden[r] * successors[b][r]
//
// and the draft is sampled from the candidates as SampleParams would, with the same noise. A row
// ends at its first skipped sample. If no candidate can be sampled, the draft is kNonFiniteLogits.
struct SelectDraftsParams {
  using Buffers = struct SelectDraftsBuffers;
  static constexpr char kName[] = "select drafts";

  int rows, width;
  int candidates;  // At most kMaxTopLogprobs.
  int sampleable;
  MatrixShape predecessors, successors;  // Both are [vocabulary][rank].
  float pair_scale = 1;

  absl::Status Validate() const;
};
struct SelectDraftsBuffers {
  std::span<const float> logits;           // [width - 1][rows][vocabulary]
  std::span<const PositionScores> scores;  // [width - 1][rows]: `top` has the candidates
  std::span<const Bf16> hidden;            // [width - 1][rows][rank]
  const Matrix *predecessors, *successors;
  std::span<const SampleRow> samples;  // [width - 1][rows]. They have no masks.
  std::span<const TokenState> states;  // [any number][vocabulary]
  // [rows][width]. Each row's first is given. It also serves as SampleBuffers::drafts.
  std::span<int32_t> ids;

  absl::Status Check(const SelectDraftsParams& params) const;
};

// The token of a candidate for sample `entry`, or -1 if it cannot be sampled.
NIBBLE_HD int CandidateToken(const SelectDraftsParams& p, const SelectDraftsBuffers& b, int entry,
                             int candidate) {
  const int token = b.scores.data()[entry].top[candidate].token;
  return token >= 0 && token < p.sampleable ? token : -1;
}

// A candidate's logit with its pair's sum, its bias and its penalties, or minus infinity.
NIBBLE_HD float CandidateLogit(const SelectDraftsParams& p, const SelectDraftsBuffers& b, int entry,
                               int token, float pair) {
  if (token < 0) return -INFINITY;
  const size_t vocabulary = p.successors.rows;
  const SampleRow& row = b.samples.data()[entry];
  const float logit = fmaf(p.pair_scale, pair, b.logits.data()[entry * vocabulary + token]);
  if (!IsFinite(logit)) return -INFINITY;
  if (!row.use_state) return ClampLogit(logit);
  const TokenState state = b.states.data()[row.slot * vocabulary + token];
  return AdjustLogit(logit, WithDrafts(state, token, b.ids.data() + row.first_draft, row.drafts),
                     row);
}

// The draft is the candidate with the highest merit, unless that is minus infinity.
NIBBLE_HD float CandidateMerit(const SampleRow& row, const float* logits, int count, int candidate,
                               int token) {
  const SamplingSettings& settings = row.settings;
  const float own = logits[candidate];
  if (settings.temperature < kMinTemperature || own == -INFINITY) return own;
  float best = own, kept_odds = 0, better_odds = 0;
  int better = 0;
  for (int i = 0; i < count; ++i) {
    best = fmaxf(best, logits[i]);
    better += logits[i] > own;
  }
  const int top_k = settings.top_k > 0 ? settings.top_k : count;
  for (int i = 0; i < count && settings.top_p < 1; ++i) {
    int above = 0;
    for (int j = 0; j < count && top_k < count; ++j) above += logits[j] > logits[i];
    const float odds = above < top_k ? expf((logits[i] - best) / settings.temperature) : 0;
    kept_odds += odds;
    if (logits[i] > own) better_odds += odds;
  }
  const float log_odds = (own - best) / settings.temperature;
  const bool past_top_p = settings.top_p < 1 && better_odds >= settings.top_p * kept_odds;
  if (better > 0 && (better >= top_k || past_top_p || log_odds < logf(settings.min_p))) {
    return -INFINITY;
  }
  return log_odds + GumbelNoise(NoiseKey(row), token);
}

// Rules out the tokens of all but each row's `kept` best clusters, by setting their logits to
// -kLargestLogit. A cluster that ties with the last one kept is kept too.
struct KeepClustersParams {
  using Buffers = struct KeepClustersBuffers;
  static constexpr char kName[] = "keep clusters";

  int rows, vocabulary;
  int clusters, kept;  // The clusters divide the vocabulary.

  absl::Status Validate() const;
};
struct KeepClustersBuffers {
  std::span<const float> scores;    // [rows][clusters]
  std::span<const int32_t> tokens;  // [clusters][vocabulary / clusters], each in range
  std::span<float> logits;          // [rows][vocabulary]

  absl::Status Check(const KeepClustersParams& params) const;
};

}  // namespace nibble
