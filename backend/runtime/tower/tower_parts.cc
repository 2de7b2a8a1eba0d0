#include "backend/runtime/tower/tower_parts.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace nibble {
namespace {

absl::Status Clamp(Device& device, float low, float high, std::span<const Bf16> x,
                   std::span<Bf16> y) {
  return Execute(device, ClampParams{std::ssize(x), low, high}, ClampBuffers{x, y});
}

// A convolution over copies of an image is the sum of its frames' weights over one. This returns
// that sum, with its columns in the order of PatchesBuffers::y.
std::vector<float> AsPatchMatrix(std::span<const float> convolution,
                                 const std::vector<int64_t>& shape) {
  const int64_t frames = shape[2], pixels = shape[3] * shape[4];
  std::vector<float> matrix(convolution.size() / frames);
  for (int64_t i = 0; i < std::ssize(convolution); ++i) {
    const int64_t plane = i / pixels / frames;  // One channel of one row.
    matrix[(plane / 3 * pixels + i % pixels) * 3 + plane % 3] += convolution[i];
  }
  return matrix;
}

class PartLoader {
 public:
  PartLoader(Device& device, const TowerSource& source)
      : device_(device), spec_(source.spec), weights_(*source.weights) {}

  absl::StatusOr<TowerParts> LoadAll() && {
    RETURN_IF_ERROR(LoadEmbedding());
    RETURN_IF_ERROR(LoadRope());
    for (const TowerLayerSpec& layer : spec_.layers) {
      RETURN_IF_ERROR(Load(layer, parts_.layers.emplace_back()));
    }
    RETURN_IF_ERROR(
        std::visit([this](const auto& ending) { return LoadEnding(ending); }, spec_.ending));
    if (!spec_.decoder_axes.empty()) RETURN_IF_ERROR(Put(spec_.decoder_axes, parts_.decoder_axes));
    return std::move(parts_);
  }

 private:
  absl::StatusOr<std::vector<float>> Finite(const TensorSpec& spec) const {
    ASSIGN_OR_RETURN(std::vector<float> values, weights_.Floats(spec));
    if (std::ranges::all_of(values, [](float value) { return std::isfinite(value); }))
      return values;
    return Invalid("tensor ", spec.name, " holds NaN or infinity");
  }

  template <class T>
  absl::Status Put(const std::vector<T>& values, Array<T>& array) {
    parts_.bytes += static_cast<int64_t>(values.size() * sizeof(T));
    ASSIGN_OR_RETURN(array, device_.CopyOf<T>(values));
    return absl::OkStatus();
  }

  absl::Status Put(const MatrixSource& source, TowerLinear& linear) {
    ASSIGN_OR_RETURN(linear.matrix, device_.Load(source));
    parts_.bytes += static_cast<int64_t>(linear.matrix->bytes());
    return absl::OkStatus();
  }

  absl::Status Load(const TensorSpec& spec, Array<float>& array) {
    ASSIGN_OR_RETURN(const std::vector<float> values, Finite(spec));
    return Put(values, array);
  }

  absl::Status Load(const TowerNormSpec& spec, TowerNorm& norm) {
    norm = {spec.size, spec.eps};
    RETURN_IF_ERROR(Load(spec.weight, norm.weight));
    return Load(spec.bias, norm.bias);
  }

  absl::Status Load(const TowerLinearSpec& spec, TowerLinear& linear) {
    ASSIGN_OR_RETURN(const MatrixSource source, weights_.Matrix(spec.weight));
    RETURN_IF_ERROR(InContext(spec.weight.name, Put(source, linear)));
    weights_.Release(source);
    RETURN_IF_ERROR(Load(spec.bias, linear.bias));
    if (!spec.bounds) return absl::OkStatus();
    std::array<float, 4>& bounds = linear.bounds.emplace();
    for (size_t i = 0; i < bounds.size(); ++i) {
      ASSIGN_OR_RETURN(const std::vector<float> scalar, weights_.Floats((*spec.bounds)[i]));
      bounds[i] = scalar[0];
    }
    if (bounds[0] <= bounds[1] && bounds[2] <= bounds[3]) return absl::OkStatus();
    return Invalid("the bounds that clamp ", spec.weight.name, " are NaN or out of order");
  }

  template <class Spec, class Part>
  absl::Status Load(const std::optional<Spec>& spec, Part& part) {
    return spec ? Load(*spec, part) : absl::OkStatus();
  }

  absl::Status Load(const TowerLayerSpec& spec, TowerLayer& layer) {
    RETURN_IF_ERROR(Load(spec.attention_norm, layer.attention_norm));
    for (const TowerLinearSpec& linear : spec.qkv) {
      RETURN_IF_ERROR(Load(linear, layer.qkv.emplace_back()));
    }
    RETURN_IF_ERROR(Load(spec.query_norm, layer.query_norm));
    RETURN_IF_ERROR(Load(spec.key_norm, layer.key_norm));
    RETURN_IF_ERROR(Load(spec.value_norm, layer.value_norm));
    RETURN_IF_ERROR(Load(spec.output, layer.output));
    RETURN_IF_ERROR(Load(spec.attention_post_norm, layer.attention_post_norm));
    RETURN_IF_ERROR(Load(spec.mlp_norm, layer.mlp_norm));
    RETURN_IF_ERROR(Load(spec.gate, layer.gate));
    RETURN_IF_ERROR(Load(spec.up, layer.up));
    RETURN_IF_ERROR(Load(spec.down, layer.down));
    return Load(spec.mlp_post_norm, layer.mlp_post_norm);
  }

