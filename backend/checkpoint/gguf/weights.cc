#include "backend/checkpoint/gguf/weights.h"

#include <cmath>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "backend/checkpoint/gguf/placement.h"
#include "backend/checkpoint/joined_parts.h"
#include "backend/checkpoint/quantize_rule.h"
#include "kernels/spec/gguf_blocks.h"

namespace nibble::gguf {
namespace {

using Quantize = MatrixSource::Quantize;

// `Interface` is Weights or DrafterWeights.
template <class Interface>
class PlacedWeights : public Interface {
 public:
  PlacedWeights(Files files, Placements placements, Quantize quantize, bool headers_only)
      : files_(std::move(files)),
        placements_(std::move(placements)),
        quantize_(quantize),
        headers_only_(headers_only) {}

  // Cuts those of `matrices` that the file stores joined.
  absl::Status Separate(const std::vector<JoinedMatrix>& matrices) {
    for (const JoinedMatrix& joined : matrices) {
      const auto placed = placements_.of_spec.find(joined.whole.name);
      if (placed == placements_.of_spec.end()) continue;
      ASSIGN_OR_RETURN(const MatrixSource whole, Matrix(joined.whole));
      const absl::Status cut = joined_parts_.Add(joined, whole, headers_only_);
      if (!cut.ok()) return files_.tensors().at(placed->second.tensor).Error(cut.message());
      Release(whole);
    }
    return absl::OkStatus();
  }

  // Checks every tensor, and returns whether --quantize applies to any.
  absl::StatusOr<bool> ReadAll(const std::vector<MatrixSpec>& matrices,
                               const std::vector<BankSpec>& banks,
                               const std::vector<VectorSpec>& vectors) const {
    bool quantizes = false;
    for (const MatrixSpec& spec : matrices) {
      ASSIGN_OR_RETURN(const MatrixSource source, Matrix(spec));
      quantizes |= source.quantize != Quantize::kNo;
    }
    for (const BankSpec& spec : banks) {
      ASSIGN_OR_RETURN(const BankSource bank, Bank(spec));
      quantizes |= bank.experts.front().quantize != Quantize::kNo;
    }
    for (const VectorSpec& spec : vectors) RETURN_IF_ERROR(Vector(spec).status());
    return quantizes;
  }

  absl::StatusOr<MatrixSource> Matrix(const MatrixSpec& spec) const override {
    if (const MatrixSource* part = joined_parts_.Find(spec)) return *part;
    const Placement& placement = placements_.of_spec.at(spec.name);
    ASSIGN_OR_RETURN(const Tensor* tensor,
                     Find(placement.tensor, {AllRows(placement, spec.rows), spec.columns}));
    ASSIGN_OR_RETURN(const MatrixSource source,
                     Rows(*tensor, placement.rows_before, spec.rows, placement));
    return WithQuantize(source, spec.role, quantize_);
  }

  absl::StatusOr<BankSource> Bank(const BankSpec& spec) const override {
    const Placement& placement = placements_.of_spec.at(spec.name);
    const bool is_joined = spec.shape.gated && placement.up.empty();
    const int parts = is_joined ? 2 : 1;
    BankSource bank;
    ASSIGN_OR_RETURN(bank.experts, Experts(placement.tensor, spec.shape, 0, parts));
    if (spec.shape.gated) {
      ASSIGN_OR_RETURN(bank.up, Experts(is_joined ? placement.tensor : placement.up, spec.shape,
                                        parts - 1, parts));
    }
    ASSIGN_OR_RETURN(bank.biases, Biases(placement.biases, spec.shape));
    return bank;
  }

  absl::StatusOr<std::vector<float>> Vector(const VectorSpec& spec) const override {
    const Placement& placement = placements_.of_spec.at(spec.name);
    std::vector<int64_t> shape = {AllRows(placement, spec.size)};
    if (spec.role == VectorSpec::Role::kConvolution) {
      shape = {spec.size / kConvolutionWidth, kConvolutionWidth};
    }
    ASSIGN_OR_RETURN(const Tensor* tensor, files_.Require(placement.tensor));
    ASSIGN_OR_RETURN(const std::vector<float> stored, tensor->Floats(shape));
    std::vector<float> values(spec.size);
    if (headers_only_) return values;
    for (int i = 0; i < spec.size; ++i) {
      // The converter has added the spec's offset already, and stores -exp(A_log).
      const float value = stored[placement.rows_before + placement.rows.Stored(i)];
      values[i] =
          (spec.role == VectorSpec::Role::kDecayLog ? std::log(-value) : value) * spec.factor;
      if (std::isfinite(values[i])) continue;
      return Refuse(*tensor, value);
    }
    return values;
  }

  void Release(const MatrixSource& source) const override { files_.Evict(source.data); }
  absl::Status CheckUnchanged() const override { return files_.CheckUnchanged(); }

 protected:
  const Files& files() const { return files_; }
  const Placements& placements() const { return placements_; }

 private:
  static int64_t AllRows(const Placement& placement, int rows) {
    return int64_t{placement.rows_before} + rows + placement.rows_after;
  }

  absl::StatusOr<const Tensor*> Find(const std::string& name,
                                     const std::vector<int64_t>& shape) const {
    ASSIGN_OR_RETURN(const Tensor* tensor, files_.Require(name));
    RETURN_IF_ERROR(tensor->CheckType());
    RETURN_IF_ERROR(tensor->CheckShape(shape));
    return tensor;
  }

