#include "tests/backend/runtime/early_read_check.h"

#include <cstring>

namespace nibble::test {
namespace {

using Spans = std::vector<std::span<const std::byte>>;

// The buffers that only an upload may write. Attention's count too, since its fused form reads them
// early.
Spans EarlyBuffers(const auto&) { return {}; }
Spans EarlyBuffers(const RopeBuffers& b) { return {std::as_bytes(b.positions)}; }
Spans EarlyBuffers(const CacheAppendBuffers& b) { return {std::as_bytes(b.places)}; }
Spans EarlyBuffers(const SampleBuffers& b) { return {std::as_bytes(b.rows)}; }
Spans EarlyBuffers(const LowRankBuffers& b) { return {std::as_bytes(b.groups)}; }
Spans EarlyBuffers(const AttentionBuffers& b) {
  return {std::as_bytes(b.rows), std::as_bytes(b.pages)};
}
Spans EarlyBuffers(const RecurrenceBuffers& b) {
  return {std::as_bytes(b.rows), std::as_bytes(b.pages)};
}

}  // namespace

void EarlyReadCheck::Uploaded(std::span<const std::byte> allocation) {
  uploaded_[allocation.data()].assign(allocation.begin(), allocation.end());
  advanced_layers_.clear();
}

absl::Status EarlyReadCheck::Check(const AnyOperation& operation) {
  const Spans early =
      std::visit([](const auto& op) { return EarlyBuffers(op.buffers); }, operation);
  for (const std::span<const std::byte> bytes : early) {
    if (!IsAsUploaded(bytes))
      return absl::InternalError("an early read of what a kernel wrote after the upload");
  }
  if (const auto* recurrence = std::get_if<Operation<RecurrenceParams>>(&operation)) {
    const bool is_first = advanced_layers_.insert(recurrence->params.first_cell).second;
    if (!is_first && recurrence->params.states_readable_early) {
      return absl::InternalError("an early read of a state that a kernel wrote after the upload");
    }
  }
  return absl::OkStatus();
}

// PlaceRows counts as an upload of the allocation that holds a step's inputs.
void EarlyReadCheck::Ran(const AnyOperation& operation) {
  const auto* placed = std::get_if<Operation<PlaceRowsParams>>(&operation);
  if (placed == nullptr) return;
  const auto found = uploaded_.lower_bound(std::as_bytes(placed->buffers.ids).data());
  if (found != uploaded_.end()) Uploaded({found->first, found->second.size()});
}

bool EarlyReadCheck::IsAsUploaded(std::span<const std::byte> bytes) const {
  const auto found = uploaded_.lower_bound(bytes.data());  // The last to start at or before them.
  if (found == uploaded_.end()) return false;
  const auto& [start, copy] = *found;
  const size_t offset = bytes.data() - start;
  return offset + bytes.size() <= copy.size() &&
         std::memcmp(&copy[offset], bytes.data(), bytes.size()) == 0;
}

}  // namespace nibble::test
