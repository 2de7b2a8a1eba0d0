#include "backend/runtime/plain_blocks.h"

#include <optional>
#include <type_traits>
#include <utility>

#include "backend/runtime/execute.h"

namespace nibble {
namespace {

std::span<Bf16> Take(const Array<Bf16>& scratch, int rows, int columns) {
  return scratch.first(static_cast<size_t>(rows) * columns);
}

class Norm {
 public:
  static absl::StatusOr<Norm> Load(const NormSpec& spec, Loader& loader) {
    Norm norm;
    norm.eps_ = spec.eps;
    ASSIGN_OR_RETURN(norm.weight_, loader.LoadVector(spec.weight));
    return norm;
  }

  int columns() const { return static_cast<int>(weight_.size()); }

  absl::Status Run(Device& device, std::span<const Bf16> x, std::span<Bf16> y) const {
    const auto rows = static_cast<int>(x.size() / weight_.size());
    return Execute(device, RmsNormParams{rows, columns(), eps_},
                   RmsNormBuffers{x, weight_.span(), y});
  }

 private:
  Array<float> weight_;
  float eps_ = 0;
};

class Projection {
 public:
  Projection() = default;
  explicit Projection(std::shared_ptr<const Matrix> matrix) : matrix_(std::move(matrix)) {}

  static absl::StatusOr<Projection> Load(const ProjectionSpec& spec, Loader& loader) {
    Projection projection;
    ASSIGN_OR_RETURN(projection.matrix_, loader.LoadMatrix(spec.weight));
    if (spec.bias) {
      ASSIGN_OR_RETURN(projection.bias_, loader.LoadVector(*spec.bias));
    }
    return projection;
  }

  template <class Output>
  absl::Status Run(Device& device, std::span<const Bf16> x, std::span<Output> y) const {
    const MatrixShape& shape = matrix_->shape();
    const auto tokens = static_cast<int>(x.size() / shape.columns);
    const FloatType output = std::is_same_v<Output, float> ? FloatType::kF32 : FloatType::kBf16;
    ASSIGN_OR_RETURN(const auto spec,
                     LinearSpec::Create({tokens, shape, bias_.size() > 0, output}));
    return device.Execute(device.Compile(spec),
                          {x, matrix_.get(), bias_.span(), std::as_writable_bytes(y)});
  }

 private:
  std::shared_ptr<const Matrix> matrix_;
  Array<float> bias_;
};

// residual += projection(x), by way of scratch.hidden.
absl::Status AddProjected(const Pass& pass, const Projection& projection, std::span<const Bf16> x) {
  const std::span<Bf16> projected = pass.scratch.hidden.first(pass.residual.size());
  RETURN_IF_ERROR(projection.Run(pass.device, x, projected));
  const auto columns = static_cast<int>(projected.size() / pass.tokens);
  return Execute(pass.device, AddParams{pass.tokens, columns},
                 AddBuffers{projected, pass.residual});
}

struct EmbeddingBlock final : Block {
  absl::Status Run(const Pass& pass) override {
    const auto recent_count = static_cast<int>(pass.recent.size());
    return Execute(pass.device, EmbeddingParams{pass.tokens, matrix->shape(), recent_count},
                   EmbeddingBuffers{pass.ids, pass.recent, matrix.get(), pass.residual});
  }

  std::shared_ptr<const Matrix> matrix;
};

struct AttentionBlock final : Block {
  absl::Status Run(const Pass& pass) override {
    Device& device = pass.device;
    const Scratch& scratch = pass.scratch;
    const LayerCache& cache = pass.caches[layer];
    const std::span<Bf16> normed = scratch.hidden.first(pass.residual.size());
    const std::span<Bf16> q = Take(scratch.query, pass.tokens, spec.query_heads * spec.head_dim);
    const std::span<Bf16> k = Take(scratch.key, pass.tokens, spec.kv_heads * spec.head_dim);
    const std::span<Bf16> v = scratch.value.first(k.size());
    const std::span<Bf16> attended = scratch.attended.first(q.size());

    RETURN_IF_ERROR(norm.Run(device, pass.residual, normed));
    RETURN_IF_ERROR(query.Run(device, normed, q));
    RETURN_IF_ERROR(key.Run(device, normed, k));
    RETURN_IF_ERROR(value.Run(device, normed, v));
    RETURN_IF_ERROR(NormAndRotate(pass, query_norm, spec.query_heads, q));
    RETURN_IF_ERROR(NormAndRotate(pass, key_norm, spec.kv_heads, k));
    RETURN_IF_ERROR(Execute(device, CacheAppendParams{pass.tokens, cache.shape},
                            CacheAppendBuffers{k, v, cache.places, cache.data}));
    const AttentionParams attention{.tokens = pass.tokens,
                                    .rows = pass.rows,
                                    .decode_rows = pass.decode_rows,
                                    .page_entries = static_cast<int>(cache.pages.size()),
                                    .query_heads = spec.query_heads,
                                    .cache = cache.shape,
                                    .scale = spec.scale,
                                    .window = spec.window};
    RETURN_IF_ERROR(Execute(device, attention,
                            AttentionBuffers{q, cache.data, cache.rows, cache.pages, attended}));
    return AddProjected(pass, output, attended);
  }

