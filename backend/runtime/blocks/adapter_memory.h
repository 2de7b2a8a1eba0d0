#pragma once

#include <cstddef>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "backend/checkpoint/adapter_set.h"
#include "backend/checkpoint/packed_adapter.h"
#include "kernels/spec/device.h"

namespace nibble {

// The factors of every adapter on a device, and the tables through which the kernels find them.
// Each adapter's values are one array, and each product has a table, [adapters][its matrices].
// CUDA graphs hold only the tables' addresses, so a place can change hands under them.
class AdapterMemory {
 public:
  // Uploads the fixed adapters, and allocates the places, which start empty.
  static absl::StatusOr<AdapterMemory> Create(Device& device, const AdapterSet& adapters);

  // Makes the table of a product of these matrices.
  absl::StatusOr<Array<LowRank>> AddTable(Device& device, std::span<const MatrixSpec> parts);

  // This is Backend::LoadAdapter.
  absl::Status Load(Device& device, int adapter, const PackedAdapter& weights) const;

 private:
  using FactorMap = std::map<std::string, PackedAdapter::Factors>;
  struct Table {
    std::vector<std::string> matrices;
    Array<LowRank> entries;
  };

  std::vector<LowRank> EntriesOf(int adapter, const FactorMap& factors, const Table& table) const;

  std::vector<Array<Bf16>> values_;  // By adapter.
  std::vector<FactorMap> fixed_;     // The places follow these.
  int place_rank_ = 0;
  std::vector<Table> tables_;
};

}  // namespace nibble
