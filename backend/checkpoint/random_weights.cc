#include <cmath>
#include <string>

#include "backend/checkpoint/quantize_rule.h"
#include "backend/checkpoint/weights.h"
#include "base/math.h"

namespace nibble {
namespace {

uint64_t SeedOf(const std::string& name) {
  uint64_t seed = 0;
  for (const unsigned char letter : name) seed = RandomWord(seed, letter);
  return seed;
}

class RandomlyDrawn final : public Weights {
 public:
  RandomlyDrawn(const ModelSpec& model, MatrixSource::Quantize quantize)
      : quantize_(quantize),
        tied_(model.tied_head),
        projection_gain_(1 / std::sqrt(std::sqrt(4.0f * static_cast<float>(model.layers.size())))) {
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
    BankSource bank;
    for (int index = 0; index < spec.shape.experts * (spec.shape.gated ? 2 : 1); ++index) {
      source.random->seed = RandomWord(seed, index);
      (index < spec.shape.experts ? bank.experts : bank.up).push_back(source);
    }
    return bank;
  }

  absl::StatusOr<std::vector<float>> Vector(const VectorSpec& spec) const override {
    return std::vector<float>(spec.size, spec.role == VectorSpec::Role::kBias ? 0 : 1);
  }

  void Release(const MatrixSource&) const override {}
  bool head_is_embedding() const override { return tied_; }

 private:
  float DeviationOf(const MatrixSpec& spec) const {
    if (spec.role == MatrixSpec::Role::kEmbedding) return 1;
    const float gain = spec.role == MatrixSpec::Role::kHead ? 1 : projection_gain_;
    return gain / std::sqrt(static_cast<float>(spec.columns));
  }

  MatrixSource::Quantize quantize_;
  bool tied_;
  // A block is two projections deep, so all blocks together add less than the embedding.
  float projection_gain_;
};

}  // namespace

std::unique_ptr<Weights> RandomWeights(const ModelSpec& model, MatrixSource::Quantize quantize) {
  return std::make_unique<RandomlyDrawn>(model, quantize);
}

}  // namespace nibble
