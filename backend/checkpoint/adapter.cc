#include "backend/checkpoint/adapter.h"

#include <algorithm>
#include <set>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "backend/checkpoint/adapter_config.h"
#include "backend/checkpoint/gathered_rows.h"
#include "backend/checkpoint/tensor_checks.h"
#include "backend/checkpoint/unused_tensors.h"
#include "backend/model/joined_matrices.h"
#include "base/math.h"
#include "kernels/spec/adapters.h"

namespace nibble {
namespace {

using Role = MatrixSpec::Role;

constexpr char kPeftPrefix[] = "base_model.model.";
constexpr char kFirstFactor[] = ".lora_A.weight", kSecondFactor[] = ".lora_B.weight";
// The limit protects the stack, since std::regex recurses once for each byte of a name.
constexpr size_t kMaxNameBytes = 512;

absl::StatusOr<MatrixSource> ReadDense(const Tensor& tensor, int rows, int columns) {
  ASSIGN_OR_RETURN(const FloatType type, FloatTypeOf(tensor));
  if (tensor.shape != std::vector<int64_t>{rows, columns}) {
    return tensor.Error("has shape [", absl::StrJoin(tensor.shape, ", "), "], but the model and ",
                        kAdapterConfigFile, " imply [", rows, ", ", columns,
                        "]: it is for another base, or one with added tokens", kMergeInstead);
  }
  return MatrixSource{.shape = {rows, columns, WeightFormat::Dense(type)}, .data = tensor.bytes};
}

}  // namespace

class Adapter::Reader {
 public:
  Reader(Adapter& adapter, const AdapterConfig& config, const ModelSpec& model)
      : adapter_(adapter), config_(config), idle_(model) {
    for (const MatrixSpec& matrix : model.Matrices()) matrices_[InnerName(matrix.name)] = matrix;
    for (const JoinedMatrix& joined : JoinedMatrices(model)) {
      matrices_[InnerName(joined.whole.name)] = joined.whole;
      joined_[joined.whole.name] = joined;
    }
  }

  absl::Status Read() {
    std::vector<const Tensor*> skipped;
    for (const auto& [name, tensor] : adapter_.tensors_.all()) {
      if (idle_.Hold(tensor)) {
        skipped.push_back(&tensor);
      } else {
        RETURN_IF_ERROR(ReadTensor(tensor, InnerName(name)));
      }
    }
    if (!skipped.empty()) {
      adapter_.warning_ =
          absl::StrCat(skipped.front()->file, ": skipping ", skipped.size(), " tensors, such as ",
                       skipped.front()->name, ", of parts that text does not pass through");
    }
    return absl::OkStatus();
  }

 private:
  const MatrixSpec* Find(const std::string& inner) const {
    const auto found = matrices_.find(inner);
    return found == matrices_.end() ? nullptr : &found->second;
  }

  absl::Status ReadTensor(const Tensor& tensor, const std::string& inner) {
    if (!seen_.insert(inner).second) return tensor.Error("is there twice, under two prefixes");
    if (absl::StrContains(inner, "lora_magnitude_vector"))
      return tensor.Error("belongs to DoRA", kMergeInstead);
    if (absl::StrContains(inner, ".experts.") || absl::StrContains(inner, "block_sparse_moe.")) {
      return tensor.Error("adapts experts or their router", kMergeInstead);
    }
    if (const MatrixSpec* matrix = Find(inner);
        matrix && (matrix->role == Role::kEmbedding || matrix->role == Role::kHead)) {
      ASSIGN_OR_RETURN((matrix->role == Role::kHead ? adapter_.head_ : adapter_.embedding_),
                       ReadDense(tensor, matrix->rows, matrix->columns));
      return absl::OkStatus();
    }
    // PEFT may store the trained and the original copy of a saved module beside its weight. It
    // ignores both when it loads, and so do we.
    for (const char* copy : {".modules_to_save.weight", ".original_module.weight"}) {
      const std::string module(absl::StripSuffix(tensor.name, copy));
      if (module != tensor.name && adapter_.tensors_.Find(module + ".weight"))
        return absl::OkStatus();
    }
    const MatrixSpec* matrix = Find(
        inner.substr(0, std::min(inner.find(".lora_"), inner.find(".base_layer."))) + ".weight");
    if (matrix != nullptr && matrix->role != Role::kProjection) {
      return tensor.Error("belongs to LoRA on an embedding, the head or a router", kMergeInstead);
    }
    const std::string module = tensor.name.substr(0, tensor.name.find(".lora_"));
    if (matrix == nullptr || module.size() > kMaxNameBytes ||
        (tensor.name != module + kFirstFactor && tensor.name != module + kSecondFactor)) {
      return tensor.Error(
          "has no place in this model: it is for another base, or changes more than projections",
          kMergeInstead);
    }
    return ReadFactors(tensor, module, *matrix);
  }

