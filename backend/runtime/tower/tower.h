#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <span>

#include "backend/backend.h"
#include "backend/runtime/blocks/allocator.h"
#include "backend/runtime/tower/tower_parts.h"

namespace nibble {

// A vision tower on a device, which encodes one image at a time, in pieces that share steps with
// the decoder's rows. A tower of L layers has L + 1 stages:
//
//   stage 0       embed the patches                      | project layer 0's q, k and v
//   stage s       attention and the MLP of layer s - 1   | project layer s's q, k and v
//   stage L       attention and the MLP of layer L - 1   | merge the patches into embeddings
//
// Only attention reads other patches, and only the keys and values that the stage before wrote. So
// a stage can be cut between any two tokens, and the result does not depend on where. That
// attention is the decoder's kernel, over a paged cache of the tower's own.
class Tower {
 public:
  static absl::StatusOr<std::unique_ptr<Tower>> Load(Device& device, const TowerSource& source);
  static size_t WorkspaceBytes(const TowerSpec& spec);

  const TowerSpec& spec() const { return spec_; }
  int64_t weight_bytes() const { return parts_.bytes; }
  // `token_operations` is the decoder's, as Capacity has it.
  ImageCapacity Capacity(double token_operations) const;
  // [image pages][kImagePageTokens][output_size]
  std::span<const Bf16> embeddings() const { return buffers_.embeddings.span(); }
  std::span<const int32_t> decoder_axes() const { return parts_.decoder_axes.span(); }

  // Enqueues a piece that has been checked. `staging` is the index of the step's Staging.
  absl::Status Run(const TowerPiece& piece, int staging);

 private:
  struct Buffers {
    absl::Status Allocate(Allocator& allocate, const TowerSpec& spec);

    Array<std::byte> inputs;        // Holds an Inputs.
    Array<Bf16> residual, queries;  // These have a row for each patch of the image.
    // Layers take turns with two KV caches, since a stage writes the next layer's while it reads
    // its own.
    std::array<Array<std::byte>, 2> caches;
    // These have room for one band of patches. `spare` takes the clamped input of a product.
    Array<Bf16> keys, values, hidden, wide, up, spare;
    Array<Bf16> embeddings;

    // These two are constant. The numbers from 0 up are both the caches' page table and the
    // patches' slot mapping. Entry i of `rows` is the row of a band of i + 1 tokens.
    Array<int32_t> numbers;
    Array<AttentionRow> rows;
  };

  // What is uploaded for an image, in one copy.
  struct Inputs {
    static size_t Bytes(const TowerSpec& spec, int tokens);
    static Inputs In(std::span<std::byte> block, const TowerSpec& spec, int tokens);

    std::span<PatchPlace> places;  // [patches]
    std::span<int32_t> targets;    // [tokens]: each one's row of the embeddings
    std::span<int32_t> last_seen;  // [patches]: each sees as far as the image's last.
    std::span<uint8_t> pixels;
  };

  // Consecutive tokens of the image that go through a stage together.
  struct Band {
    ImageGrid grid;
    int first, tokens;
  };

  Tower(Device& device, TowerSpec spec) : device_(device), spec_(std::move(spec)) {}

  absl::Status UploadConstants() const;
  absl::Status Upload(const TowerPiece& piece, std::span<std::byte> staging);
  absl::Status RunStage(int stage, const Band& band) const;
  absl::Status Embed(const Band& band) const;
  absl::Status ProjectHeads(int layer, const Band& band) const;
  absl::Status Attend(int layer, const Band& band) const;
  absl::Status FeedForward(const TowerLayer& layer, const Band& band) const;
  absl::Status End(const Band& band) const;

  // The band's part of an array with `width` elements for each patch.
  template <class T>
  std::span<T> Part(std::span<T> all, const Band& band, size_t width) const {
    width *= spec_.token_patches();
    return all.subspan(band.first * width, band.tokens * width);
  }
  std::span<Bf16> Residual(const Band& band) const {
    return Part(buffers_.residual.span(), band, spec_.hidden_size);
  }
  CacheShape CacheOf(const Band& band) const;
  Inputs InputsOf(const Band& band) const {
    return Inputs::In(buffers_.inputs.span(), spec_, band.grid.tokens());
  }
  absl::StatusOr<std::span<Bf16>> Project(const TowerLinear& linear, std::span<const Bf16> x,
                                          std::span<Bf16> room) const {
    return linear.Run(device_, x, room, buffers_.spare.span());
  }
  // Returns the normed residual, in Buffers::hidden.
  absl::StatusOr<std::span<Bf16>> Normed(const TowerNorm& norm, const Band& band) const;
  // Adds norm(linear(x)) to the residual.
  absl::Status AddBranch(const TowerLinear& linear, const TowerNorm& norm, std::span<const Bf16> x,
                         const Band& band) const;

  Device& device_;
  const TowerSpec spec_;
  TowerParts parts_;
  Buffers buffers_;
  std::array<Array<std::byte>, Backend::kMaxOutstanding> staging_;  // As Buffers::inputs.
};

}  // namespace nibble
