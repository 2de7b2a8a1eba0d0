// Random weights for benchmarks. An MoE benchmark is realistic only if different tokens choose
// different experts in every layer, which needs each token's embedding to dominate its residual
// stream. So the scaled embedding has a standard deviation of 1, and all layers together add a few
// percent of that variance.
#include <cmath>
#include <functional>
#include <map>
#include <numeric>
#include <string>
#include <vector>

#include "backend/checkpoint/quantize_rule.h"
#include "backend/checkpoint/tensor_checks.h"
#include "backend/checkpoint/tower_weights.h"
#include "backend/checkpoint/weights.h"
#include "base/math.h"

namespace nibble {
namespace {

uint64_t SeedOf(const std::string& name) {
  uint64_t seed = 0;
  for (const unsigned char letter : name) seed = RandomWord(seed, letter);
  return seed;
}

// Random codes of MXFP4, of which each matrix of a bank views another stretch. Drawing every matrix
// anew would take minutes, since no device quantizes to this format.
class RandomMxfp4 {
 public:
  RandomMxfp4(const MatrixShape& shape, float deviation)
      : shape_{shape.rows, shape.columns, WeightFormat::Table(kMxGroup)},
        codes_(shape_.data_bytes() + kStarts) {
    // The codes then have a deviation from 1.5 to 3, as those of a real block do.
    const int exponent = std::ilogb(deviation / 1.5f);
    scales_.assign(shape_.scale_count(), static_cast<std::byte>(127 + exponent));
    const auto code = [&](size_t index) {
      return ToE2M1(ToFloat(RandomWeight(0, std::ldexp(deviation, -exponent), index)));
    };
    for (size_t i = 0; i < codes_.size(); ++i) {
      codes_[i] = static_cast<std::byte>(code(2 * i) | code(2 * i + 1) << 4);
    }
  }

  MatrixSource Of(uint64_t seed) const {
    return {.shape = shape_,
            .data = std::span(codes_).subspan(seed % kStarts, shape_.data_bytes()),
            .scales = scales_,
            .table = kE2M1,
            .layout = Layout::kMxfp4};
  }

 private:
  static constexpr size_t kStarts = 1 << 18;

  MatrixShape shape_;
  std::vector<std::byte> codes_, scales_;
};

class RandomlyDrawn final : public Weights {
 public:
  RandomlyDrawn(const ModelSpec& model, MatrixSource::Quantize quantize, bool mxfp4_experts)
      : quantize_(quantize),
        tied_(model.tied_head),
        final_norm_(model.final_norm.weight.name),
        embedding_deviation_(1 / model.embedding_scale),
        // Each layer has two blocks, and all blocks add at most 4% to the variance.
        block_gain_(0.2f / std::sqrt(2 * static_cast<float>(model.layers.size()))) {
    for (const BankSpec& bank : mxfp4_experts ? model.Banks() : std::vector<BankSpec>()) {
      const int rows = bank.shape.rows, columns = bank.shape.columns;
      if (columns % kMxGroup != 0) continue;
      mxfp4_.try_emplace({rows, columns}, MatrixShape{rows, columns},
                         DeviationOf({bank.name, rows, columns}));
    }
  }

  absl::StatusOr<MatrixSource> Matrix(const MatrixSpec& spec) const override {
    const MatrixSource source =
        WithQuantize({.shape = {spec.rows, spec.columns, WeightFormat::Dense()},
                      .random = MatrixSource::Random{SeedOf(spec.name), DeviationOf(spec)}},
                     spec.role, quantize_);
    RETURN_IF_ERROR(InContext(spec.name, source.Validate()));
    return source;
  }

  absl::StatusOr<BankSource> Bank(const BankSpec& spec) const override {
    ASSIGN_OR_RETURN(MatrixSource source, Matrix({spec.name, spec.shape.rows, spec.shape.columns}));
    const uint64_t seed = source.random->seed;
    const auto mxfp4 = mxfp4_.find({spec.shape.rows, spec.shape.columns});
    BankSource bank{.biases = std::vector<float>(spec.shape.bias_count())};
    for (int index = 0; index < spec.shape.experts * (spec.shape.gated ? 2 : 1); ++index) {
      source.random->seed = RandomWord(seed, index);
      (index < spec.shape.experts ? bank.experts : bank.up)
          .push_back(mxfp4 == mxfp4_.end() ? source : mxfp4->second.Of(source.random->seed));
    }
    return bank;
  }

