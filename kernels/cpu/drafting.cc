// The drafters' kernels on the CPU. Where other kernels have the arithmetic, these call them.
#include <algorithm>
#include <array>

#include "kernels/cpu/kernels.h"

namespace nibble::cpu {
namespace {

void Normalize(Context& context, const InnerNorm& norm, Bf16* row) {
  if (norm.weight.empty()) return;
  context.simd.rms_norm(row, norm.weight.data(), static_cast<int>(norm.weight.size()), norm.eps,
                        row);
}

std::span<Bf16> SharedValues(Context& context, size_t count) {
  return {context.shared.Get<Bf16>(count), count};
}

void LookUp(Context& context, const Matrix* table, std::span<const int32_t> ids,
            std::span<Bf16> y) {
  Run(context, EmbeddingParams{static_cast<int>(ids.size()), table->shape()},
      EmbeddingBuffers{ids, {}, table, y});
}

int SelectDraft(Context& context, const SelectDraftsParams& p, const SelectDraftsBuffers& b,
                int entry, int32_t before) {
  const size_t rank = p.successors.columns;
  const std::span<Bf16> codes = SharedValues(context, (1 + p.candidates) * rank);
  std::array<int32_t, kMaxTopLogprobs> tokens{}, rows{};
  for (int i = 0; i < p.candidates; ++i) {
    tokens[i] = CandidateToken(p, b, entry, i);
    rows[i] = std::max(tokens[i], 0);
  }
  LookUp(context, b.predecessors, {&before, 1}, codes.first(rank));
  LookUp(context, b.successors, std::span(rows).first(p.candidates), codes.subspan(rank));

  std::array<float, kMaxTopLogprobs> logits{};
  for (int i = 0; i < p.candidates; ++i) {
    float pair = 0;
    for (size_t r = 0; r < rank; ++r) {
      pair += ToFloat(codes[r]) * ToFloat(b.hidden[entry * rank + r]) *
              ToFloat(codes[(1 + i) * rank + r]);
    }
    logits[i] = CandidateLogit(p, b, entry, tokens[i], pair);
  }
  int draft = kNonFiniteLogits;
  float best = -INFINITY;
  for (int i = 0; i < p.candidates; ++i) {
    const float merit = CandidateMerit(b.samples[entry], logits.data(), p.candidates, i, tokens[i]);
    if (merit > best) draft = tokens[i];
    best = std::max(best, merit);
  }
  return draft;
}

}  // namespace

template <>
void Run(Context& context, const JoinParams& p, const JoinBuffers& b) {
  const size_t left = p.table.columns, right = p.columns;
  const std::span<Bf16> embedded = SharedValues(context, p.rows * left);
  if (left > 0) {
    Run(context, EmbeddingParams{p.rows, p.table, static_cast<int>(b.recent.size()), p.scale},
        EmbeddingBuffers{b.ids, b.recent, b.table, embedded});
  }
  context.ForEach(p.rows, p.y_pitch, [&](int64_t row, int) {
    Bf16 *y = &b.y[row * p.y_pitch], *features = y + left;
    std::copy_n(embedded.data() + row * left, left, y);
    Normalize(context, b.embedding_norm, y);
    std::copy_n(&b.x[(b.sources.empty() ? row : b.sources[row]) * p.x_pitch], right, features);
    if (!b.copy.empty() && !p.copies_normed) std::copy_n(features, right, &b.copy[row * right]);
    Normalize(context, b.first_norm, features);
    Normalize(context, b.second_norm, features);
    if (!b.copy.empty() && p.copies_normed) std::copy_n(features, right, &b.copy[row * right]);
  });
}

template <>
void Run(Context& context, const AppendKeysParams& p, const AppendKeysBuffers& b) {
  const int64_t columns = p.key_columns();
  const std::span<Bf16> both = SharedValues(context, 2 * columns * p.tokens);
  const std::span<Bf16> k = both.first(both.size() / 2), v = both.last(k.size());
  for (int index = 0; index < p.layers; ++index) {
    const AppendKeysBuffers::Layer& layer = b.layers[index];
    context.ForEach(p.tokens, 2 * columns, [&](int64_t token, int) {
      const Bf16* x = &b.x[token * p.pitch + 2 * columns * index];
      std::copy_n(x, columns, &k[token * columns]);
      std::copy_n(x + columns, columns, &v[token * columns]);
      for (int64_t first = 0; first < columns; first += p.cache.head_dim) {
        Normalize(context, layer.key_norm, &k[token * columns + first]);
      }
    });
    Run(context, RopeParams{p.tokens, p.cache.kv_heads, p.rotation},
        RopeBuffers{k, b.positions, b.turns, k});
    Run(context, CacheAppendParams{p.tokens, p.cache},
        CacheAppendBuffers{k, v, layer.places, layer.cache});
  }
}

template <>
void Run(Context& context, const BlockConvolutionParams& p, const BlockConvolutionBuffers& b) {
  context.ForEach(int64_t{p.blocks} * p.width, p.columns, [&](int64_t token, int) {
    for (int column = 0; column < p.columns; ++column) Convolve(p, b, token, column);
  });
}

template <>
void Run(Context& context, const SelectDraftsParams& p, const SelectDraftsBuffers& b) {
  for (int row = 0; row < p.rows; ++row) {
    int32_t* ids = &b.ids[static_cast<size_t>(row) * p.width];
    for (int j = 0; j + 1 < p.width && b.samples[j * p.rows + row].slot >= 0; ++j) {
      ids[j + 1] = SelectDraft(context, p, b, j * p.rows + row, std::max(ids[j], 0));
    }
  }
}

template <>
void Run(Context& context, const KeepClustersParams& p, const KeepClustersBuffers& b) {
  const size_t size = p.vocabulary / p.clusters;
  context.ForEach(p.rows, p.vocabulary, [&](int64_t row, int) {
    const std::span<const float> scores = b.scores.subspan(row * p.clusters, p.clusters);
    for (size_t cluster = 0; cluster < scores.size(); ++cluster) {
      int better = 0;
      for (size_t i = 0; i < scores.size() && better < p.kept; ++i) {
        better += scores[i] > scores[cluster];
      }
      if (better < p.kept) continue;
      for (const int32_t token : b.tokens.subspan(cluster * size, size)) {
        b.logits[row * p.vocabulary + token] = -kLargestLogit;
      }
    }
  });
}

}  // namespace nibble::cpu
