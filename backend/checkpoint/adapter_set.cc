#include "backend/checkpoint/adapter_set.h"

#include <algorithm>
#include <utility>

#include "base/math.h"
#include "kernels/spec/adapters.h"

namespace nibble {
namespace {

bool MayBeAdapted(const MatrixSpec& matrix) {
  return matrix.role == MatrixSpec::Role::kProjection && matrix.columns % kLowRankAlignment == 0;
}

}  // namespace

absl::StatusOr<AdapterSet> AdapterSet::Open(const BackendOptions& options, const ModelSpec& model) {
  AdapterSet set{.places = options.adapter_places};
  for (const std::filesystem::path& folder : options.adapters) {
    ASSIGN_OR_RETURN(Adapter adapter, Adapter::Open(folder, model));
    set.fixed.push_back(std::move(adapter));
  }
  if (set.places > 0) set.place_rank = RoundUp(options.place_rank, kRankStep);
  for (const MatrixSpec& matrix : model.Matrices()) {
    if (MayBeAdapted(matrix)) {
      set.place_values += static_cast<size_t>(set.place_rank) * (matrix.rows + matrix.columns);
    }
    if (const int rank = set.RankOf(matrix); rank > 0) {
      set.max_rank = std::max(set.max_rank, rank);
      set.max_columns = std::max(set.max_columns, matrix.columns);
    }
  }
  return set;
}

int AdapterSet::RankOf(const MatrixSpec& matrix) const {
  int rank = MayBeAdapted(matrix) ? place_rank : 0;
  for (const Adapter& adapter : fixed) {
    const auto found = adapter.low_ranks().find(matrix.name);
    if (found == adapter.low_ranks().end()) continue;
    rank = std::max(rank, RoundUp(found->second.a.shape.rows, kRankStep));
  }
  return rank;
}

size_t AdapterSet::device_bytes() const {
  size_t bytes = place_bytes();
  for (const Adapter& adapter : fixed) bytes += adapter.device_bytes();
  return bytes;
}

absl::Status CheckFitsPlace(const Adapter& adapter, int place_rank) {
  if (adapter.Saved(MatrixSpec::Role::kEmbedding) || adapter.Saved(MatrixSpec::Role::kHead)) {
    return Invalid(adapter.file(),
                   " holds a whole embedding or head, for which --lora-dir reserves no memory; "
                   "start the server with this adapter in --lora");
  }
  if (adapter.max_rank() > place_rank) {
    return Invalid(adapter.file(), " has a rank of ", adapter.max_rank(),
                   ", but --max-lora-rank is ", place_rank, "; raise it");
  }
  return absl::OkStatus();
}

}  // namespace nibble
