#include <spdlog/spdlog.h>

#include <algorithm>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "backend/checkpoint/formats.h"
#include "backend/checkpoint/quantize_rule.h"
#include "backend/checkpoint/safetensors.h"
#include "backend/checkpoint/weight_files.h"
#include "backend/checkpoint/weights.h"
#include "backend/model/config.h"

namespace nibble {
namespace {

class StoredWeights final : public Weights {
 public:
  StoredWeights(TensorTable tensors, const ModelSpec& model, MatrixSource::Quantize quantize)
      : tensors_(std::move(tensors)), quantize_(quantize) {
    // Writers keep either name of a tied pair. A head that is stored as well may differ, and wins.
    const bool has_head = tensors_.Find(model.head.name) != nullptr;
    const bool has_embedding = tensors_.Find(model.embedding.name) != nullptr;
    if (model.tied_head && !(has_head && has_embedding)) {
      shared_name_ = has_head ? model.head.name : model.embedding.name;
    }
  }

  absl::StatusOr<MatrixSource> Matrix(const MatrixSpec& spec) const override {
    MatrixSpec stored = spec;
    if (shared_name_ && spec.role != MatrixSpec::Role::kProjection) stored.name = *shared_name_;
    ASSIGN_OR_RETURN(const MatrixSource source, ReadMatrix(tensors_, stored));
    return WithQuantize(source, spec.role, quantize_);
  }

  absl::StatusOr<BankSource> Bank(const BankSpec& spec) const override {
    return absl::UnimplementedError(spec.name + ": no supported family stores experts");
  }

  absl::StatusOr<std::vector<float>> Vector(const VectorSpec& spec) const override {
    return ReadVector(tensors_, spec);
  }

  void Release(const MatrixSource& source) const override {
    for (const auto range : {source.data, source.scales, source.biases}) tensors_.Evict(range);
  }

  bool head_is_embedding() const override { return shared_name_.has_value(); }

  const TensorTable& tensors() const { return tensors_; }

 private:
  TensorTable tensors_;
  MatrixSource::Quantize quantize_;
  std::optional<std::string> shared_name_;  // Of the tensor that is both embedding and head.
};

absl::StatusOr<TensorTable> OpenTensors(const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(folder));
  std::optional<std::string> index;
  if (std::ranges::count(names, kWeightIndexFile) > 0) {
    ASSIGN_OR_RETURN(index, ReadWholeFile(folder / kWeightIndexFile));
  }
  const absl::StatusOr<WeightFiles> files = ChooseWeightFiles(names, index);
  RETURN_IF_ERROR(InContext(folder.string(), files.status()));
  if (!files->warning.empty()) spdlog::warn("{}: {}", folder.string(), files->warning);
  return TensorTable::Open(folder, files->names);
}

// Weights that the model has no place for may mean a config.json with too few layers, or without
// its biases. transformers loads those too, with a warning.
void WarnOfUnusedTensors(const TensorTable& tensors, const ModelSpec& model) {
  std::set<std::string> used;
  for (const MatrixSpec& matrix : model.Matrices()) used.insert(matrix.name);
  for (const VectorSpec& vector : model.Vectors()) used.insert(vector.name);
  for (const auto& [name, tensor] : tensors.all()) {
    if ((name.ends_with(".weight") || name.ends_with(".bias")) && !used.contains(name)) {
      spdlog::warn("{}: ignoring tensor {} and any others that config.json does not call for",
                   tensor.file, name);
      return;
    }
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<Weights>> OpenWeights(const std::filesystem::path& folder,
                                                     const ModelSpec& model,
                                                     MatrixSource::Quantize quantize) {
  ASSIGN_OR_RETURN(const JsonNode config, ReadModelConfig(folder));
  RETURN_IF_ERROR(CheckQuantizationMethod(config));
  ASSIGN_OR_RETURN(TensorTable tensors, OpenTensors(folder));
  auto weights = std::make_unique<StoredWeights>(std::move(tensors), model, quantize);

  int quantized = 0;
  for (const MatrixSpec& spec : model.Matrices()) {
    ASSIGN_OR_RETURN(const MatrixSource source, weights->Matrix(spec));
    quantized += source.quantize != MatrixSource::Quantize::kNo;
  }
  for (const VectorSpec& spec : model.Vectors()) RETURN_IF_ERROR(weights->Vector(spec).status());

  WarnOfUnusedTensors(weights->tensors(), model);
  if (quantize != MatrixSource::Quantize::kNo && quantized == 0) {
    spdlog::warn(
        "--quantize has no effect: the matrices are quantized already, or their columns are not a "
        "multiple of {}",
        kQuantizeGroup);
  }
  return std::unique_ptr<Weights>(std::move(weights));
}

}  // namespace nibble
