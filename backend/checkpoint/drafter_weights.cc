#include "backend/checkpoint/drafter_weights.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>
#include <utility>

#include "absl/strings/strip.h"
#include "backend/checkpoint/banks.h"
#include "backend/checkpoint/formats.h"
#include "backend/checkpoint/tensor_checks.h"
#include "backend/checkpoint/unused_tensors.h"
#include "kernels/spec/stored.h"

namespace nibble {
namespace {

// What stands for "model." in the checkpoint's names, or nothing if a model has no MTP layer.
std::optional<std::string> FindPrefix(const TensorTable& tensors, const DrafterSpec& drafter) {
  if (!drafter.is_inside_model) {
    return tensors.HasPrefix("model.layers.") ? "model." : tensors.HasPrefix("mtp.") ? "mtp." : "";
  }
  for (const char* prefix : {"mtp.", "model.mtp.", "language_model.mtp."}) {
    if (tensors.HasPrefix(prefix)) return prefix;
  }
  return std::nullopt;
}

// Training needs these, and drafting does not.
bool IsForTraining(const Tensor* tensor) {
  const std::string name = InnerName(tensor->name);
  return name == "t2d" || name == "d2t" || name.starts_with("verifier_") ||
         name.starts_with("embed_tokens.") || name.starts_with("lm_head.");
}

class StoredDrafter final : public DrafterWeights {
 public:
  StoredDrafter(TensorTable tensors, const Conventions& conventions, DrafterSpec drafter,
                std::string prefix)
      : tensors_(std::move(tensors)),
        conventions_(conventions),
        drafter_(std::move(drafter)),
        prefix_(std::move(prefix)),
        layer_(tensors_.HasPrefix(prefix_ + "midlayer.") ? "midlayer." : "layers.0.") {
    // As in a model, MLX's convolutions are the sign of its norms.
    drafter_.offsets_added |= std::ranges::any_of(tensors_.all(), [](const auto& entry) {
      return entry.first.ends_with(".conv1d.weight") && IsMlxConvolution(entry.second);
    });
    const auto holds = [&](const MatrixSpec& spec) {
      return !drafter_.is_inside_model && !spec.name.empty() &&
             FindWeights(tensors_, Stored(spec.name)) != nullptr;
    };
    has_embedding_ = drafter_.needs_embedding || holds(drafter_.decoder.embedding);
    has_head_ = drafter_.needs_head || holds(drafter_.decoder.head);
  }

  absl::Status Open() {
    ASSIGN_OR_RETURN(std::vector<const Tensor*> unused,
                     tensors_.UnusedBy([&] { return ReadAll(); }));
    if (drafter_.is_inside_model) return absl::OkStatus();
    std::erase_if(unused, IsForTraining);
    return CheckUnusedTensors(unused, tensors_, TensorNames(tensors_), drafter_.decoder);
  }

  absl::StatusOr<MatrixSource> Matrix(const MatrixSpec& spec) const override {
    std::string name = Stored(spec.name);
    // A codebook is a bare parameter, unless its producer made a module of it.
    if (!name.ends_with(".weight") && tensors_.Find(name + ".weight")) name += ".weight";
    ASSIGN_OR_RETURN(const MatrixSource source,
                     ReadMatrix(tensors_, conventions_, name, {spec.rows, spec.columns}));
    if (spec.role == MatrixSpec::Role::kEmbedding && !source.ColumnOrder().empty()) {
      return Invalid(name, " is an embedding in activation order", kUseAnother);
    }
    return source;
  }

  absl::StatusOr<BankSource> Bank(const BankSpec& spec) const override {
    return banks_.at(spec.name);
  }

  absl::StatusOr<std::vector<float>> Vector(const VectorSpec& spec) const override {
    VectorSpec stored = spec;
    stored.name = Stored(spec.name);
    if (drafter_.offsets_added) stored.offset = 0;
    return ReadVector(tensors_, stored);
  }

  absl::StatusOr<std::vector<int32_t>> Tokens(const TokenTableSpec& spec) const override {
    ASSIGN_OR_RETURN(const Tensor* tensor, tensors_.Require(Stored(spec.name)));
    RETURN_IF_ERROR(CheckShape(*tensor, tensor->shape, {spec.size}));
    const size_t bytes = tensor->dtype == "I64" ? 8 : tensor->dtype == "I32" ? 4 : 0;
    if (bytes == 0 || tensor->bytes.size() != bytes * spec.size) {
      return tensor->Error("must hold I32 or I64 token ids, but is ", tensor->Describe());
    }
    const int64_t vocabulary = drafter_.decoder.embedding.rows;
    std::vector<int32_t> tokens(spec.size);
    for (int i = 0; i < spec.size; ++i) {
      const auto read = [&](auto value) -> int64_t {
        std::memcpy(&value, &tensor->bytes[i * bytes], sizeof value);
        return value;
      };
      const int64_t stored = bytes == 8 ? read(int64_t{}) : read(int32_t{});
      const int64_t first = spec.is_relative ? i : 0;
      if (stored < -first || stored >= vocabulary - first) {
        return tensor->Error("has an entry, number ", i, ", that is none of the model's ",
                             vocabulary, " tokens");
      }
      tokens[i] = static_cast<int32_t>(first + stored);
    }
    return tokens;
  }

