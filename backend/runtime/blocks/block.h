// A model is a list of blocks, and a step is one Pass through them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "backend/model/model_spec.h"
#include "backend/runtime/blocks/loader.h"
#include "backend/runtime/blocks/scratch.h"
#include "kernels/spec/device.h"
#include "kernels/spec/recurrence.h"

namespace nibble {

// The upper bounds of every pass, which are fixed before any block is built.
struct Limits {
  int slots = 0;             // The sequences in a step.
  int max_batch_tokens = 0;  // The tokens in a step, with padding. It is at least `slots`.
  int max_context = 0;       // The positions of a sequence. The cache may allow fewer.
  int head_rows = 0;         // The rows of one HeadSlice, from `slots` to `max_batch_tokens`.
  int cache_groups = 0;      // Page tables in a row.
  int page_entries = 0;      // The size of LayerCache::pages, in every pass.
  int adapters = 0;
  int max_drafts = 0;  // The drafts of a row. It is 0 without a drafter.
  int draft_positions =
      0;  // The tokens of a step that verifies, with padding. At most `head_rows`.
  KvFormat kv_format = KvFormat::kBf16;  // That of every LayerCache.
  bool images = false;                   // Whether a row may have images.
};

// A layer's keys and values, and where one step's rows have theirs. The spans are device memory.
// Other layers keep pages of other shapes in `data` too. The entries of a row's page table that lie
// wholly before its window do not exist, so AttentionRow::first_page may be negative.
struct LayerCache {
  CacheShape shape;
  std::span<std::byte> data;           // [shape.bytes()]
  std::span<const int32_t> places;     // [tokens], as CacheAppendBuffers::places
  std::span<const AttentionRow> rows;  // [rows]
  std::span<const int32_t> pages;      // [Limits::page_entries]; the rows' part is valid
  std::span<const float> scales{};     // As CacheAppendBuffers::scales.
};

// The recurrent layers' states, and where one step's rows have theirs. The spans are device memory.
// A row of several decode tokens has one RecurrentRow with them all, and padding for the rest.
struct States {
  StatePool pool{};
  std::span<std::byte> data;           // [pool.bytes()]: the memory of every LayerCache too
  std::span<const RecurrentRow> rows;  // [rows]
  std::span<const int32_t> pages;      // As LayerCache::pages.
  std::span<const int> first_cells;    // By layer, in host memory: RecurrenceParams::first_cell.
  std::span<Bf16> log;  // As RecurrenceCommitBuffers::log. It is empty unless the step verifies.
};

// What a step's images change in the decoder. The spans are device memory, and all are empty in a
// step that has no token of an image.
struct PassImages {
  static constexpr int kAxes = 3;

  std::span<const Bf16> embeddings;  // Every image page.
  std::span<const int32_t> sources;  // [tokens]: the row of those that replaces a token's, or -1.
  // With M-RoPE these two take the place of Pass::positions: see TowerSpec::decoder_axes.
  std::span<const int32_t> grid_positions;  // [tokens][kAxes]
  std::span<const int32_t> pair_axes;
  // With two-way images, this is AttentionBuffers::last_seen in the layers with a sliding window.
  std::span<const int32_t> last_seen;

  std::span<const int32_t> LastSeen(const AttentionLayerSpec& layer) const {
    return layer.window > 0 ? last_seen : std::span<const int32_t>();
  }
};

// One step's geometry. The spans are device memory, which the host must not read.
//
// Decode rows come first: row i < decode_rows begins at token i * width. In a CUDA graph all rows
// are decode rows, and the last may be padding: a valid id, position 0, place -1 and an
// AttentionRow of no tokens. A padding token's activations may hold anything, NaN included.
struct Pass {
  Device& device;
  int tokens, rows, decode_rows;

  std::span<const int32_t> ids;        // [tokens], as EmbeddingBuffers::ids
  std::span<const int32_t> recent;     // [slots], as EmbeddingBuffers::recent
  std::span<const int32_t> positions;  // [tokens]: of RoPE, which may lag those in the cache

  std::span<Bf16> residual;  // [tokens][hidden_size]
  const Scratch& scratch;
  // One entry for each layer. A layer that shares an earlier layer's KV cache has that layer's
  // entry. A block must keep nothing of it from one Run to the next.
  std::span<const LayerCache> caches;
  States states;         // Empty without recurrent layers, whose entries in `caches` are empty too.
  bool chained = false;  // As AttentionParams::chained.

  // Both are empty if no token has an adapter. Otherwise each token but padding is in one group.
  std::span<const AdapterGroup> adapter_groups;
  std::span<const int32_t> adapters;  // [tokens]

  // If true, the residual stream is a copy of only those tokens whose logits are wanted, so nothing
  // that an earlier block prepared applies to it. Such a pass has no attention rows.
  bool gathered = false;

  // The tokens that each decode row has room for: 1, or more in a step that verifies drafts. Those
  // past AttentionRow::tokens are padding.
  int width = 1;

  // [tokens][the projections' columns], for a drafter's block whose spec has `input_is_given`.
  std::span<const Bf16> given_input;

  PassImages images;
};

// Half of a layer, or the embedding. A block owns its weights, and must not outlive their device.
class Block {
 public:
  virtual ~Block() = default;

  // Enqueues the block's kernels, which update pass.residual. It may be called inside
  // Device::Record: so it only compiles and executes, and its launches depend on nothing but
  // `pass`.
  virtual absl::Status Run(const Pass& pass) = 0;
};

// Some of a step's positions whose logits are wanted.
struct HeadSlice {
  int rows;
  std::span<const int32_t> sources;  // [rows]: the token of each. Empty for every token in turn.
  std::span<float> logits;           // [rows][vocabulary_size]
};

// The final norm and the LM head. It leaves pass.residual alone, and runs once for each slice, or
// not at all.
class Head {
 public:
  virtual ~Head() = default;
  virtual absl::Status Run(const Pass& pass, const HeadSlice& slice) = 0;
};

using Blocks = std::vector<std::unique_ptr<Block>>;

// Makes the blocks between the embedding and the head, in order. It is called once, before the
// cache is sized, and may allocate scratch of its own. The blocks must not keep `loader`. The
// last is all that follows the last layer's attention or recurrence, and may get a gathered Pass.
using LayerBuilder = std::function<absl::StatusOr<Blocks>(const ModelSpec& spec, Loader& loader,
                                                          const Limits& limits)>;

}  // namespace nibble
