#include "backend/runtime/step/plan_check.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <functional>
#include <iterator>

#include "base/sampling_fields.h"

namespace nibble {
namespace {

absl::Status CheckRange(const char* field, int64_t value, int64_t low, int64_t high) {
  if (value >= low && value <= high) return absl::OkStatus();
  return Invalid(field, " must be from ", low, " to ", high, ", but is ", value);
}

absl::Status CheckIds(const char* field, const std::vector<int32_t>& ids, int count) {
  for (const int32_t id : ids) {
    if (id < 0 || id >= count) return Invalid(field, " holds ", id, ", outside 0 to ", count - 1);
  }
  return absl::OkStatus();
}

// The kernels take wider ranges than the API does.
absl::Status CheckSettings(const SamplingSettings& settings) {
  absl::Status status;
  const auto check = [&status](std::string_view field, double value, bool is_valid) {
    if (!is_valid) status.Update(Invalid("sampling.", Text(field), " cannot be ", value));
  };
  ForEachSamplingField([&](const auto& field, auto member) {
    check(field.name, member(settings), std::isfinite(member(settings)));
  });
  check("temperature", settings.temperature, settings.temperature >= 0);
  check("top_k", settings.top_k, settings.top_k >= 0);
  check("top_p", settings.top_p, settings.top_p >= 0 && settings.top_p <= 1);
  check("min_p", settings.min_p, settings.min_p >= 0 && settings.min_p <= 1);
  check("repetition_penalty", settings.repetition_penalty, settings.repetition_penalty > 0);
  return status;
}

absl::Status InItem(const char* list, size_t index, const absl::Status& status) {
  return status.ok() ? status : InContext(absl::StrCat(list, "[", index, "]"), status);
}

}  // namespace

absl::Status CheckMasks(std::span<const RowMask> masks, std::span<const int> draft_counts,
                        int vocabulary, int sampleable) {
  if (masks.size() != draft_counts.size()) {
    return Invalid("there are ", masks.size(), " masks for ", draft_counts.size(), " masked rows");
  }
  const size_t words = MaskWords(vocabulary);
  for (size_t i = 0; i < masks.size(); ++i) {
    if (masks[i].size() % words != 0 || masks[i].size() / words > 1 + draft_counts[i]) {
      return Invalid("masks[", i, "] has ", masks[i].size(), " words, not ", words,
                     " for each of up to ", 1 + draft_counts[i], " positions");
    }
    for (size_t first = 0; first < masks[i].size(); first += words) {
      const RowMask mask = masks[i].subspan(first, words);
      const auto word = std::ranges::find_if(mask, std::identity());
      if (word == mask.end() ||
          (word - mask.begin()) * 32 + std::countr_zero(*word) >= sampleable) {
        return Invalid("masks[", i, "] allows no token");
      }
    }
  }
  return absl::OkStatus();
}

PlanChecker::PlanChecker(const Capacity& capacity, int vocabulary)
    : capacity_(capacity), vocabulary_(vocabulary), stages_(capacity.slots, SlotStage::kUnused) {}

absl::Status PlanChecker::Admit(const StepPlan& plan) {
  RETURN_IF_ERROR(
      CheckRange("the number of rows", std::ssize(plan.rows), plan.tower ? 0 : 1, capacity_.slots));
  if (plan.tower) RETURN_IF_ERROR(InContext("tower", CheckPiece(*plan.tower)));
  next_stages_ = stages_;
  for (size_t i = 0; i < plan.resets.size(); ++i) {
    RETURN_IF_ERROR(InItem("resets", i, CheckReset(plan.resets[i])));
    next_stages_[plan.resets[i].slot] = SlotStage::kReset;
  }
  in_plan_.assign(capacity_.slots, false);
  int64_t tokens = 0;
  const bool verifies =
      std::ranges::any_of(plan.rows, [](const StepRow& row) { return row.drafts != 0; });
  const int most_drafts = capacity_.MostDrafts(static_cast<int>(plan.rows.size()));
  for (size_t i = 0; i < plan.rows.size(); ++i) {
    const StepRow& row = plan.rows[i];
    RETURN_IF_ERROR(InItem("rows", i, CheckRange("drafts", row.drafts, 0, most_drafts)));
    RETURN_IF_ERROR(InItem("rows", i, CheckRow(row)));
    if (verifies || row.slack > 0)
      RETURN_IF_ERROR(InItem("rows", i, CheckSpeculative(row, verifies)));
    in_plan_[row.slot] = true;
    if (row.sample) next_stages_[row.slot] = SlotStage::kSampled;
    tokens += std::ssize(row.tokens);
  }
  RETURN_IF_ERROR(
      CheckRange("the step's token count", tokens, plan.tower ? 0 : 1, capacity_.max_batch_tokens));
  if (plan.tower) last_piece_ = {.grid = plan.tower->grid, .end = plan.tower->end};
  stages_.swap(next_stages_);
  return absl::OkStatus();
}

absl::Status PlanChecker::CheckReset(const SlotReset& reset) const {
  RETURN_IF_ERROR(CheckRange("slot", reset.slot, 0, capacity_.slots - 1));
  RETURN_IF_ERROR(CheckSettings(reset.sampling));
  for (const auto& [token, bias] : reset.logit_bias) {
    RETURN_IF_ERROR(CheckRange("a token of logit_bias", token, 0, vocabulary_ - 1));
    if (!std::isfinite(bias)) return Invalid("logit_bias of token ", token, " cannot be ", bias);
  }
  RETURN_IF_ERROR(CheckIds("stop_tokens", reset.stop_tokens, vocabulary_));
  RETURN_IF_ERROR(CheckIds("banned_tokens", reset.banned_tokens, vocabulary_));
  RETURN_IF_ERROR(CheckIds("banned_first_tokens", reset.banned_first_tokens, vocabulary_));
  RETURN_IF_ERROR(CheckIds("prompt", reset.prompt, vocabulary_));
  return CheckIds("output", reset.output, vocabulary_);
}

absl::Status PlanChecker::CheckRow(const StepRow& row) const {
  RETURN_IF_ERROR(CheckRange("slot", row.slot, 0, capacity_.slots - 1));
  if (in_plan_[row.slot]) return Invalid("slot ", row.slot, " is also in an earlier row");
  const SlotStage stage = next_stages_[row.slot];
  if (stage == SlotStage::kUnused) return Invalid("slot ", row.slot, " was never reset");

  const int64_t tokens = std::ssize(row.tokens);
  RETURN_IF_ERROR(CheckRange("the number of tokens", tokens, 1, capacity_.max_context));
  RETURN_IF_ERROR(CheckRange("slack", row.slack, 0, capacity_.MostDrafts(1)));
  RETURN_IF_ERROR(CheckRange("position", row.position, 0,
                             capacity_.max_context - tokens - row.slack - row.drafts));
  RETURN_IF_ERROR(CheckRange("next_token", row.next_token, 0, vocabulary_ - 1));
  RETURN_IF_ERROR(CheckRange("prompt_length", row.prompt_length, 0, capacity_.max_context));
  RETURN_IF_ERROR(CheckRange("adapter", row.adapter, kNoAdapter, capacity_.adapters - 1));
  if (capacity_.deterministic && row.position < row.prompt_length &&
      row.position + tokens > row.prompt_length) {
    return Invalid("tokens spans the prompt's end, at position ", row.prompt_length);
  }
  if (tokens > 1 || row.tokens[0] != kLastSampled) {
    RETURN_IF_ERROR(CheckIds("tokens", row.tokens, vocabulary_));
  } else if (stage != SlotStage::kSampled) {
    return Invalid("tokens names the last sample of slot ", row.slot,
                   ", which has sampled nothing since its reset");
  }

  if (row.page_tables.size() != capacity_.groups.size()) {
    return Invalid("page_tables has ", row.page_tables.size(), " tables, but the cache has ",
                   capacity_.groups.size(), " groups");
  }
  for (size_t group = 0; group < capacity_.groups.size(); ++group) {
    RETURN_IF_ERROR(InItem("page_tables", group, CheckTable(row, group)));
  }
  if (capacity_.state_pages > 0) RETURN_IF_ERROR(CheckState(row));
  RETURN_IF_ERROR(CheckImages(row));

  if (row.masked && !row.sample) return Invalid("masked is set, but sample is not");
  if (!row.targets.empty()) {
    RETURN_IF_ERROR(CheckRange("first_scored", row.first_scored, 0, tokens - 1));
    RETURN_IF_ERROR(
        CheckRange("the number of targets", std::ssize(row.targets), 1, tokens - row.first_scored));
    RETURN_IF_ERROR(CheckIds("targets", row.targets, vocabulary_));
  }
  return CheckRange("top_logprobs", row.top_logprobs, 0, kMaxTopLogprobs);
}

absl::Status PlanChecker::CheckSpeculative(const StepRow& row, bool verifies) const {
  if (row.tokens.size() != 1 || row.position < std::max(row.prompt_length, 1) ||
      row.state.repeats || !row.state.snapshot.empty()) {
    return Invalid(
        "a row with slack or beside drafts must be one new generated token, without a snapshot");
  }
  if (verifies && (!row.sample || !row.targets.empty())) {
    return Invalid("a row beside drafts must sample, and have no targets");
  }
  if (row.drafts + row.slack > 0 && next_stages_[row.slot] != SlotStage::kSampled) {
    return Invalid("slot ", row.slot,
                   " has drafts or slack, but has sampled nothing since its reset");
  }
  return absl::OkStatus();
}

absl::Status PlanChecker::CheckTable(const StepRow& row, size_t group) const {
  const std::vector<int32_t>& table = row.page_tables[group];
  const int needed = capacity_.EndPage(capacity_.groups[group], row.latest_end()) -
                     capacity_.FirstPage(capacity_.groups[group], row.position);
  if (std::ssize(table) < needed) {
    return Invalid("it has ", table.size(), " pages, but the row needs ", needed);
  }
  return CheckIds("it", table, capacity_.pages);
}

absl::Status PlanChecker::CheckState(const StepRow& row) const {
  const auto check_table = [&](const char* field, const std::vector<int32_t>& table) {
    if (std::ssize(table) == capacity_.state_pages) return CheckIds(field, table, capacity_.pages);
    return Invalid(field, " has ", table.size(), " pages, but a state has ", capacity_.state_pages);
  };
  const RowState& state = row.state;
  const int64_t tokens = std::ssize(row.tokens);
  RETURN_IF_ERROR(check_table("state.pages", state.pages));
  if (state.repeats) {
    if (tokens == 1 && state.from.empty() && state.snapshot.empty()) return absl::OkStatus();
    return Invalid("state.repeats is set in a row of several tokens or states");
  }
  if (row.position < row.prompt_length && row.position % capacity_.CutTokens() != 0) {
    return Invalid("position is ", row.position, ", but a prompt may be cut only at multiples of ",
                   capacity_.CutTokens());
  }
  if (!state.from.empty()) RETURN_IF_ERROR(check_table("state.from", state.from));
  if (state.snapshot.empty()) return absl::OkStatus();
  RETURN_IF_ERROR(CheckRange("state.snapshot_tokens", state.snapshot_tokens, 1, tokens));
  if (const int at = row.position + state.snapshot_tokens; at % capacity_.state_chunk != 0) {
    return Invalid("state.snapshot is at position ", at, ", which is no multiple of ",
                   capacity_.state_chunk);
  }
  return check_table("state.snapshot", state.snapshot);
}

absl::Status PlanChecker::CheckGrid(ImageGrid grid) const {
  const int most = capacity_.images.max_tokens;
  if (most == 0) return Invalid("the back end has no vision tower");
  RETURN_IF_ERROR(CheckRange("grid.rows", grid.rows, 1, most));
  return CheckRange("grid.columns", grid.columns, 1, most / grid.rows);
}

absl::Status PlanChecker::CheckImagePages(const std::vector<int32_t>& pages, int count) const {
  RETURN_IF_ERROR(CheckRange("the number of image pages", std::ssize(pages), count, count));
  return CheckIds("pages", pages, capacity_.images.pages);
}

absl::Status PlanChecker::CheckImages(const StepRow& row) const {
  RETURN_IF_ERROR(CheckRange("rope_offset", row.rope_offset, -row.position, 0));
  const int end = row.position + static_cast<int>(row.tokens.size());
  int earliest = 0;
  for (const RowImage& image : row.images) {
    RETURN_IF_ERROR(CheckGrid(image.grid));
    const int tokens = image.grid.tokens();
    const int last_end =
        capacity_.images.two_way ? std::min(end, row.prompt_length) : row.prompt_length;
    RETURN_IF_ERROR(CheckRange("an image's position", image.position,
                               std::max(earliest, row.position + 1 - tokens),
                               std::min(end - 1, last_end - tokens)));
    RETURN_IF_ERROR(CheckImagePages(
        image.pages, ImageCapacity::Pages(image.grid) - image.FirstPage(row.position)));
    earliest = image.end();
  }
  return absl::OkStatus();
}

absl::Status PlanChecker::CheckPiece(const TowerPiece& piece) const {
  const ImageCapacity& tower = capacity_.images;
  RETURN_IF_ERROR(CheckGrid(piece.grid));
  RETURN_IF_ERROR(CheckRange("end", piece.end, int64_t{1} + piece.begin, tower.Units(piece.grid)));
  if (piece.begin != 0) {
    if (piece.grid == last_piece_.grid && piece.begin == last_piece_.end) return absl::OkStatus();
    return Invalid("it neither begins an image nor goes on where the last piece ended");
  }
  const int64_t bytes = int64_t{3} * piece.grid.tokens() * tower.token_side * tower.token_side;
  RETURN_IF_ERROR(
      CheckRange("the size of pixels", piece.pixels ? std::ssize(*piece.pixels) : 0, bytes, bytes));
  return CheckImagePages(piece.pages, ImageCapacity::Pages(piece.grid));
}

}  // namespace nibble
