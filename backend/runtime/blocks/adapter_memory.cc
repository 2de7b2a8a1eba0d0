#include "backend/runtime/blocks/adapter_memory.h"

#include <algorithm>
#include <utility>

namespace nibble {

absl::StatusOr<AdapterMemory> AdapterMemory::Create(Device& device, const AdapterSet& adapters) {
  AdapterMemory memory;
  for (const Adapter& adapter : adapters.fixed) {
    ASSIGN_OR_RETURN(PackedAdapter packed, PackedAdapter::Of(adapter));
    Array<Bf16>& values = memory.values_.emplace_back();
    if (!packed.values.empty()) {
      ASSIGN_OR_RETURN(values, device.CopyOf<Bf16>(packed.values));
    }
    memory.fixed_.push_back(std::move(packed.factors));
  }
  for (int place = 0; place < adapters.places; ++place) {
    ASSIGN_OR_RETURN(memory.values_.emplace_back(), device.Allocate<Bf16>(adapters.place_values));
  }
  memory.place_rank_ = adapters.place_rank;
  return memory;
}

absl::StatusOr<Array<LowRank>> AdapterMemory::AddTable(Device& device,
                                                       std::span<const MatrixSpec> parts) {
  Table& table = tables_.emplace_back();
  for (const MatrixSpec& part : parts) table.matrices.push_back(part.name);
  std::vector<LowRank> entries(values_.size() * parts.size());
  for (int adapter = 0; adapter < std::ssize(fixed_); ++adapter) {
    std::ranges::copy(EntriesOf(adapter, fixed_[adapter], table), &entries[adapter * parts.size()]);
  }
  ASSIGN_OR_RETURN(table.entries, device.CopyOf<LowRank>(entries));
  return table.entries;
}

absl::Status AdapterMemory::Load(Device& device, int adapter, const PackedAdapter& weights) const {
  if (adapter < std::ssize(fixed_) || adapter >= std::ssize(values_)) {
    return Invalid("adapter ", adapter, " is not one of the back end's places");
  }
  const auto is_too_wide = [this](const auto& named) { return named.second.rank > place_rank_; };
  if (weights.values.size() > values_[adapter].size() ||
      std::ranges::any_of(weights.factors, is_too_wide)) {
    return Invalid("the adapter is larger than a place");
  }
  const auto upload = [&]<class T>(const std::vector<T>& from, std::span<T> to) {
    return device.UploadBesideQueue(std::as_bytes(std::span(from)),
                                    std::as_writable_bytes(to.first(from.size())));
  };
  RETURN_IF_ERROR(upload(weights.values, values_[adapter].span()));
  for (const Table& table : tables_) {
    RETURN_IF_ERROR(upload(EntriesOf(adapter, weights.factors, table),
                           table.entries.span().subspan(adapter * table.matrices.size())));
  }
  return absl::OkStatus();
}

std::vector<LowRank> AdapterMemory::EntriesOf(int adapter, const FactorMap& factors,
                                              const Table& table) const {
  const Bf16* const values = values_[adapter].data();
  std::vector<LowRank> entries;
  for (const std::string& matrix : table.matrices) {
    LowRank& entry = entries.emplace_back();
    const auto found = factors.find(matrix);
    if (found == factors.end()) continue;
    const auto [a, b, rank, scale] = found->second;
    entry = {values + a, values + b, rank, scale};
  }
  return entries;
}

}  // namespace nibble
