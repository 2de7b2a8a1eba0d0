#include "backend/runtime/blocks/loader.h"

#include <algorithm>

#include "absl/strings/str_join.h"

namespace nibble {

absl::Status Loader::SetAdapters(const AdapterSet& adapters) {
  adapters_ = &adapters;
  ASSIGN_OR_RETURN(adapter_memory_, AdapterMemory::Create(device_, adapters));
  Account({}, adapters.place_bytes());
  for (const Adapter& adapter : adapters.fixed) Account({}, adapter.factor_values() * sizeof(Bf16));
  return Allocator{&device_}(low_rank_workspace_, LowRanks::WorkspaceFloats(adapters, max_tokens_));
}

bool Loader::IsAdapted(const MatrixSpec& matrix) const {
  return adapters_ != nullptr && adapters_->RankOf(matrix) > 0;
}

absl::StatusOr<LowRanks> Loader::LoadLowRanks(std::span<const MatrixSpec> parts) {
  int rank = 0;
  for (const MatrixSpec& part : parts) {
    if (IsAdapted(part)) rank = std::max(rank, adapters_->RankOf(part));
  }
  if (rank == 0) return LowRanks();
  ASSIGN_OR_RETURN(Array<LowRank> table, adapter_memory_.AddTable(device_, parts));
  return LowRanks(parts, rank, std::move(table), low_rank_workspace_);
}

absl::StatusOr<std::vector<SavedMatrix>> Loader::LoadSaved(MatrixSpec::Role role) {
  std::vector<SavedMatrix> saved;
  for (int index = 0; adapters_ != nullptr && index < std::ssize(adapters_->fixed); ++index) {
    const std::optional<MatrixSource>& source = adapters_->fixed[index].Saved(role);
    if (!source) continue;
    ASSIGN_OR_RETURN(std::unique_ptr<Matrix> matrix, device_.Load(*source));
    Account({}, matrix->bytes());
    saved.push_back({index, std::move(matrix)});
  }
  return saved;
}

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

absl::StatusOr<std::shared_ptr<const ExpertBanks>> Loader::LoadExperts(
    const MixtureLayerSpec& spec, const FeedForwardLayerSpec* shared) {
  const bool has_shared = shared != nullptr;
  ExpertBanks banks{
      .top_k = spec.top_k + has_shared, .activation = spec.activation, .has_shared = has_shared};
  std::set<std::string> formats;
  ASSIGN_OR_RETURN(banks.gate_up, LoadBank(spec.gate_up, shared, formats));
  ASSIGN_OR_RETURN(banks.down, LoadBank(spec.down, shared, formats));
  banks.formats = absl::StrJoin(formats, ", ");
  return experts_.emplace_back(std::make_shared<ExpertBanks>(std::move(banks)));
}

absl::StatusOr<std::unique_ptr<Bank>> Loader::LoadBank(const BankSpec& spec,
                                                       const FeedForwardLayerSpec* shared,
                                                       std::set<std::string>& formats) {
  ASSIGN_OR_RETURN(BankSource source, weights_.Bank(spec));
  if (shared != nullptr) {
    ASSIGN_OR_RETURN(source.experts.emplace_back(),
                     weights_.Matrix((spec.shape.gated ? shared->gate : shared->down).weight));
    if (spec.shape.gated) {
      ASSIGN_OR_RETURN(source.up.emplace_back(), weights_.Matrix(shared->up.weight));
    }
  }
  absl::StatusOr<std::unique_ptr<Bank>> bank = device_.LoadBank(source);
  if (!bank.ok()) return InContext(spec.name, bank.status());
  Account(source.experts, (*bank)->bytes());
  Account(source.up, 0);
  for (const auto* matrices : {&source.experts, &source.up}) {
    for (const MatrixSource& matrix : *matrices) formats.insert(matrix.format_name());
  }
  return bank;
}

absl::StatusOr<Array<uint64_t>> Loader::LoadTurns(const Rotation& rotation) {
  for (const auto& [known, turns] : turns_) {
    if (known == rotation) return turns;
  }
  ASSIGN_OR_RETURN(const Array<uint64_t> turns, device_.CopyOf<uint64_t>(rotation.Turns()));
  turns_.emplace_back(rotation, turns);
  return turns;
}

absl::StatusOr<Array<int32_t>> Loader::LoadEveryNth(int first, int n, int per_token) {
  std::vector<int32_t> rows(static_cast<size_t>(max_tokens_) * per_token);
  for (int i = 0; i < std::ssize(rows); ++i) rows[i] = first + i * n;
  return device_.CopyOf<int32_t>(rows);
}

void Loader::Account(std::span<const MatrixSource> sources, size_t device_bytes) {
  weight_bytes_ += static_cast<int64_t>(device_bytes);
  for (const MatrixSource& source : sources) {
    formats_.insert(source.format_name());
    weights_.Release(source);
  }
}

}  // namespace nibble
