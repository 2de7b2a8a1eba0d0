#include "backend/runtime/tower/tower.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

namespace nibble {
namespace {

// A band has at most this many patches, which bounds the scratch and still fills a GPU.
constexpr int kBandPatches = 8192;
// The image pages hold this many of the largest images, and at least kLeastImageTokens.
constexpr int kLargestImages = 4, kLeastImageTokens = 4096;
// A cache's patches are rounded up to this, which is whole pages on every device.
constexpr int kCachePatches = 64;

int BandTokens(const TowerSpec& spec) {
  return std::min(spec.format.max_tokens(), kBandPatches / spec.token_patches());
}

int ImagePages(const TowerSpec& spec) {
  return std::max(kLargestImages * CeilDiv(spec.format.max_tokens(), kImagePageTokens),
                  kLeastImageTokens / kImagePageTokens);
}

}  // namespace

size_t Tower::Inputs::Bytes(const TowerSpec& spec, int tokens) {
  const size_t of_patch = sizeof(PatchPlace) + sizeof(int32_t) + spec.patch_values();
  return tokens * (spec.token_patches() * of_patch + sizeof(int32_t));
}

Tower::Inputs Tower::Inputs::In(std::span<std::byte> block, const TowerSpec& spec, int tokens) {
  const size_t count = tokens, patches = count * spec.token_patches();
  auto* const places = reinterpret_cast<PatchPlace*>(block.data());
  auto* const targets = reinterpret_cast<int32_t*>(places + patches);
  return {{places, patches},
          {targets, count},
          {targets + count, patches},
          {reinterpret_cast<uint8_t*>(targets + count + patches), patches * spec.patch_values()}};
}

absl::Status Tower::Buffers::Allocate(Allocator& allocate, const TowerSpec& spec) {
  const size_t patches = size_t{1} * spec.format.max_tokens() * spec.token_patches();
  const size_t band_tokens = BandTokens(spec), band = band_tokens * spec.token_patches();
  const int query_width = spec.query_heads * spec.head_dim,
            kv_width = spec.kv_heads * spec.head_dim;
  const TowerLayerSpec& layer = spec.layers.front();
  const size_t widest = std::max({spec.patch_values(), spec.hidden_size, query_width,
                                  layer.qkv.front().weight.rows, layer.gate.weight.rows});
  RETURN_IF_ERROR(allocate(inputs, Inputs::Bytes(spec, spec.format.max_tokens())));
  RETURN_IF_ERROR(allocate(residual, patches * spec.hidden_size));
  RETURN_IF_ERROR(allocate(queries, patches * query_width));
  const CacheShape shape{CeilDiv(static_cast<int>(patches), kCachePatches), kCachePatches,
                         spec.kv_heads, spec.head_dim};
  for (Array<std::byte>& cache : caches) RETURN_IF_ERROR(allocate(cache, shape.bytes()));
  RETURN_IF_ERROR(allocate(numbers, patches));
  RETURN_IF_ERROR(allocate(rows, band_tokens));
  RETURN_IF_ERROR(allocate(keys, band * kv_width));
  RETURN_IF_ERROR(allocate(values, band * kv_width));
  RETURN_IF_ERROR(
      allocate(hidden, std::max(band * spec.hidden_size, band_tokens * spec.output_size)));
  RETURN_IF_ERROR(allocate(wide, band * widest));
  RETURN_IF_ERROR(allocate(up, layer.up ? band * layer.up->weight.rows : 0));
  RETURN_IF_ERROR(allocate(spare, layer.gate.bounds ? band * widest : 0));
  return allocate(embeddings, size_t{kImagePageTokens} * ImagePages(spec) * spec.output_size);
}

size_t Tower::WorkspaceBytes(const TowerSpec& spec) {
  Allocator count;
  Buffers().Allocate(count, spec).IgnoreError();
  return count.bytes;
}

absl::StatusOr<std::unique_ptr<Tower>> Tower::Load(Device& device, const TowerSource& source) {
  std::unique_ptr<Tower> tower(new Tower(device, source.spec));
  Allocator allocate{&device};
  RETURN_IF_ERROR(tower->buffers_.Allocate(allocate, source.spec));
  for (Array<std::byte>& staging : tower->staging_) {
    ASSIGN_OR_RETURN(staging, device.AllocateStaging<std::byte>(tower->buffers_.inputs.size()));
  }
  RETURN_IF_ERROR(tower->UploadConstants());
  ASSIGN_OR_RETURN(tower->parts_, TowerParts::Load(device, source));
  return tower;
}

absl::Status Tower::UploadConstants() const {
  std::vector<int32_t> numbers(buffers_.numbers.size());
  std::iota(numbers.begin(), numbers.end(), 0);
  RETURN_IF_ERROR(device_.Upload(std::as_bytes(std::span(numbers)),
                                 std::as_writable_bytes(buffers_.numbers.span())));
  // Every patch sees every other, so a row's position does not matter.
  std::vector<AttentionRow> rows;
  for (int tokens = 1; tokens <= BandTokens(spec_); ++tokens) {
    rows.push_back({.tokens = tokens * spec_.token_patches()});
  }
  return device_.Upload(std::as_bytes(std::span(rows)),
                        std::as_writable_bytes(buffers_.rows.span()));
}

CacheShape Tower::CacheOf(const Band& band) const {
  const int page_tokens = device_.page_tokens();
  return {CeilDiv(band.grid.tokens() * spec_.token_patches(), page_tokens), page_tokens,
          spec_.kv_heads, spec_.head_dim};
}

// The first stage and the last are each about half of another, but all count as a layer.
ImageCapacity Tower::Capacity(double token_operations) const {
  double weights = 0;
  for (const MatrixSpec& matrix : spec_.Matrices()) weights += 1.0 * matrix.rows * matrix.columns;
  const double patches = spec_.token_patches(), layers = static_cast<double>(spec_.layers.size());
  return {.pages = ImagePages(spec_),
          .max_tokens = spec_.format.max_tokens(),
          .token_side = spec_.format.token_side,
          .stages = static_cast<int>(spec_.layers.size()) + 1,
          .unit_cost = 2 * patches * weights / layers / token_operations,
          .attended_token_cost =
              4 * patches * patches * spec_.query_heads * spec_.head_dim / token_operations,
          .two_way = spec_.two_way,
          .grid_positions = !spec_.decoder_axes.empty()};
}

absl::Status Tower::Run(const TowerPiece& piece, int staging) {
  if (piece.begin == 0) RETURN_IF_ERROR(Upload(piece, staging_[staging].span()));
  const int tokens = piece.grid.tokens();
  for (int unit = piece.begin; unit < piece.end;) {
    const int first = unit % tokens;
    const Band band{piece.grid, first,
                    std::min({tokens - first, piece.end - unit, BandTokens(spec_)})};
    RETURN_IF_ERROR(RunStage(unit / tokens, band));
    unit += band.tokens;
  }
  return absl::OkStatus();
}

absl::Status Tower::Upload(const TowerPiece& piece, std::span<std::byte> staging) {
  const int tokens = piece.grid.tokens(), merge = spec_.merge;
  const Inputs inputs = Inputs::In(staging, spec_, tokens);
  auto place = inputs.places.begin();
  for (int token = 0; token < tokens; ++token) {
    inputs.targets[token] =
        piece.pages[token / kImagePageTokens] * kImagePageTokens + token % kImagePageTokens;
    for (int patch = 0; patch < spec_.token_patches(); ++patch) {
      *place++ = {token / piece.grid.columns * merge + patch / merge,
                  token % piece.grid.columns * merge + patch % merge};
    }
  }
  std::ranges::fill(inputs.last_seen, tokens * spec_.token_patches() - 1);
  std::ranges::copy(*piece.pixels, inputs.pixels.begin());
  const size_t bytes = Inputs::Bytes(spec_, tokens);
  return device_.Upload(staging.first(bytes), buffers_.inputs.first(bytes));
}

absl::Status Tower::RunStage(int stage, const Band& band) const {
  if (stage == 0) {
    RETURN_IF_ERROR(Embed(band));
  } else {
    RETURN_IF_ERROR(Attend(stage - 1, band));
    RETURN_IF_ERROR(FeedForward(parts_.layers[stage - 1], band));
  }
  return stage < std::ssize(parts_.layers) ? ProjectHeads(stage, band) : End(band);
}

absl::Status Tower::Embed(const Band& band) const {
  const Inputs inputs = InputsOf(band);
  const std::span<const PatchPlace> places = Part(inputs.places, band, 1);
  const auto patches = static_cast<int>(places.size());
  const int rows = band.grid.rows * spec_.merge, columns = band.grid.columns * spec_.merge;
  const int side = spec_.patch_side;
  const std::span<Bf16> values = buffers_.wide.first(places.size() * spec_.patch_values());
  RETURN_IF_ERROR(Execute(device_,
                          PatchesParams{patches, side, columns * side, rows * side,
                                        spec_.pixel_scale, spec_.pixel_shift},
                          PatchesBuffers{inputs.pixels, places, values}));
  ASSIGN_OR_RETURN(const std::span<Bf16> x, Project(parts_.patches, values, Residual(band)));
  return Execute(device_,
                 AddPositionsParams{patches, spec_.hidden_size, spec_.position_table,
                                    spec_.position_side, rows, columns},
                 AddPositionsBuffers{parts_.positions.span(), places, x});
}

absl::Status Tower::ProjectHeads(int index, const Band& band) const {
  const TowerLayer& layer = parts_.layers[index];
  const int patches = band.tokens * spec_.token_patches(), head_dim = spec_.head_dim;
  const std::array heads = {spec_.query_heads, spec_.kv_heads, spec_.kv_heads};
  const size_t kv_elements = size_t{1} * patches * spec_.kv_heads * head_dim;
  const std::array arrays = {
      Part(buffers_.queries.span(), band, size_t{1} * spec_.query_heads * head_dim),
      buffers_.keys.first(kv_elements), buffers_.values.first(kv_elements)};
  const std::array norms = {&layer.query_norm, &layer.key_norm, &layer.value_norm};
  const std::span<const PatchPlace> places = Part(InputsOf(band).places, band, 1);
  const std::span<const int32_t> positions(&places.data()->row, 2 * places.size());
  const int pairs = head_dim / 2 / spec_.rope_parts;

  ASSIGN_OR_RETURN(const std::span<Bf16> normed, Normed(layer.attention_norm, band));
  std::span<Bf16> joined;
  if (layer.qkv.size() == 1) {
    ASSIGN_OR_RETURN(joined, Project(layer.qkv[0], normed, buffers_.wide.span()));
  }
  for (int part = 0, column = 0; part < 3; ++part) {
    const int width = heads[part] * head_dim;
    const std::span<Bf16> y = arrays[part];
    RETURN_IF_ERROR(joined.empty()
                        ? Project(layer.qkv[part], normed, y).status()
                        : Execute(device_,
                                  CopyRowsParams{patches, width, layer.qkv[0].rows(), width},
                                  CopyRowsBuffers{joined.subspan(column), y}));
    column += width;
    RETURN_IF_ERROR(norms[part]->Run(device_, y, y));
    if (part == 2) break;  // Values do not turn.
    RETURN_IF_ERROR(Execute(
        device_,
        AxialRopeParams{patches, heads[part], head_dim, /*axes=*/2, spec_.rope_parts, pairs, pairs},
        AxialRopeBuffers{y, positions, parts_.turns.span(), parts_.pair_axes.span()}));
  }
  const CacheShape cache = CacheOf(band);
  return Execute(device_, CacheAppendParams{patches, cache},
                 CacheAppendBuffers{arrays[1], arrays[2], Part(buffers_.numbers.span(), band, 1),
                                    buffers_.caches[index % 2].first(cache.bytes())});
}

absl::Status Tower::Attend(int index, const Band& band) const {
  const TowerLayer& layer = parts_.layers[index];
  const CacheShape cache = CacheOf(band);
  const AttentionParams params{.tokens = band.tokens * spec_.token_patches(),
                               .rows = 1,
                               .page_entries = cache.pages,
                               .query_heads = spec_.query_heads,
                               .cache = cache,
                               .scale = spec_.attention_scale};
  const std::span<Bf16> q =
      Part(buffers_.queries.span(), band, size_t{1} * spec_.query_heads * spec_.head_dim);
  const std::span<Bf16> attended = buffers_.wide.first(q.size());
  RETURN_IF_ERROR(Execute(device_, params,
                          AttentionBuffers{.q = q,
                                           .cache = buffers_.caches[index % 2].first(cache.bytes()),
                                           .rows = buffers_.rows.span().subspan(band.tokens - 1, 1),
                                           .pages = buffers_.numbers.first(cache.pages),
                                           .y = attended,
                                           .last_seen = Part(InputsOf(band).last_seen, band, 1)}));
  return AddBranch(layer.output, layer.attention_post_norm, attended, band);
}

absl::Status Tower::FeedForward(const TowerLayer& layer, const Band& band) const {
  ASSIGN_OR_RETURN(const std::span<Bf16> normed, Normed(layer.mlp_norm, band));
  ASSIGN_OR_RETURN(const std::span<Bf16> gates, Project(layer.gate, normed, buffers_.wide.span()));
  if (layer.up.matrix) {
    ASSIGN_OR_RETURN(const std::span<Bf16> ups, Project(layer.up, normed, buffers_.up.span()));
    const int patches = band.tokens * spec_.token_patches();
    RETURN_IF_ERROR(Execute(device_,
                            GatedActivationParams{patches, layer.up.rows(), Activation::kGeluTanh},
                            GatedActivationBuffers{gates, ups, gates}));
  } else {
    RETURN_IF_ERROR(
        Execute(device_, GeluParams{std::ssize(gates), /*exact=*/false}, GeluBuffers{gates}));
  }
  return AddBranch(layer.down, layer.mlp_post_norm, gates, band);
}

absl::Status Tower::End(const Band& band) const {
  std::span<Bf16> x;
  if (parts_.hidden.matrix) {
    ASSIGN_OR_RETURN(const std::span<Bf16> normed, Normed(parts_.final_norm, band));
    ASSIGN_OR_RETURN(x, Project(parts_.hidden, normed, buffers_.wide.span()));
    RETURN_IF_ERROR(Execute(device_, GeluParams{std::ssize(x), /*exact=*/true}, GeluBuffers{x}));
  } else {
    x = buffers_.wide.first(size_t{1} * band.tokens * spec_.hidden_size);
    RETURN_IF_ERROR(Execute(
        device_, PoolParams{band.tokens, spec_.token_patches(), spec_.hidden_size},
        PoolBuffers{Residual(band), parts_.pool_scale.span(), parts_.pool_shift.span(), x}));
    RETURN_IF_ERROR(parts_.final_norm.Run(device_, x, x));
  }
  ASSIGN_OR_RETURN(const std::span<Bf16> y, Project(parts_.output, x, buffers_.hidden.span()));
  const int width = spec_.output_size;
  return Execute(
      device_, CopyRowsParams{band.tokens, width, width, width},
      CopyRowsBuffers{.x = y,
                      .y = buffers_.embeddings.span(),
                      .targets = InputsOf(band).targets.subspan(band.first, band.tokens)});
}

absl::StatusOr<std::span<Bf16>> Tower::Normed(const TowerNorm& norm, const Band& band) const {
  const std::span<Bf16> x = Residual(band), y = buffers_.hidden.first(x.size());
  RETURN_IF_ERROR(norm.Run(device_, x, y));
  return y;
}

absl::Status Tower::AddBranch(const TowerLinear& linear, const TowerNorm& norm,
                              std::span<const Bf16> x, const Band& band) const {
  ASSIGN_OR_RETURN(const std::span<Bf16> branch, Project(linear, x, buffers_.hidden.span()));
  RETURN_IF_ERROR(norm.Run(device_, branch, branch));
  return Execute(device_, AddParams{band.tokens * spec_.token_patches(), spec_.hidden_size},
                 AddBuffers{branch, Residual(band)});
}

}  // namespace nibble