  // The tensor has `parts` matrices for each expert, and this returns number `part` of each.
  absl::StatusOr<std::vector<MatrixSource>> Experts(const std::string& name, const BankShape& shape,
                                                    int part, int parts) const {
    ASSIGN_OR_RETURN(const Tensor* tensor,
                     Find(name, {shape.experts, int64_t{parts} * shape.rows, shape.columns}));
    std::vector<MatrixSource> experts;
    for (int64_t expert = 0; expert < shape.experts; ++expert) {
      ASSIGN_OR_RETURN(const MatrixSource source,
                       Rows(*tensor, (expert * parts + part) * shape.rows, shape.rows, {}));
      experts.push_back(WithQuantize(source, MatrixSpec::Role::kProjection, quantize_));
    }
    return experts;
  }

  absl::StatusOr<std::vector<float>> Biases(const std::vector<std::string>& parts,
                                            const BankShape& shape) const {
    std::vector<float> biases(shape.bias_count());
    for (size_t part = 0; part < parts.size(); ++part) {
      ASSIGN_OR_RETURN(const Tensor* tensor, files_.Require(parts[part]));
      ASSIGN_OR_RETURN(const std::vector<float> stored,
                       tensor->Floats({shape.experts, shape.rows}));
      for (size_t i = 0; i < stored.size(); ++i) {
        if (!std::isfinite(stored[i])) return Refuse(*tensor, stored[i]);
        biases[(i / shape.rows * parts.size() + part) * shape.rows + i % shape.rows] = stored[i];
      }
    }
    return biases;
  }

  absl::Status Refuse(const Tensor& tensor, float value) const {
    RETURN_IF_ERROR(CheckUnchanged());
    return tensor.Error("holds ", value, "; use another file of the model");
  }

  Files files_;
  Placements placements_;
  Quantize quantize_;
  bool headers_only_;
  JoinedParts joined_parts_;
};

class ModelWeights final : public PlacedWeights<Weights> {
 public:
  using PlacedWeights::PlacedWeights;

  bool head_is_embedding() const override { return !files().Has("output.weight"); }

  // A tensor without a place may be a part of the model that is not built.
  absl::Status CheckUnusedTensors() const {
    std::set<std::string> known = placements().idle;
    for (const auto& [name, placement] : placements().of_spec) {
      known.insert(placement.tensor);
      if (!placement.up.empty()) known.insert(placement.up);
      known.insert(placement.biases.begin(), placement.biases.end());
    }
    for (const auto& [name, tensor] : files().tensors()) {
      if (!known.contains(name)) {
        return tensor.Error("has no place in the model that the keys describe");
      }
    }
    return absl::OkStatus();
  }
};

// It shares the model's embedding and head.
class MtpWeights final : public PlacedWeights<DrafterWeights> {
 public:
  using PlacedWeights::PlacedWeights;

  bool has_embedding() const override { return false; }
  bool has_head() const override { return false; }
  absl::StatusOr<std::vector<int32_t>> Tokens(const TokenTableSpec& spec) const override {
    return Invalid("an MTP layer has no ", spec.name);
  }
  absl::StatusOr<std::vector<float>> Base(const ConvolutionSpec& spec) const override {
    return Invalid("an MTP layer has no ", spec.base);
  }
};

}  // namespace

absl::StatusOr<MatrixSource> Rows(const Tensor& tensor, int64_t first, int rows,
                                  const Placement& placement) {
  const auto columns = static_cast<int>(tensor.shape.back());
  size_t row_bytes = tensor.bytes.size();
  for (const int64_t size : std::span(tensor.shape).first(tensor.shape.size() - 1)) {
    row_bytes /= size;
  }
  const auto bytes = tensor.bytes.subspan(first * row_bytes, rows * row_bytes);
  const std::optional<FloatType> floats = tensor.float_type();
  MatrixSource source =
      floats ? MatrixSource{.shape = {rows, columns, WeightFormat::Dense(*floats)}, .data = bytes}
             : GgufMatrix(static_cast<GgufType>(tensor.type), rows, columns, bytes);
  source.stored_rows = placement.rows;
  source.stored_columns = placement.columns;
  const absl::Status valid = source.Validate();
  if (!valid.ok()) return tensor.Error("cannot be loaded: ", valid.message());
  return source;
}

absl::StatusOr<std::unique_ptr<Weights>> OpenWeights(Files files, const ModelSpec& model,
                                                     Quantize quantize, bool headers_only) {
  Placements placements = PlaceModel(files, model);
  auto weights = std::make_unique<ModelWeights>(std::move(files), std::move(placements), quantize,
                                                headers_only);
  RETURN_IF_ERROR(weights->Separate(JoinedMatrices(model)));
  ASSIGN_OR_RETURN(const bool quantizes,
                   weights->ReadAll(model.Matrices(), model.Banks(), model.Vectors()));
  RETURN_IF_ERROR(weights->CheckUnusedTensors());
  if (quantize != Quantize::kNo && !quantizes) WarnThatQuantizeHasNoEffect();
  return std::unique_ptr<Weights>(std::move(weights));
}

absl::StatusOr<std::unique_ptr<DrafterWeights>> OpenMtp(Files files, const DrafterSpec& drafter) {
  ASSIGN_OR_RETURN(Placements placements, PlaceMtp(files, drafter));
  // None of its vectors is refused for holding zeros, so it needs no `headers_only`.
  auto weights = std::make_unique<MtpWeights>(std::move(files), std::move(placements),
                                              Quantize::kNo, /*headers_only=*/false);
  RETURN_IF_ERROR(
      weights->ReadAll(drafter.Matrices(), drafter.decoder.Banks(), drafter.Vectors()).status());
  return std::unique_ptr<DrafterWeights>(std::move(weights));
}

}  // namespace nibble::gguf