  absl::StatusOr<std::vector<float>> Base(const ConvolutionSpec& spec) const override {
    const int hidden = spec.dynamic.weight.columns;
    ASSIGN_OR_RETURN(const Tensor* tensor, tensors_.Require(Stored(spec.base)));
    ASSIGN_OR_RETURN(const FloatType type, FloatTypeOf(*tensor));
    RETURN_IF_ERROR(CheckShape(*tensor, tensor->shape, {2, spec.kernel, hidden}));
    std::vector<float> values(size_t{2} * spec.kernel * hidden);
    for (int i = 0; i < std::ssize(values); ++i) values[i] = FloatAt(tensor->bytes.data(), type, i);
    return values;
  }

  void Release(const MatrixSource& source) const override {
    for (const auto range : {source.data, source.scales}) tensors_.Evict(range);
  }
  absl::Status CheckUnchanged() const override { return tensors_.CheckUnchanged(); }
  bool has_embedding() const override { return has_embedding_; }
  bool has_head() const override { return has_head_; }

 private:
  std::string Stored(absl::string_view name) const {
    if (drafter_.only_layer && absl::ConsumePrefix(&name, *drafter_.only_layer)) {
      return absl::StrCat(prefix_, layer_, name);
    }
    const bool is_inner = absl::ConsumePrefix(&name, "model.");
    return absl::StrCat(is_inner ? prefix_ : "", name);
  }

  absl::Status ReadAll() {
    std::vector<MatrixSpec> matrices = drafter_.Matrices();
    if (has_embedding_) matrices.push_back(drafter_.decoder.embedding);
    if (has_head_) matrices.push_back(drafter_.decoder.head);
    for (const MatrixSpec& spec : matrices) RETURN_IF_ERROR(Matrix(spec).status());
    for (const VectorSpec& spec : drafter_.Vectors()) RETURN_IF_ERROR(Vector(spec).status());
    for (const BankSpec& spec : drafter_.decoder.Banks()) {
      ASSIGN_OR_RETURN(banks_[spec.name], ReadBank(tensors_, conventions_, TensorNames(tensors_),
                                                   {Stored(spec.name), spec.shape}, scales_));
    }
    if (drafter_.head_tokens) RETURN_IF_ERROR(Tokens(*drafter_.head_tokens).status());
    if (const auto* chain = std::get_if<ChainSpec>(&drafter_.method)) {
      return chain->clusters ? Tokens(chain->clusters->tokens).status() : absl::OkStatus();
    }
    for (const ConvolutionSpec& spec : std::get<BlockSpec>(drafter_.method).convolutions) {
      RETURN_IF_ERROR(Base(spec).status());
    }
    return absl::OkStatus();
  }

  TensorTable tensors_;
  Conventions conventions_;
  DrafterSpec drafter_;
  std::string prefix_, layer_;
  bool has_embedding_ = false, has_head_ = false;
  std::map<std::string, BankSource> banks_;
  DecodedScales scales_;
};

class RandomDrafter final : public DrafterWeights {
 public:
  RandomDrafter(const DrafterSpec& drafter, std::unique_ptr<Weights> drawn)
      : has_embedding_(drafter.needs_embedding),
        has_head_(drafter.needs_head),
        drawn_(std::move(drawn)) {}

  absl::StatusOr<MatrixSource> Matrix(const MatrixSpec& spec) const override {
    return drawn_->Matrix(spec);
  }
  absl::StatusOr<BankSource> Bank(const BankSpec& spec) const override {
    return drawn_->Bank(spec);
  }
  absl::StatusOr<std::vector<float>> Vector(const VectorSpec& spec) const override {
    return drawn_->Vector(spec);
  }
  absl::StatusOr<std::vector<int32_t>> Tokens(const TokenTableSpec& spec) const override {
    std::vector<int32_t> tokens(spec.size);
    std::iota(tokens.begin(), tokens.end(), 0);
    return tokens;
  }
  absl::StatusOr<std::vector<float>> Base(const ConvolutionSpec& spec) const override {
    return std::vector<float>(size_t{2} * spec.kernel * spec.dynamic.weight.columns, 0.5f);
  }
  void Release(const MatrixSource&) const override {}
  bool has_embedding() const override { return has_embedding_; }
  bool has_head() const override { return has_head_; }

 private:
  bool has_embedding_, has_head_;
  std::unique_ptr<Weights> drawn_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<DrafterWeights>> OpenStoredDrafter(TensorTable tensors,
                                                                  const Conventions& conventions,
                                                                  const DrafterSpec& drafter,
                                                                  const std::string& place) {
  const std::optional<std::string> prefix = FindPrefix(tensors, drafter);
  if (!prefix) return absl::NotFoundError(absl::StrCat(place, " has no MTP layer"));
  auto weights = std::make_unique<StoredDrafter>(std::move(tensors), conventions, drafter, *prefix);
  const absl::Status opened = weights->Open();
  if (absl::IsNotFound(opened)) return Invalid(opened.message());
  RETURN_IF_ERROR(opened);
  return std::unique_ptr<DrafterWeights>(std::move(weights));
}

std::unique_ptr<DrafterWeights> RandomDrafterWeights(const DrafterSpec& drafter) {
  return std::make_unique<RandomDrafter>(
      drafter, RandomWeights(drafter.decoder, MatrixSource::Quantize::kNo));
}

}  // namespace nibble
