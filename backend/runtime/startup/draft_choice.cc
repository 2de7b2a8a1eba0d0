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

// Unasked, a drafter may shorten the context to no less than this share.
constexpr double kLeastContextShare = 0.75;

}  // namespace

bool DraftChoice::IsOptional(const DraftOptions& draft) {
  return draft.source == Source::kAuto && draft.tokens == 0 && draft.acceptance == 0;
}

absl::StatusOr<DraftChoice> DraftChoice::Make(const BackendOptions& options, const Target& target,
                                              const ContextWith& context_with) {
  const auto attempt = [&](Source source, double least_context) -> absl::StatusOr<DraftChoice> {
    BackendOptions resolved = options;
    resolved.draft.source = source;
    ASSIGN_OR_RETURN(DraftChoice choice, Open(resolved, target));
    ASSIGN_OR_RETURN(const int context, context_with(choice));
    if (context >= least_context) return choice;
    return absl::ResourceExhaustedError(
        absl::StrCat("it would leave a context of only ", context, " tokens"));
  };
  if (options.draft.source != Source::kAuto) return attempt(options.draft.source, 0);

  // What fails without a drafter is no fault of one.
  ASSIGN_OR_RETURN(const int context, context_with(DraftChoice()));
  const auto pass_over = [](const char* name, const absl::Status& cause) {
    spdlog::warn("--draft auto does without {}: {}", name, std::string(cause.message()));
  };
  absl::StatusOr<DraftChoice> choice = attempt(Source::kMtp, kLeastContextShare * context);
  if (choice.ok()) return choice;
  if (!absl::IsNotFound(choice.status())) pass_over("mtp", choice.status());
  if (!IsOptional(options.draft)) return attempt(Source::kLookup, 0);
  choice = attempt(Source::kLookup, kLeastContextShare * context);
  if (choice.ok()) return choice;
  pass_over("lookup", choice.status());
  return DraftChoice();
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
  if (options.max_batch_tokens > 0) most = std::min(most, options.max_batch_tokens - 1);
  if (const int least = std::max(draft.tokens, 1); least > most) {
    return Invalid("--max-batch-tokens is ", options.max_batch_tokens,
                   ", but a token and its drafts need ", 1 + least);
  }
  choice.is_fixed_ = draft.tokens > 0;
  if (choice.is_fixed_) {
    choice.counts_ = {draft.tokens};
  } else {
    std::ranges::copy_if(kChosenCounts, std::back_inserter(choice.counts_),
                         [most](int count) { return count <= most; });
  }
  if (const int tokens = 1 + choice.counts_.back(); draft.acceptance > tokens) {
    return Invalid("--draft-acceptance is ", draft.acceptance, ", but a step has at most ", tokens,
                   " tokens");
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