  absl::Status LoadPatches(const MatrixSpec& matrix) {
    return Load(TowerLinearSpec{matrix}, parts_.patches);
  }

  absl::Status LoadPatches(const TensorSpec& convolution) {
    ASSIGN_OR_RETURN(const std::vector<float> values, Finite(convolution));
    const std::vector<float> matrix = AsPatchMatrix(values, convolution.shape);
    return Put(
        {.shape = {spec_.hidden_size, spec_.patch_values(), WeightFormat::Dense(FloatType::kF32)},
         .data = std::as_bytes(std::span(matrix))},
        parts_.patches);
  }

  absl::Status LoadEmbedding() {
    RETURN_IF_ERROR(
        std::visit([this](const auto& weight) { return LoadPatches(weight); }, spec_.patch_weight));
    RETURN_IF_ERROR(Load(spec_.patch_bias, parts_.patches.bias));

    ASSIGN_OR_RETURN(const std::vector<float> table, Finite(spec_.positions));
    std::vector<Bf16> rounded(table.size());
    std::ranges::transform(table, rounded.begin(), [](float value) { return ToBf16(value); });
    return Put(rounded, parts_.positions);
  }

  // Each axis has the frequencies of an ordinary RoPE over half a head.
  absl::Status LoadRope() {
    const int half = spec_.head_dim / 2;
    const std::vector<uint64_t> of_axis = Rotation{half, half, half, spec_.rope_theta}.Turns();
    std::vector<uint64_t> turns = of_axis;
    turns.insert(turns.end(), of_axis.begin(), of_axis.end());
    const int first_axis = spec_.rope_parts == 1 ? 0 : 1;
    std::vector<int32_t> axes(of_axis.size(), first_axis);
    axes.resize(turns.size(), 1 - first_axis);
    RETURN_IF_ERROR(Put(turns, parts_.turns));
    return Put(axes, parts_.pair_axes);
  }

  absl::Status LoadEnding(const PatchMergerSpec& merger) {
    RETURN_IF_ERROR(Load(merger.norm, parts_.final_norm));
    RETURN_IF_ERROR(Load(merger.hidden, parts_.hidden));
    return Load(merger.output, parts_.output);
  }

  absl::Status LoadEnding(const PatchPoolerSpec& pooler) {
    const size_t size = spec_.hidden_size;
    ASSIGN_OR_RETURN(std::vector<float> scale,
                     pooler.scale ? Finite(*pooler.scale) : std::vector<float>(size, 1));
    ASSIGN_OR_RETURN(std::vector<float> shift,
                     pooler.bias ? Finite(*pooler.bias) : std::vector<float>(size, 0));
    for (size_t i = 0; i < size; ++i) {
      shift[i] *= -scale[i];
      scale[i] *= pooler.factor;
    }
    RETURN_IF_ERROR(Put(scale, parts_.pool_scale));
    RETURN_IF_ERROR(Put(shift, parts_.pool_shift));
    RETURN_IF_ERROR(Load(pooler.norm, parts_.final_norm));
    return Load(pooler.output, parts_.output);
  }

  Device& device_;
  const TowerSpec& spec_;
  const TowerWeights& weights_;
  TowerParts parts_;
};

}  // namespace

absl::Status TowerNorm::Run(Device& device, std::span<const Bf16> x, std::span<Bf16> y) const {
  if (size == 0) return absl::OkStatus();
  const auto rows = static_cast<int>(x.size() / size);
  if (bias.size() > 0) {
    return Execute(device, LayerNormParams{rows, size, eps},
                   LayerNormBuffers{x, weight.span(), bias.span(), y});
  }
  return Execute(device, RmsNormParams{rows, size, eps, /*weighted=*/weight.size() > 0},
                 RmsNormBuffers{x, weight.span(), y});
}

absl::StatusOr<std::span<Bf16>> TowerLinear::Run(Device& device, std::span<const Bf16> x,
                                                 std::span<Bf16> room,
                                                 std::span<Bf16> spare) const {
  const size_t tokens = x.size() / matrix->shape().columns;
  const std::span<Bf16> y = room.first(tokens * rows());
  if (bounds) {
    RETURN_IF_ERROR(Clamp(device, (*bounds)[0], (*bounds)[1], x, spare.first(x.size())));
    x = spare.first(x.size());
  }
  ASSIGN_OR_RETURN(const auto spec, LinearSpec::Create({static_cast<int>(tokens), matrix->shape(),
                                                        bias.size() > 0}));
  RETURN_IF_ERROR(device.Execute(device.Compile(spec),
                                 {x, matrix.get(), bias.span(), std::as_writable_bytes(y)}));
  if (bounds) RETURN_IF_ERROR(Clamp(device, (*bounds)[2], (*bounds)[3], y, y));
  return y;
}

absl::StatusOr<TowerParts> TowerParts::Load(Device& device, const TowerSource& source) {
  absl::StatusOr<TowerParts> parts = PartLoader(device, source).LoadAll();
  RETURN_IF_ERROR(source.weights->CheckUnchanged());
  return parts;
}

}  // namespace nibble