  absl::Status ReadFactors(const Tensor& tensor, const std::string& module,
                           const MatrixSpec& matrix) {
    const Tensor* a = adapter_.tensors_.Find(module + kFirstFactor);
    const Tensor* b = adapter_.tensors_.Find(module + kSecondFactor);
    if (a == nullptr || b == nullptr)
      return tensor.Error("lacks its other factor; save the adapter again");
    if (&tensor == b) return absl::OkStatus();
    const auto [rank, scale] = config_.Of(std::string(absl::StripPrefix(module, kPeftPrefix)));
    if (rank > kMaxRank)
      return tensor.Error("has a rank of ", rank, ", above ", kMaxRank, kMergeInstead);
    if (matrix.columns % kLowRankAlignment != 0) {
      return tensor.Error("adapts a matrix whose columns are not a multiple of ", kLowRankAlignment,
                          kMergeInstead);
    }
    LowRankSource source{.scale = scale};
    ASSIGN_OR_RETURN(source.a, ReadDense(*a, rank, matrix.columns));
    ASSIGN_OR_RETURN(source.b, ReadDense(*b, matrix.rows, rank));
    const auto joined = joined_.find(matrix.name);
    if (joined == joined_.end()) {
      adapter_.low_ranks_[matrix.name] = source;
      return absl::OkStatus();
    }
    // Each part of a joined matrix takes all of A, and its own rows of B.
    for (const JoinedMatrix::Part& part : joined->second.parts) {
      LowRankSource& own = adapter_.low_ranks_[part.spec.name] = source;
      ASSIGN_OR_RETURN(own.b, GatherRows(source.b, joined->second.RowsOf(part),
                                         /*headers_only=*/false, adapter_.copies_));
    }
    return absl::OkStatus();
  }

  Adapter& adapter_;
  const AdapterConfig& config_;
  std::map<std::string, MatrixSpec> matrices_;  // Keyed by InnerName.
  std::map<std::string, JoinedMatrix> joined_;  // Keyed by the name of the whole.
  const IdleModules idle_;
  std::set<std::string> seen_;
};

absl::StatusOr<Adapter> Adapter::Open(const std::filesystem::path& folder, const ModelSpec& model) {
  ASSIGN_OR_RETURN(const AdapterConfig config, AdapterConfig::Load(folder));
  ASSIGN_OR_RETURN(TensorTable tensors,
                   TensorTable::Open(folder, {{std::string(kAdapterWeightsFile)}}));
  Adapter adapter(std::move(tensors));
  RETURN_IF_ERROR(Reader(adapter, config, model).Read());
  if (adapter.device_bytes() == 0) {
    return Invalid((folder / kAdapterWeightsFile).string(),
                   " has no tensor for the text decoder, so it would change nothing");
  }
  return adapter;
}

bool Adapter::changes_tower() const {
  return std::ranges::any_of(tensors_.all(), [](const auto& entry) {
    // PEFT starts each B at zero, and leaves it so where training had no images.
    const Tensor& tensor = entry.second;
    const bool is_a = tensor.name.find(".lora_A") != std::string::npos;
    return IsOfTower(tensor) && !is_a && !IsAllZero(tensor);
  });
}

int Adapter::max_rank() const {
  int rank = 0;
  for (const auto& [name, source] : low_ranks_) rank = std::max(rank, source.a.shape.rows);
  return rank;
}

size_t Adapter::factor_values() const {
  size_t count = 0;
  for (const auto& [name, source] : low_ranks_) {
    count += RoundUp<size_t>(source.a.shape.rows, kRankStep) *
             (source.a.shape.columns + source.b.shape.rows);
  }
  return count;
}

size_t Adapter::device_bytes() const {
  size_t count = factor_values();
  for (const std::optional<MatrixSource>& saved : {embedding_, head_}) {
    if (saved) count += static_cast<size_t>(saved->shape.rows) * saved->shape.columns;
  }
  return count * sizeof(Bf16);
}

}  // namespace nibble
