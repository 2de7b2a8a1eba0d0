#include "backend/runtime/loader.h"

namespace nibble {

absl::StatusOr<std::unique_ptr<Matrix>> Loader::LoadMatrix(const MatrixSpec& spec) {
  ASSIGN_OR_RETURN(const MatrixSource source, weights_.Matrix(spec));
  absl::StatusOr<std::unique_ptr<Matrix>> matrix = device_.Load(source);
  if (!matrix.ok()) return InContext(spec.name, matrix.status());
  Account({&source, 1}, (*matrix)->bytes());
  return matrix;
}

absl::StatusOr<Array<float>> Loader::LoadVector(const VectorSpec& spec) {
  ASSIGN_OR_RETURN(const std::vector<float> values, weights_.Vector(spec));
  Account({}, values.size() * sizeof(float));
  return device_.CopyOf<float>(values);
}

absl::StatusOr<Array<uint64_t>> Loader::LoadTurns(const Rotation& rotation) {
  for (const auto& [known, turns] : turns_) {
    if (known == rotation) return turns;
  }
  ASSIGN_OR_RETURN(const Array<uint64_t> turns, device_.CopyOf<uint64_t>(rotation.Turns()));
  turns_.emplace_back(rotation, turns);
  return turns;
}

void Loader::Account(std::span<const MatrixSource> sources, size_t device_bytes) {
  weight_bytes_ += static_cast<int64_t>(device_bytes);
  for (const MatrixSource& source : sources) {
    formats_.insert(source.format_name());
    weights_.Release(source);
  }
}

}  // namespace nibble
