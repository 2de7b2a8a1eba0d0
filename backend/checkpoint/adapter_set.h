// The adapters that a model makes room for: those that it starts with, and the places of those that
// are loaded later. A place has room for any adapter of every projection, up to one rank.
#pragma once

#include <cstddef>
#include <vector>

#include "backend/checkpoint/adapter.h"
#include "backend/options.h"

namespace nibble {

struct AdapterSet {
  static absl::StatusOr<AdapterSet> Open(const BackendOptions& options, const ModelSpec& model);

  // The largest padded rank that any of them may have for the matrix, or 0.
  int RankOf(const MatrixSpec& matrix) const;
  size_t place_bytes() const { return places * place_values * sizeof(Bf16); }  // Of all places.
  size_t device_bytes() const;

  std::vector<Adapter> fixed;
  int places = 0;
  int place_rank = 0;       // Padded.
  size_t place_values = 0;  // The bf16 values of one place.
  // The largest rank, and the most columns, of any matrix that is adapted.
  int max_rank = 0, max_columns = 0;
};

// Fails, with advice, if the adapter needs more than a place of that rank has.
absl::Status CheckFitsPlace(const Adapter& adapter, int place_rank);

}  // namespace nibble
