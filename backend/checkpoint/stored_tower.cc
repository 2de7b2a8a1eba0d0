#include "backend/checkpoint/stored_tower.h"

#include <algorithm>
#include <map>
#include <string>
#include <utility>

#include "backend/checkpoint/formats.h"
#include "backend/checkpoint/tensor_names.h"
#include "backend/checkpoint/unused_tensors.h"
#include "kernels/spec/stored.h"

namespace nibble {
namespace {

// A name's first module, such as "visual.".
std::string RootOf(const std::string& name) { return name.substr(0, name.find('.') + 1); }

// MLX stores a convolution with its channels last.
std::vector<int64_t> WithChannelsLast(std::vector<int64_t> shape) {
  if (shape.size() == 5) std::rotate(shape.begin() + 1, shape.begin() + 2, shape.end());
  return shape;
}

class StoredTower final : public TowerWeights {
 public:
  StoredTower(TensorTable tensors, const Conventions& conventions)
      : tensors_(std::move(tensors)), conventions_(conventions) {
    for (const auto& [name, tensor] : tensors_.all()) {
      const std::string inner = InnerName(name), root = RootOf(inner);
      roots_.emplace(root, name.substr(0, name.size() - inner.size() + root.size()));
    }
    // mlx-vlm gives Qwen's tower the name that Gemma's has.
    if (const auto renamed = roots_.find("vision_tower."); renamed != roots_.end()) {
      roots_.emplace("visual.", renamed->second);
    }
  }

  absl::Status Open(const TowerSpec& tower) {
    const auto read_all = [&] {
      for (const MatrixSpec& spec : tower.Matrices()) RETURN_IF_ERROR(Matrix(spec).status());
      for (const TensorSpec& spec : tower.Tensors()) RETURN_IF_ERROR(Find(spec).status());
      return absl::OkStatus();
    };
    ASSIGN_OR_RETURN(const std::vector<const Tensor*> unused, tensors_.UnusedBy(read_all));
    for (const Tensor* tensor : unused) {
      if (!IsOfTower(*tensor) || IsHarmless(*tensor, tensors_)) continue;
      return tensor->Error("has no place in the tower that config.json describes");
    }
    return absl::OkStatus();
  }

  absl::StatusOr<MatrixSource> Matrix(const MatrixSpec& spec) const override {
    return ReadMatrix(tensors_, conventions_, Stored(spec.name), {spec.rows, spec.columns});
  }

  absl::StatusOr<std::vector<float>> Floats(const TensorSpec& spec) const override {
    ASSIGN_OR_RETURN(const Tensor* tensor, Find(spec));
    ASSIGN_OR_RETURN(const FloatType type, FloatTypeOf(*tensor));
    std::vector<float> values(tensor->bytes.size() / BytesOf(type));
    const bool moves = tensor->shape != spec.shape;
    const int64_t count = std::ssize(values), row = moves ? count / spec.shape[0] : 1;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t place = moves ? i / row * row + i % 3 * (row / 3) + i % row / 3 : i;
      values[place] = FloatAt(tensor->bytes.data(), type, i);
    }
    tensors_.Evict(tensor->bytes);
    return values;
  }

  void Release(const MatrixSource& source) const override {
    for (const auto range : {source.data, source.scales, source.biases, source.zeros}) {
      tensors_.Evict(range);
    }
  }

  absl::Status CheckUnchanged() const override { return tensors_.CheckUnchanged(); }

 private:
  std::string Stored(const std::string& name) const {
    const auto found = roots_.find(RootOf(name));
    return found == roots_.end() ? name : found->second + name.substr(found->first.size());
  }

  absl::StatusOr<const Tensor*> Find(const TensorSpec& spec) const {
    ASSIGN_OR_RETURN(const Tensor* tensor, tensors_.Require(Stored(spec.name)));
    RETURN_IF_ERROR(FloatTypeOf(*tensor).status());
    if (tensor->shape == WithChannelsLast(spec.shape)) return tensor;
    RETURN_IF_ERROR(CheckShape(*tensor, tensor->shape, spec.shape));
    return tensor;
  }

  TensorTable tensors_;
  Conventions conventions_;
  std::map<std::string, std::string> roots_;  // What the checkpoint calls each first module.
};

}  // namespace

absl::StatusOr<std::unique_ptr<TowerWeights>> OpenStoredTower(TensorTable tensors,
                                                              const Conventions& conventions,
                                                              const TowerSpec& tower) {
  auto weights = std::make_unique<StoredTower>(std::move(tensors), conventions);
  RETURN_IF_ERROR(weights->Open(tower));
  return std::unique_ptr<TowerWeights>(std::move(weights));
}

}  // namespace nibble
