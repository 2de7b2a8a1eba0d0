// What the drafters with weights share.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "backend/checkpoint/drafter_weights.h"
#include "backend/checkpoint/four_bit_weights.h"
#include "backend/runtime/blocks/block_parts.h"
#include "backend/runtime/draft/drafter.h"

namespace nibble {

// What a drafter is made from. It lasts as long as the load.
struct DrafterSource {
  const DrafterSpec& spec;
  const DrafterNeeds& needs;
  const Limits& limits;
  const LayerBuilder& build_layers;
  const DrafterWeights& stored;
  const FourBitWeights& weights;  // `loader` reads these.
  Loader& loader;
  std::shared_ptr<const Matrix> embedding, head;
  int target_layers;
  Norm target_norm;  // The target's final norm, for DrafterNeeds::last_residual.
};

// The matrices whose rows the cache's keys and values come from, layer by layer.
std::vector<MatrixSpec> KeyValueMatrices(const DrafterSpec& spec);

// The activations that every such drafter has.
struct DrafterBuffers {
  absl::Status Allocate(Allocator& allocate, const DrafterSpec& spec, const Limits& limits);

  // These have room for the tokens of a step that verifies.
  Scratch scratch;
  Array<Bf16> residual, normed;
  // These have room for the tokens of any step.
  Array<Bf16> normed_taps, features, keys_and_values;
};

// A drafter's layers, its cache and its head, which the two methods of drafting use differently.
class DrafterCore {
 public:
  absl::Status Load(const DrafterSource& source);

  const DrafterBuffers& buffers() const { return buffers_; }
  const Blocks& blocks() const { return blocks_; }
  const Matrix& embedding() const { return *embedding_; }
  const Norm& final_norm() const { return final_norm_; }
  int head_rows() const { return head_.rows(); }

  // `pass` with the drafter's residual stream, scratch and caches, and without adapters. It is
  // valid until the next call.
  Pass OwnPass(const Pass& pass);

  // Returns the projection of a step's taps, in DrafterBuffers::features.
  absl::StatusOr<std::span<Bf16>> ProjectTaps(const Pass& own, std::span<const Bf16> taps) const;
  // Writes every layer's keys and values of x, which has a row for each of the pass's tokens.
  absl::Status AppendKeys(const Pass& own, std::span<const Bf16> x) const;

  absl::Status RunHead(Device& device, std::span<const Bf16> normed, std::span<float> logits) const;
  // The part of DraftRound::logits for these drafts. It is [width - 1][rows][head_rows()].
  std::span<float> Logits(const DraftRound& round, int first_draft, int drafts = 1) const;
  // Samples round.ids[row][draft + 1] from Logits(round, draft).
  absl::Status Sample(const DraftRound& round, int draft) const;

 private:
  absl::Status LoadCacheWriter(const DrafterSource& source);

  ModelSpec decoder_;
  int slots_ = 0, tap_columns_ = 0;
  DrafterBuffers buffers_;
  Blocks blocks_;
  std::vector<int> cache_indices_;  // For each layer, its entry of a step's Pass::caches.
  std::vector<LayerCache> caches_;

  std::vector<Norm> tap_norms_;
  Projection tap_projection_, keys_and_values_;
  std::vector<Norm> key_norms_;
  Array<uint64_t> turns_;

  std::shared_ptr<const Matrix> embedding_;
  Norm final_norm_;
  Projection head_;
  Array<int32_t> head_tokens_;
};

// Each method of drafting has a function that adds its further activations to a count, and one that
// loads it.
void CountChainBuffers(Allocator& count, const DrafterSpec& spec, const Limits& limits);
absl::StatusOr<std::unique_ptr<Drafter>> LoadChainDrafter(const DrafterSource& source);

void CountBlockBuffers(Allocator& count, const DrafterSpec& spec, const Limits& limits);
absl::StatusOr<std::unique_ptr<Drafter>> LoadBlockDrafter(const DrafterSource& source);

}  // namespace nibble
