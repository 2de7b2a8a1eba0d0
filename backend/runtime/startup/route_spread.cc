#include "backend/runtime/startup/route_spread.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <set>
#include <vector>

#include "backend/runtime/startup/own_rows.h"
#include "base/math.h"

namespace nibble {
namespace {

constexpr int kStepTokens[] = {8, 32, 128};
constexpr int kDecodeSteps = 4;
constexpr int kMaxContextTokens = 64;  // More would only slow the start.

absl::Status RunStep(Backend& backend, const StepPlan& plan) {
  RETURN_IF_ERROR(backend.Forward(plan));
  return backend.Wait(absl::InfiniteFuture()).status();
}

absl::Status ReadRandomPrompts(Backend& backend, const OwnRows& own, int rows, int prompt_tokens) {
  const int rows_per_step = backend.capacity().max_batch_tokens / prompt_tokens;
  for (int first = 0; first < rows; first += rows_per_step) {
    StepPlan plan;
    for (int slot = first; slot < std::min(rows, first + rows_per_step); ++slot) {
      std::vector<TokenId> prompt(prompt_tokens);
      for (int i = 0; i < prompt_tokens; ++i) {
        prompt[i] = static_cast<TokenId>(RandomWord(slot, i) % backend.info().vocabulary_size);
      }
      plan.resets.push_back({.slot = slot, .sampling = {.temperature = 0}});
      plan.rows.push_back(own.Prompt(slot, std::move(prompt)));
    }
    RETURN_IF_ERROR(RunStep(backend, plan));
  }
  return absl::OkStatus();
}

// The mean over consecutive runs of `assignments`.
double MeanDistinct(std::span<const int32_t> selected, size_t assignments) {
  const size_t runs = selected.size() / assignments;
  size_t sum = 0;
  for (size_t run = 0; run < runs; ++run) {
    const std::span<const int32_t> step = selected.subspan(run * assignments, assignments);
    sum += std::set(step.begin(), step.end()).size();
  }
  return static_cast<double>(sum) / static_cast<double>(runs);
}

}  // namespace

absl::Status LogRouteSpread(Backend& backend, Device& device, const ExpertBanks& experts,
                            std::span<const int32_t> selected, int context_tokens) {
  const Capacity& capacity = backend.capacity();
  const int prompt_tokens = std::min({context_tokens, kMaxContextTokens, capacity.max_batch_tokens,
                                      capacity.max_context - kDecodeSteps});
  if (prompt_tokens < 1) return absl::OkStatus();
  const OwnRows own(capacity, prompt_tokens, kDecodeSteps);
  int rows = 0;
  for (const int tokens : kStepTokens) {
    if (tokens <= capacity.slots && tokens <= capacity.pages / own.pages_per_slot()) rows = tokens;
  }
  if (rows == 0) return absl::OkStatus();
  RETURN_IF_ERROR(ReadRandomPrompts(backend, own, rows, prompt_tokens));

  // A token's routes do not depend on its batch, so part of a step stands for a smaller step.
  const Routes routes = experts.RoutesOf(rows);
  std::vector<int32_t> seen(kDecodeSteps * routes.assignments());
  for (int step = 0; step < kDecodeSteps; ++step) {
    StepPlan plan;
    for (int slot = 0; slot < rows; ++slot) plan.rows.push_back(own.Decode(slot, step));
    RETURN_IF_ERROR(RunStep(backend, plan));
    const auto into = std::span(seen).subspan(step * routes.assignments(), routes.assignments());
    RETURN_IF_ERROR(
        device.Download(std::as_bytes(selected.first(into.size())), std::as_writable_bytes(into)));
  }
  for (const int tokens : kStepTokens) {
    if (tokens > rows) break;
    spdlog::info("Experts that a decode step of {} tokens touches: {:.1f} of {}", tokens,
                 MeanDistinct(seen, experts.RoutesOf(tokens).assignments()) - experts.has_shared,
                 routes.experts - experts.has_shared);
  }
  return absl::OkStatus();
}

}  // namespace nibble