  absl::StatusOr<std::vector<float>> Vector(const VectorSpec& spec) const override {
    if (spec.constant) return std::vector<float>(spec.size, *spec.constant);
    if (tied_ && spec.name == final_norm_) return TiedFinalNorm(spec);
    const uint64_t seed = SeedOf(spec.name);
    std::vector<float> values(spec.size);
    for (int i = 0; i < spec.size; ++i) {
      values[i] = ValueOf(spec.role, static_cast<float>(RandomWord(seed, i) % 1024) / 1023);
    }
    return values;
  }

  void Release(const MatrixSource&) const override {}
  bool head_is_embedding() const override { return tied_; }

 private:
  // `uniform` is from 0 to 1. The decays are those with which Gated DeltaNet is initialized:
  // a head remembers between one token and a thousand.
  float ValueOf(VectorSpec::Role role, float uniform) const {
    switch (role) {
      case VectorSpec::Role::kBias:
        return 0;
      case VectorSpec::Role::kPostNormWeight:
        return block_gain_;
      case VectorSpec::Role::kConvolution:
        return 2 * uniform - 1;
      case VectorSpec::Role::kDecayLog:
        return std::log(std::lerp(1.0f, 16.0f, uniform));
      case VectorSpec::Role::kDecayBias:
        return std::lerp(std::log(0.001f), std::log(0.1f), uniform);
      default:
        return 1;
    }
  }

  float DeviationOf(const MatrixSpec& spec) const {
    using Role = MatrixSpec::Role;
    if (spec.role == Role::kEmbedding || spec.role == Role::kLayerEmbedding) {
      return embedding_deviation_;
    }
    // A block is two projections deep.
    const float gain = spec.role == Role::kProjection ? std::sqrt(block_gain_) : 1;
    return gain / std::sqrt(static_cast<float>(spec.columns));
  }

  // The final norm of a model with a tied head. It gives the logits a standard deviation of 1,
  // since a soft cap would make larger ones tie, and every caller would get the same token. Its
  // signs vary, or each token would be followed by itself.
  std::vector<float> TiedFinalNorm(const VectorSpec& spec) const {
    const float size = 1 / (embedding_deviation_ * std::sqrt(static_cast<float>(spec.size)));
    const uint64_t seed = SeedOf(spec.name);
    std::vector<float> weights(spec.size);
    for (int i = 0; i < spec.size; ++i) weights[i] = RandomWord(seed, i) % 2 ? size : -size;
    return weights;
  }

  MatrixSource::Quantize quantize_;
  bool tied_;
  std::string final_norm_;
  float embedding_deviation_;
  float block_gain_;  // The deviation that a block adds to the residual stream.
  std::map<std::pair<int, int>, RandomMxfp4> mxfp4_;  // By an expert's rows and columns.
};

// Each product keeps the deviation of its input.
class RandomTower final : public TowerWeights {
 public:
  absl::StatusOr<MatrixSource> Matrix(const MatrixSpec& spec) const override {
    return MatrixSource{.shape = {spec.rows, spec.columns, WeightFormat::Dense()},
                        .random = MatrixSource::Random{SeedOf(spec.name), Deviation(spec.columns)}};
  }

  // A scalar is a bound that never clamps, and a vector is a bias of zeros or a weight of ones.
  absl::StatusOr<std::vector<float>> Floats(const TensorSpec& spec) const override {
    const int64_t count =
        std::accumulate(spec.shape.begin(), spec.shape.end(), int64_t{1}, std::multiplies<>());
    if (spec.shape.empty()) return std::vector{spec.name.ends_with("min") ? -INFINITY : INFINITY};
    std::vector<float> values(count, spec.name.ends_with("bias") ? 0 : 1);
    if (spec.shape.size() == 1) return values;
    const uint64_t seed = SeedOf(spec.name);
    const float deviation = Deviation(count / spec.shape[0]);
    for (int64_t i = 0; i < count; ++i) values[i] = ToFloat(RandomWeight(seed, deviation, i));
    return values;
  }

  void Release(const MatrixSource&) const override {}
  absl::Status CheckUnchanged() const override { return absl::OkStatus(); }

 private:
  static float Deviation(int64_t columns) { return 1 / std::sqrt(static_cast<float>(columns)); }
};

}  // namespace

std::unique_ptr<TowerWeights> RandomTowerWeights() { return std::make_unique<RandomTower>(); }

std::unique_ptr<Weights> RandomWeights(const ModelSpec& model, MatrixSource::Quantize quantize,
                                       bool mxfp4_experts) {
  return std::make_unique<RandomlyDrawn>(model, quantize, mxfp4_experts);
}

}  // namespace nibble
