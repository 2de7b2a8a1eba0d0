#include "backend/runtime/startup/draft_choice.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "backend/runtime/draft/lookup_drafter.h"

namespace nibble {
namespace {

using Source = DraftOptions::Source;

// The numbers of drafts among which the server chooses. Each costs a set of CUDA graphs.
constexpr int kChosenCounts[] = {1, 2, 3, 5, 7};
// Past this many tokens a GPU's step takes time in proportion to them, so drafts gain little, while
// each position costs a row of logits.
constexpr int kMostChosenPositions = 256;

absl::Status CheckFlags(const BackendOptions& options) {
  const DraftOptions& draft = options.draft;
  if (draft.tokens < 0 || draft.tokens > kMaxDrafts) {
    return Invalid("--draft-tokens must be from 1 to ", kMaxDrafts, ", but is ", draft.tokens);
  }
  if (draft.acceptance == 0) return absl::OkStatus();
  if (!(draft.acceptance >= 1 && draft.acceptance <= 1 + kMaxDrafts)) {
    return Invalid("--draft-acceptance must be from 1 to ", 1 + kMaxDrafts, ", but is ",
                   draft.acceptance);
  }
  if (options.random_weights) return absl::OkStatus();
  return Invalid("--draft-acceptance spoils the answers, so it needs --random-weights");
}

}  // namespace

absl::StatusOr<DraftChoice> DraftChoice::Make(
    const BackendOptions& options, const Target& target,
    const std::function<absl::Status(const DraftChoice&)>& fits) {
  RETURN_IF_ERROR(CheckFlags(options));
  const auto attempt = [&](Source source) -> absl::StatusOr<DraftChoice> {
    BackendOptions resolved = options;
    resolved.draft.source = source;
    ASSIGN_OR_RETURN(DraftChoice choice, Open(resolved, target));
    RETURN_IF_ERROR(fits(choice));
    return choice;
  };
  if (options.draft.source != Source::kAuto) return attempt(options.draft.source);

  // What fails without a drafter is no fault of one.
  ASSIGN_OR_RETURN(DraftChoice none, attempt(Source::kNone));
  for (const auto& [source, name] :
       {std::pair(Source::kMtp, "mtp"), std::pair(Source::kLookup, "lookup")}) {
    absl::StatusOr<DraftChoice> choice = attempt(source);
    if (choice.ok()) return choice;
    if (absl::IsNotFound(choice.status())) continue;
    spdlog::warn("--draft auto does without {}: {}", name, choice.status().ToString());
  }
  return none;
}

absl::StatusOr<DraftChoice> DraftChoice::Open(const BackendOptions& options, const Target& target) {
  DraftChoice choice;
  const DraftOptions& draft = options.draft;
  if (draft.source == Source::kNone) return choice;
  int most = kMaxDrafts;
  if (draft.source != Source::kLookup) {
    ASSIGN_OR_RETURN(choice.model_, DraftModel::Open(options, target.checkpoint, target.spec,
                                                     target.weights, target.headers_only));
    most = choice.model_->max_drafts();
  }
  if (draft.tokens > most) {
    return Invalid("--draft-tokens is ", draft.tokens, ", but this drafter makes at most ", most);
  }
  choice.is_fixed_ = draft.tokens > 0;
  if (choice.is_fixed_) {
    choice.counts_ = {draft.tokens};
  } else {
    std::ranges::copy_if(kChosenCounts, std::back_inserter(choice.counts_),
                         [most](int count) { return count <= most; });
  }
  return choice;
}

std::string DraftChoice::name() const {
  if (model_) return model_->name();
  return counts_.empty() ? "none" : "lookup";
}

DrafterNeeds DraftChoice::needs() const {
  if (model_) return model_->needs();
  return counts_.empty() ? DrafterNeeds() : LookupNeeds();
}

ModelSpec DraftChoice::CachedLayers(const ModelSpec& target) const {
  ModelSpec spec{.layers = target.layers};
  if (!model_) return spec;
  std::ranges::copy(model_->cached_layers(), std::back_inserter(spec.layers));
  for (LayerSpec& layer : spec.layers) {
    if (!model_->looks_back() || !layer.has_attention()) continue;
    int& window = layer.attention().window;
    if (window > 0 && window < target.max_context) ++window;
  }
  return spec;
}

void DraftChoice::Limit(Limits& limits) const {
  if (counts_.empty()) return;
  limits.max_drafts = counts_.back();
  limits.draft_positions =
      std::min(limits.slots * (1 + limits.max_drafts), limits.max_batch_tokens);
  if (!is_fixed_) limits.draft_positions = std::min(limits.draft_positions, kMostChosenPositions);
  limits.head_rows = std::max(limits.head_rows, limits.draft_positions);
}

absl::StatusOr<Speculation> DraftChoice::Load(Device& device, Model& target,
                                              const Weights& target_weights, const Limits& limits,
                                              const LayerBuilder& build_layers) const {
  Speculation speculation{.draft_counts = counts_};
  target.info.drafter = name();
  if (counts_.empty()) return speculation;
  ASSIGN_OR_RETURN(speculation.commit, StateCommit::Load(target.spec, target_weights, device));
  if (!model_) {
    speculation.drafter = MakeLookupDrafter();
    return speculation;
  }
  absl::StatusOr<LoadedDrafter> loaded = model_->Load(device, target, limits, build_layers);
  RETURN_IF_ERROR(model_->CheckUnchanged());
  RETURN_IF_ERROR(loaded.status());
  speculation.drafter = std::move(loaded->drafter);
  target.info.weight_bytes += loaded->weight_bytes;
  std::ranges::copy(loaded->experts, std::back_inserter(target.experts));
  return speculation;
}

}  // namespace nibble
