#include "kernels/spec/drafting.h"

#include <algorithm>
#include <climits>

#include "kernels/spec/buffer_check.h"
#include "kernels/spec/sizes.h"

namespace nibble {
namespace {

// For an array that must reach to the end of the last of its rows.
BufferSize Reaching(const char* name, size_t size, int rows, int pitch, int columns) {
  return {name, size, std::max(size, Elements(rows - 1, pitch) + columns)};
}

BufferSize EmptyOr(const char* name, size_t size, size_t expected) {
  return {name, size, size == 0 ? 0 : expected};
}

}  // namespace

absl::Status JoinParams::Validate() const {
  RETURN_IF_ERROR(CheckExtents(kName, {{"rows", rows}}, INT_MAX / 2));
  RETURN_IF_ERROR(CheckExtents(kName, {{"columns", columns}}, kMaxColumns));
  if (table.columns != 0) {
    RETURN_IF_ERROR(table.Validate());
    RETURN_IF_ERROR(CheckExtents(kName, {{"table.columns", table.columns}}, kMaxColumns));
  }
  if (x_pitch < columns || y_pitch < table.columns + columns) {
    return Invalid(kName, ": a pitch is less than its row");
  }
  return CheckFinite(kName, "scale", scale);
}

absl::Status JoinBuffers::Check(const JoinParams& p) const {
  if (p.table.columns > 0) RETURN_IF_ERROR(CheckWeights(p.kName, table, p.table));
  const size_t rows = p.rows;
  return CheckBuffers(p.kName,
                      {{"ids", ids.size(), p.table.columns > 0 ? rows : 0},
                       EmptyOr("embedding_norm", embedding_norm.weight.size(), p.table.columns),
                       Reaching("x", x.size(), sources.empty() ? p.rows : 1, p.x_pitch, p.columns),
                       EmptyOr("sources", sources.size(), rows),
                       EmptyOr("first_norm", first_norm.weight.size(), p.columns),
                       EmptyOr("second_norm", second_norm.weight.size(), p.columns),
                       Reaching("y", y.size(), p.rows, p.y_pitch, p.table.columns + p.columns),
                       EmptyOr("copy", copy.size(), rows * p.columns)});
}

absl::Status AppendKeysParams::Validate() const {
  RETURN_IF_ERROR(cache.Validate());
  RETURN_IF_ERROR(rotation.Validate());
  RETURN_IF_ERROR(CheckExtents(kName, {{"layers", layers}}, kMaxLayers));
  RETURN_IF_ERROR(CheckExtents(
      kName, {{"tokens", tokens}, {"layers", layers}, {"kv_heads", cache.kv_heads}}, INT_MAX / 2));
  if (rotation.head_dim != cache.head_dim) {
    return Invalid(kName, ": the rotation is not one of heads of ", cache.head_dim);
  }
  if (pitch >= int64_t{2} * layers * cache.kv_heads * cache.head_dim) return absl::OkStatus();
  return Invalid(kName, ": the pitch (", pitch, ") is less than a token's keys and values");
}

absl::Status AppendKeysBuffers::Check(const AppendKeysParams& p) const {
  const size_t tokens = p.tokens, pairs = p.rotation.rotary_dim / 2;
  for (const Layer& layer : std::span(layers).first(p.layers)) {
    RETURN_IF_ERROR(
        CheckBuffers(p.kName, {EmptyOr("key_norm", layer.key_norm.weight.size(), p.cache.head_dim),
                               {"places", layer.places.size(), tokens},
                               {"cache", layer.cache.size(), p.cache.bytes()}}));
  }
  return CheckBuffers(p.kName,
                      {Reaching("x", x.size(), p.tokens, p.pitch, 2 * p.layers * p.key_columns()),
                       {"positions", positions.size(), tokens},
                       {"turns", turns.size(), pairs}});
}

absl::Status BlockConvolutionParams::Validate() const {
  RETURN_IF_ERROR(CheckExtents(kName, {{"blocks", blocks}, {"width", width}}, INT_MAX));
  RETURN_IF_ERROR(CheckExtents(kName, {{"kernel", kernel}, {"columns", columns}}, INT_MAX));
  if (group <= 0 || columns % group != 0) {
    return Invalid(kName, ": the group (", group, ") must divide the ", columns, " columns");
  }
  if (dynamic_pitch >= kernel * (columns / group)) return absl::OkStatus();
  return Invalid(kName, ": dynamic_pitch (", dynamic_pitch, ") is less than a token's weights");
}

size_t BlockConvolutionParams::output_elements() const { return Elements(blocks, width, columns); }

absl::Status BlockConvolutionBuffers::Check(const BlockConvolutionParams& p) const {
  return CheckBuffers(p.kName, {{"x", x.size(), p.output_elements()},
                                {"base", base.size(), Elements(p.kernel, p.columns)},
                                Reaching("dynamic", dynamic.size(), p.blocks * p.width,
                                         p.dynamic_pitch, p.kernel * (p.columns / p.group)),
                                {"y", y.size(), p.output_elements()},
                                EmptyOr("cleared", cleared.size(), p.output_elements())});
}

absl::Status SelectDraftsParams::Validate() const {
  RETURN_IF_ERROR(CheckExtents(kName, {{"drafts", width - 1}}, kMaxDrafts));
  RETURN_IF_ERROR(CheckExtents(kName, {{"rows", rows}, {"width", width}}, INT_MAX));
  RETURN_IF_ERROR(CheckExtents(kName, {{"candidates", candidates}}, kMaxTopLogprobs));
  RETURN_IF_ERROR(predecessors.Validate());
  RETURN_IF_ERROR(successors.Validate());
  if (predecessors.rows != successors.rows || predecessors.columns != successors.columns) {
    return Invalid(kName, ": its two codebooks differ in shape");
  }
  RETURN_IF_ERROR(CheckExtents(kName, {{"sampleable", sampleable}}, successors.rows));
  return CheckFinite(kName, "pair_scale", pair_scale);
}

absl::Status SelectDraftsBuffers::Check(const SelectDraftsParams& p) const {
  RETURN_IF_ERROR(CheckWeights(p.kName, predecessors, p.predecessors));
  RETURN_IF_ERROR(CheckWeights(p.kName, successors, p.successors));
  const size_t entries = Elements(p.width - 1, p.rows), vocabulary = p.successors.rows;
  return CheckBuffers(p.kName, {{"logits", logits.size(), entries * vocabulary},
                                {"scores", scores.size(), entries},
                                {"hidden", hidden.size(), entries * p.successors.columns},
                                {"samples", samples.size(), entries},
                                {"states", states.size(), RoundUp(states.size(), vocabulary)},
                                {"ids", ids.size(), Elements(p.rows, p.width)}});
}

absl::Status KeepClustersParams::Validate() const {
  RETURN_IF_ERROR(CheckExtents(kName, {{"rows", rows}, {"vocabulary", vocabulary}}));
  RETURN_IF_ERROR(CheckExtents(kName, {{"rows", rows}, {"clusters", clusters}}, INT_MAX / 2));
  RETURN_IF_ERROR(CheckExtents(kName, {{"kept", kept}}, clusters));
  if (vocabulary % clusters == 0) return absl::OkStatus();
  return Invalid(kName, ": the clusters (", clusters, ") must divide the vocabulary");
}

absl::Status KeepClustersBuffers::Check(const KeepClustersParams& p) const {
  return CheckBuffers(p.kName, {{"scores", scores.size(), Elements(p.rows, p.clusters)},
                                {"tokens", tokens.size(), Elements(1, p.vocabulary)},
                                {"logits", logits.size(), Elements(p.rows, p.vocabulary)}});
}

}  // namespace nibble
