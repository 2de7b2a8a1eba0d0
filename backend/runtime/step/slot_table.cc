#include "backend/runtime/step/slot_table.h"

#include <algorithm>

namespace nibble {
namespace {

constexpr int kStagingRows = 8;

bool AdjustsLogits(const SlotReset& reset) {
  return reset.sampling.has_penalties() || !reset.logit_bias.empty();
}

uint32_t BannedMarks(const SlotReset& reset, int position) {
  uint32_t marks = reset.banned_tokens.empty() ? 0 : TokenState::kBanned;
  if (position < reset.first_stop_position && !reset.stop_tokens.empty())
    marks |= TokenState::kStop;
  if (position == reset.first_output_position && !reset.banned_first_tokens.empty()) {
    marks |= TokenState::kBannedFirst;
  }
  return marks;
}

void FillStates(const SlotReset& reset, std::span<TokenState> states) {
  std::fill(states.begin(), states.end(), TokenState{0, 0});
  for (const auto& [token, bias] : reset.logit_bias) states[token].bias += bias;
  const auto mark = [&](const std::vector<TokenId>& tokens, uint32_t flag) {
    for (const TokenId token : tokens) states[token].marks |= flag;
  };
  mark(reset.stop_tokens, TokenState::kStop);
  mark(reset.banned_tokens, TokenState::kBanned);
  mark(reset.banned_first_tokens, TokenState::kBannedFirst);
  mark(reset.prompt, TokenState::kInPrompt);
  for (const TokenId token : reset.output) ++states[token].marks;
}

}  // namespace

absl::StatusOr<SlotTable> SlotTable::Create(Device& device, int slots, int vocabulary) {
  SlotTable table;
  table.device_ = &device;
  table.slots_.resize(slots);
  ASSIGN_OR_RETURN(table.states_,
                   device.Allocate<TokenState>(static_cast<size_t>(slots) * vocabulary));
  ASSIGN_OR_RETURN(table.recent_, device.CopyOf<int32_t>(std::vector<int32_t>(slots)));
  ASSIGN_OR_RETURN(table.accepted_, device.CopyOf<int32_t>(std::vector<int32_t>(slots)));
  table.ring_.resize(std::min(slots, kStagingRows));
  for (StagingRow& row : table.ring_) {
    ASSIGN_OR_RETURN(row.states, device.AllocateStaging<TokenState>(vocabulary));
    ASSIGN_OR_RETURN(row.sent, device.MakeFence());
  }
  return table;
}

void SlotTable::Reset(const SlotReset& reset) {
  Slot& slot = slots_[reset.slot];
  slot.reset = reset;
  slot.uploaded = false;
}

absl::StatusOr<SampleRow> SlotTable::Prepare(int slot, int position) {
  auto& [reset, uploaded] = slots_[slot];
  const uint32_t banned_marks = BannedMarks(reset, position);
  const bool use_state = banned_marks != 0 || AdjustsLogits(reset);
  if (use_state && !uploaded) {
    RETURN_IF_ERROR(UploadStates(reset));
    uploaded = true;
  }
  return SampleRow{.settings = reset.sampling,
                   .slot = slot,
                   .position = position,
                   .use_state = use_state,
                   .banned_marks = banned_marks,
                   .first_stop_position = reset.first_stop_position};
}

absl::Status SlotTable::UploadStates(const SlotReset& reset) {
  StagingRow& row = ring_[next_in_ring_];
  next_in_ring_ = (next_in_ring_ + 1) % ring_.size();
  if (row.used) RETURN_IF_ERROR(row.sent->Wait(absl::InfiniteFuture()).status());
  row.used = true;

  FillStates(reset, row.states.span());
  const size_t vocabulary = row.states.size();
  const std::span<TokenState> target = states().subspan(reset.slot * vocabulary, vocabulary);
  RETURN_IF_ERROR(
      device_->Upload(std::as_bytes(row.states.span()), std::as_writable_bytes(target)));
  return row.sent->Place();
}

}  // namespace nibble
