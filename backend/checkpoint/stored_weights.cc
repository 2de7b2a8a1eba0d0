#include "backend/checkpoint/stored_weights.h"

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "backend/checkpoint/banks.h"
#include "backend/checkpoint/cache_scales.h"
#include "backend/checkpoint/formats.h"
#include "backend/checkpoint/joined_parts.h"
#include "backend/checkpoint/quantize_rule.h"
#include "backend/checkpoint/safetensors.h"
#include "backend/checkpoint/tensor_names.h"
#include "backend/checkpoint/unused_tensors.h"
#include "base/check.h"

namespace nibble {
namespace {

class StoredWeights final : public Weights {
 public:
  StoredWeights(TensorTable tensors, const Conventions& conventions, const ModelSpec& model,
                MatrixSource::Quantize quantize)
      : tensors_(std::move(tensors)),
        names_(tensors_),
        conventions_(conventions),
        quantize_(quantize) {
    // A tied embedding and head may be stored under either name. If both are stored they may
    // differ, and then each is used.
    const bool has_head = FindWeights(tensors_, names_.Stored(model.head.name)) != nullptr;
    const bool has_embedding =
        FindWeights(tensors_, names_.Stored(model.embedding.name)) != nullptr;
    if (model.tied_head && !(has_head && has_embedding)) {
      shared_name_ = has_head ? model.head.name : model.embedding.name;
    }
    // mlx-lm stores 1 + w for the norms of the models whose convolutions it transposes. The
    // convolutions' shape is the only sign of that.
    offsets_added_ = std::ranges::any_of(model.layers, [&](const LayerSpec& layer) {
      if (!layer.has_recurrence()) return false;
      const Tensor* tensor = tensors_.Find(names_.Stored(layer.recurrence().convolution.name));
      return tensor != nullptr && IsMlxConvolution(*tensor);
    });
  }

  // Checks every tensor of `model`, keeps its banks, and refuses tensors that it has no place for.
  absl::Status Open(const ModelSpec& model);

  absl::StatusOr<MatrixSource> Matrix(const MatrixSpec& spec) const override {
    if (const MatrixSource* part = joined_parts_.Find(spec)) return *part;
    const bool shared = shared_name_ && (spec.role == MatrixSpec::Role::kEmbedding ||
                                         spec.role == MatrixSpec::Role::kHead);
    ASSIGN_OR_RETURN(const MatrixSource source,
                     Explain(ReadMatrix(tensors_, conventions_,
                                        names_.Stored(shared ? *shared_name_ : spec.name),
                                        {spec.rows, spec.columns})));
    const bool looked_up =
        spec.role == MatrixSpec::Role::kEmbedding || spec.role == MatrixSpec::Role::kLayerEmbedding;
    if (looked_up && !source.ColumnOrder().empty()) {
      return Invalid(spec.name, " is an embedding in activation order", kUseAnother);
    }
    return WithQuantize(source, spec.role, quantize_);
  }

  absl::StatusOr<BankSource> Bank(const BankSpec& spec) const override {
    const auto found = banks_.find(spec.name);
    NIBBLE_CHECK(found != banks_.end() && found->second.shape() == spec.shape);
    return found->second;
  }

  absl::StatusOr<std::vector<float>> Vector(const VectorSpec& spec) const override {
    VectorSpec stored = spec;
    stored.name = names_.Stored(spec.name);
    if (offsets_added_) stored.offset = 0;
    return Explain(ReadVector(tensors_, stored));
  }

  absl::StatusOr<std::vector<float>> CacheScales(const AttentionLayerSpec& layer) const override {
    if (conventions_.headers_only || conventions_.has_other_cache) return std::vector<float>();
    return Explain(ReadCacheScales(tensors_, names_, layer));
  }

  void Release(const MatrixSource& source) const override {
    for (const auto range : {source.data, source.scales, source.biases, source.zeros})
      tensors_.Evict(range);
  }

  absl::Status CheckUnchanged() const override { return tensors_.CheckUnchanged(); }

  bool head_is_embedding() const override { return shared_name_.has_value(); }

 private:
  absl::Status ReadAll(const ModelSpec& model);

  // If a file has changed since it was opened, that is the cause of any error in reading it.
  template <class T>
  absl::StatusOr<T> Explain(absl::StatusOr<T> result) const {
    if (!result.ok()) RETURN_IF_ERROR(CheckUnchanged());
    return result;
  }

  TensorTable tensors_;
  TensorNames names_;
  Conventions conventions_;
  MatrixSource::Quantize quantize_;
  std::optional<std::string> shared_name_;  // The tensor that is both embedding and head.
  bool offsets_added_ = false;  // The stored vectors have their VectorSpec::offset in them.
  // The banks are read once, since a large mixture has tens of thousands of matrices.
  std::map<std::string, BankSource> banks_;
  DecodedScales decoded_scales_;
  JoinedParts joined_parts_;
};

absl::Status StoredWeights::Open(const ModelSpec& model) {
  ASSIGN_OR_RETURN(const std::vector<const Tensor*> unused,
                   tensors_.UnusedBy([&] { return ReadAll(model); }));
  return CheckUnusedTensors(unused, tensors_, names_, model);
}

absl::Status StoredWeights::ReadAll(const ModelSpec& model) {
  for (const JoinedMatrix& joined : JoinedMatrices(model)) {
    ASSIGN_OR_RETURN(const MatrixSource whole, Matrix(joined.whole));
    const absl::Status cut = joined_parts_.Add(joined, whole, conventions_.headers_only);
    if (!cut.ok()) {
      return FindWeights(tensors_, names_.Stored(joined.whole.name))->Error(cut.message());
    }
    Release(whole);
  }
  bool quantizes = false;
  const auto note = [&](const MatrixSource& source) {
    quantizes |= source.quantize != MatrixSource::Quantize::kNo;
  };
  for (const MatrixSpec& spec : model.Matrices()) {
    ASSIGN_OR_RETURN(const MatrixSource source, Matrix(spec));
    note(source);
  }
  for (const BankSpec& spec : model.Banks()) {
    BankSource& bank = banks_[spec.name];
    ASSIGN_OR_RETURN(bank, ReadBank(tensors_, conventions_, names_, spec, decoded_scales_));
    for (std::vector<MatrixSource>* part : {&bank.experts, &bank.up}) {
      for (MatrixSource& source : *part) {
        source = WithQuantize(source, MatrixSpec::Role::kProjection, quantize_);
        note(source);
      }
    }
  }
  for (const VectorSpec& spec : model.Vectors()) RETURN_IF_ERROR(Vector(spec).status());

  if (quantize_ != MatrixSource::Quantize::kNo && !quantizes) WarnThatQuantizeHasNoEffect();
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Weights>> OpenStoredWeights(TensorTable tensors,
                                                           const Conventions& conventions,
                                                           const ModelSpec& model,
                                                           MatrixSource::Quantize quantize) {
  auto weights = std::make_unique<StoredWeights>(std::move(tensors), conventions, model, quantize);
  RETURN_IF_ERROR(weights->Open(model));
  return std::unique_ptr<Weights>(std::move(weights));
}

}  // namespace nibble
