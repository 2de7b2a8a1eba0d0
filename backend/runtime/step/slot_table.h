#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "backend/step.h"
#include "kernels/spec/device.h"

namespace nibble {

// What the sampler keeps for each slot: its settings on the host, and on the device its last
// sample, the drafts that it last accepted, and a TokenState for every token. The states are
// uploaded only when a row first needs them, so a sequence without penalties, bias or banned tokens
// costs the device nothing.
class SlotTable {
 public:
  static absl::StatusOr<SlotTable> Create(Device& device, int slots, int vocabulary);

  void Reset(const SlotReset& reset);
  // The sampler's row for the token at `position`. May enqueue an upload of the slot's states.
  absl::StatusOr<SampleRow> Prepare(int slot, int position);

  int size() const { return static_cast<int>(slots_.size()); }
  std::span<int32_t> accepted() const { return accepted_.span(); }  // [slots]
  std::span<TokenState> states() const { return states_.span(); }   // [slots][vocabulary]
  std::span<int32_t> recent() const { return recent_.span(); }      // [slots]

 private:
  struct Slot {
    SlotReset reset;
    bool uploaded = false;
  };
  struct StagingRow {
    Array<TokenState> states;
    std::unique_ptr<Fence> sent;
    bool used = false;
  };

  absl::Status UploadStates(const SlotReset& reset);

  Device* device_ = nullptr;
  std::vector<Slot> slots_;
  Array<TokenState> states_;
  Array<int32_t> recent_, accepted_;
  // The host waits for the device only when more uploads than this are in the queue at once.
  std::vector<StagingRow> ring_;
  size_t next_in_ring_ = 0;
};

}  // namespace nibble