  absl::Status NormAndRotate(const Pass& pass, const std::optional<Norm>& head_norm, int heads,
                             std::span<Bf16> x) const {
    if (head_norm) RETURN_IF_ERROR(head_norm->Run(pass.device, x, x));
    return Execute(pass.device, RopeParams{pass.tokens, heads, spec.rotation},
                   RopeBuffers{x, pass.positions, turns.span(), x});
  }

  AttentionLayerSpec spec;
  int layer = 0;
  Norm norm;
  Projection query, key, value, output;
  std::optional<Norm> query_norm, key_norm;
  Array<uint64_t> turns;
};

struct FeedForwardBlock final : Block {
  absl::Status Run(const Pass& pass) override {
    const std::span<Bf16> normed = pass.scratch.hidden.first(pass.residual.size());
    const std::span<Bf16> gates = Take(pass.scratch.gate, pass.tokens, width);
    const std::span<Bf16> ups = Take(pass.scratch.up, pass.tokens, width);

    RETURN_IF_ERROR(norm.Run(pass.device, pass.residual, normed));
    RETURN_IF_ERROR(gate.Run(pass.device, normed, gates));
    RETURN_IF_ERROR(up.Run(pass.device, normed, ups));
    RETURN_IF_ERROR(Execute(pass.device, GatedActivationParams{pass.tokens, width, activation},
                            GatedActivationBuffers{gates, ups, gates}));
    return AddProjected(pass, down, gates);
  }

  int width = 0;
  Activation activation = Activation::kSilu;
  Norm norm;
  Projection gate, up, down;
};

struct PlainHead final : Head {
  absl::Status Run(const Pass& pass, const HeadSlice& slice) override {
    const std::span<Bf16> normed = Take(pass.scratch.hidden, slice.rows, norm.columns());
    std::span<const Bf16> x = pass.residual;
    if (!slice.sources.empty()) {
      RETURN_IF_ERROR(Execute(pass.device, GatherParams{pass.tokens, slice.rows, norm.columns()},
                              GatherBuffers{pass.residual, slice.sources, normed}));
      x = normed;
    }
    RETURN_IF_ERROR(norm.Run(pass.device, x, normed));
    return projection.Run(pass.device, normed, slice.logits);
  }

  Norm norm;
  Projection projection;
};

}  // namespace

std::unique_ptr<Block> MakeEmbeddingBlock(std::shared_ptr<const Matrix> matrix) {
  auto block = std::make_unique<EmbeddingBlock>();
  block->matrix = std::move(matrix);
  return block;
}

absl::StatusOr<std::unique_ptr<Block>> MakeAttentionBlock(const AttentionLayerSpec& spec, int layer,
                                                          Loader& loader) {
  auto block = std::make_unique<AttentionBlock>();
  block->spec = spec;
  block->layer = layer;
  ASSIGN_OR_RETURN(block->norm, Norm::Load(spec.norm, loader));
  ASSIGN_OR_RETURN(block->query, Projection::Load(spec.query, loader));
  ASSIGN_OR_RETURN(block->key, Projection::Load(spec.key, loader));
  ASSIGN_OR_RETURN(block->value, Projection::Load(spec.value, loader));
  ASSIGN_OR_RETURN(block->output, Projection::Load(spec.output, loader));
  if (spec.query_norm) {
    ASSIGN_OR_RETURN(block->query_norm, Norm::Load(*spec.query_norm, loader));
  }
  if (spec.key_norm) {
    ASSIGN_OR_RETURN(block->key_norm, Norm::Load(*spec.key_norm, loader));
  }
  ASSIGN_OR_RETURN(block->turns, loader.LoadTurns(spec.rotation));
  return block;
}

absl::StatusOr<std::unique_ptr<Block>> MakeFeedForwardBlock(const FeedForwardLayerSpec& spec,
                                                            Loader& loader) {
  auto block = std::make_unique<FeedForwardBlock>();
  block->width = spec.width;
  block->activation = spec.activation;
  ASSIGN_OR_RETURN(block->norm, Norm::Load(spec.norm, loader));
  ASSIGN_OR_RETURN(block->gate, Projection::Load(spec.gate, loader));
  ASSIGN_OR_RETURN(block->up, Projection::Load(spec.up, loader));
  ASSIGN_OR_RETURN(block->down, Projection::Load(spec.down, loader));
  return block;
}

absl::StatusOr<std::unique_ptr<Head>> MakeHead(const NormSpec& norm,
                                               std::shared_ptr<const Matrix> matrix,
                                               Loader& loader) {
  auto head = std::make_unique<PlainHead>();
  ASSIGN_OR_RETURN(head->norm, Norm::Load(norm, loader));
  head->projection = Projection(std::move(matrix));
  return head;
}

absl::StatusOr<Blocks> BuildPlainLayers(const ModelSpec& spec, Loader& loader, const Limits&) {
  Blocks blocks;
  for (size_t i = 0; i < spec.layers.size(); ++i) {
    const LayerSpec& layer = spec.layers[i];
    ASSIGN_OR_RETURN(blocks.emplace_back(),
                     MakeAttentionBlock(layer.attention, static_cast<int>(i), loader));
    ASSIGN_OR_RETURN(blocks.emplace_back(), MakeFeedForwardBlock(layer.feed_forward, loader));
  }
  return blocks;
}

}  // namespace nibble
