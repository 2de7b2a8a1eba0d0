#include "backend/runtime/startup/sizing.h"

#include <algorithm>
#include <climits>
#include <cstdint>

#include "backend/runtime/step/workspace.h"
#include "backend/step_sizes.h"
#include "base/format_bytes.h"
#include "base/math.h"
#include "base/setting_limits.h"

namespace nibble {
namespace {

constexpr int64_t kMaxPageEntries = 1 << 28;  // So that their indices fit an int.
// With few slots, the head still takes enough rows at once to be worth reading its weights.
constexpr int kMinHeadRows = 32;
// This share of memory stays free, for the rounding of allocations and for what a driver takes
// later.
constexpr double kHeadroom = 0.02;
// If it can, a default cache has room for each sequence's recurrent state and two snapshots.
constexpr int kStatesPerSlot = 3;
// No plan knows what a driver will take for kernels and graphs, but it is less than this.
constexpr size_t kMostDriverBytes = size_t{2} << 30;

size_t ShareOf(size_t bytes, double share) {
  return static_cast<size_t>(static_cast<double>(bytes) * share);
}

template <class... Pieces>
absl::Status TooBig(const Pieces&... pieces) {
  return absl::ResourceExhaustedError(absl::StrCat(pieces...));
}

// 0 leaves a flag unset.
absl::Status CheckFlag(const char* flag, int64_t value, int64_t low, int64_t high) {
  if (value == 0 || (value >= low && value <= high)) return absl::OkStatus();
  return Invalid(flag, " must be from ", low, " to ", high, ", but is ", value);
}

absl::Status CheckFlags(const BackendOptions& options, const ModelSpec& spec) {
  if (options.max_context > spec.max_context) {
    return Invalid("--max-context is ", options.max_context, ", but the model's limit is ",
                   spec.max_context, "; lower it or leave it out");
  }
  RETURN_IF_ERROR(CheckFlag("--max-context", options.max_context, kMinContext, spec.max_context));
  RETURN_IF_ERROR(CheckFlag("--kv-cache-tokens", options.kv_cache_tokens, 1, kMaxCacheTokens));
  RETURN_IF_ERROR(CheckFlag("--max-running", options.max_running, 1, kMaxSlots));
  RETURN_IF_ERROR(CheckFlag("--max-batch-tokens", options.max_batch_tokens, 1, kMaxBatchTokens));
  if (options.max_batch_tokens > 0 && options.max_running > options.max_batch_tokens) {
    return Invalid("--max-batch-tokens is ", options.max_batch_tokens,
                   ", but a step needs a token for each of the ", options.max_running,
                   " sequences of --max-running; raise the one or lower the other");
  }
  return absl::OkStatus();
}

// The most entries that one row's page tables take on the device.
int64_t EntriesOfRow(const Capacity& capacity) {
  int64_t entries = int64_t{3} * capacity.state_pages;  // The tables of a RowState.
  for (const CacheGroup& group : capacity.groups) {
    const auto pages = CeilDiv<int64_t>(capacity.max_context, capacity.PageTokens(group));
    entries += std::min<int64_t>(pages, capacity.MostPages(group)) * group.page_scale;
  }
  return entries;
}

}  // namespace

Sizing::Sizing(const BackendOptions& options, const DeviceProfile& profile, const ModelSpec& spec,
               const DraftChoice& draft, std::string device_name, int page_tokens,
               const MemoryInfo& memory)
    : options_(options),
      profile_(profile),
      spec_(spec),
      draft_(draft),
      device_name_(std::move(device_name)),
      wanted_context_(options.max_context > 0 ? options.max_context : spec.max_context),
      layout_(CacheLayout::Of(draft.CachedLayers(spec), wanted_context_, page_tokens,
                              options.kv_cache_type)),
      page_bytes_(layout_.PageBytes()),
      usable_bytes_(ShareOf(memory.free_bytes, 1 - kHeadroom)),
      budget_bytes_(std::min(usable_bytes_, ShareOf(memory.total_bytes, profile.memory_fraction))) {
}

absl::StatusOr<MemoryPlan> Sizing::PlanMemory(const WeightSizes& weights,
                                              const AdapterSet& adapters,
                                              const TowerSizes& tower) const {
  MemoryPlan plan{.weights = weights};
  plan.weights.bytes += tower.weight_bytes;
  plan.weights.quantized_bytes += tower.weight_bytes;
  if (draft_.model() != nullptr) {
    ASSIGN_OR_RETURN(const size_t bytes, draft_.model()->WeightBytes(profile_.matrix_bytes));
    plan.weights.bytes += bytes;
    plan.weights.quantized_bytes += bytes;
  }
  RETURN_IF_ERROR(CheckWeights(plan.weights));
  ASSIGN_OR_RETURN(MemoryPlan usual, PlanSteps(plan, adapters, tower, 0));
  if (options_.max_batch_tokens > 0 || profile_.large_step_tokens == nullptr) return usual;
  for (int tokens = profile_.large_step_tokens(spec_); tokens > usual.limits.max_batch_tokens;
       tokens /= 2) {
    absl::StatusOr<MemoryPlan> large = PlanSteps(plan, adapters, tower, tokens);
    if (large.ok() && CanSpare(*large, usual)) return large;
  }
  return usual;
}

// Large steps must cost little of the cache, and nothing of the context.
bool Sizing::CanSpare(const MemoryPlan& large, const MemoryPlan& usual) const {
  const auto used = [](const MemoryPlan& plan) {
    return plan.weights.bytes + plan.workspace_bytes + plan.device_scratch_bytes;
  };
  if (used(large) + kLargeStepLeastLeftBytes > budget_bytes_) return false;
  if (used(large) > used(usual) + ShareOf(budget_bytes_ - used(usual), kLargeStepMemoryShare)) {
    return false;
  }
  const absl::StatusOr<CacheSize> cache = ChooseCache(large.limits, used(large) + kMostDriverBytes);
  return cache.ok() && cache->max_context >= usual.context;
}

absl::StatusOr<MemoryPlan> Sizing::PlanSteps(MemoryPlan plan, const AdapterSet& adapters,
                                             const TowerSizes& tower, int least_step_tokens) const {
  const int slots = options_.max_running > 0 ? options_.max_running : profile_.slots;
  const int image_step_tokens = tower.row_tokens > 0 ? tower.row_tokens + slots : 0;
  ASSIGN_OR_RETURN(plan.limits, ChooseLimits(plan.weights.bytes,
                                             std::max(least_step_tokens, image_step_tokens)));
  if (plan.limits.max_batch_tokens < image_step_tokens) {
    return Invalid("--max-batch-tokens is ", plan.limits.max_batch_tokens,
                   ", but this model reads an image in one step, which takes ", image_step_tokens,
                   "; raise it, or lower --max-image-tokens");
  }
  plan.limits.images = tower.workspace_bytes > 0;
  plan.workspace_bytes = WorkspaceBytes(plan.limits, adapters) + tower.workspace_bytes;
  plan.device_scratch_bytes =
      profile_.kernel_bytes(plan.weights) + profile_.layer_bytes(spec_, plan.limits);
  if (draft_.model() != nullptr) {
    plan.device_scratch_bytes +=
        profile_.layer_bytes(draft_.model()->decoder(), DrafterLimits(plan.limits));
  }
  plan.sequence_bytes =
      CapacityOf(plan.limits).PagesOfSequence(plan.limits.max_context) * page_bytes_;
  ASSIGN_OR_RETURN(const CacheSize cache,
                   ChooseCache(plan.limits, plan.weights.bytes + plan.workspace_bytes));
  plan.context = cache.max_context;
  return plan;
}

size_t Sizing::WorkspaceBytes(const Limits& limits, const AdapterSet& adapters) const {
  const auto has_head = [](const Adapter& adapter) {
    return adapter.Saved(MatrixSpec::Role::kHead).has_value();
  };
  size_t floats = LowRanks::WorkspaceFloats(adapters, limits.max_batch_tokens);
  if (std::ranges::any_of(adapters.fixed, has_head))
    floats += size_t{1} * limits.head_rows * spec_.vocabulary_size;
  const size_t draft_bytes = draft_.model() != nullptr ? draft_.model()->WorkspaceBytes(limits) : 0;
  return Workspace::DeviceBytes(spec_, limits, draft_.needs()) + draft_bytes +
         floats * sizeof(float);
}

absl::Status Sizing::CheckWeights(const WeightSizes& weights) const {
  if (weights.bytes < budget_bytes_) return absl::OkStatus();
  std::string advice = "use a smaller model";
  if (weights.quantized_bytes < budget_bytes_) {
    advice = absl::StrCat("with --quantize affine4 they need ",
                          FormatBytes(weights.quantized_bytes), "; use that or a smaller model");
  }
  if (options_.adapter_places > 0) advice += ", or lower --max-loras or --max-lora-rank";
  return TooBig("the model is too big: its weights need ", FormatBytes(weights.bytes), ", but ",
                Budget(), "; ", advice, weights.bytes < usable_bytes_ ? OrRaiseBudget() : "");
}

absl::StatusOr<Limits> Sizing::ChooseLimits(size_t used_bytes, int least_step_tokens) const {
  RETURN_IF_ERROR(CheckFlags(options_, spec_));
  Limits limits{.slots = options_.max_running, .max_batch_tokens = options_.max_batch_tokens};
  if (limits.max_batch_tokens == 0) {
    limits.max_batch_tokens =
        std::max({profile_.max_batch_tokens, least_step_tokens, limits.slots});
  }
  if (limits.slots == 0) limits.slots = std::min(profile_.slots, limits.max_batch_tokens);
  if (const int least = CapacityOf(limits).CutTokens(); limits.max_batch_tokens < least) {
    return Invalid("--max-batch-tokens is ", limits.max_batch_tokens,
                   ", but with --deterministic a model with recurrent layers reads a prompt in "
                   "multiples of ",
                   least, " tokens; raise it to at least that");
  }
  limits.head_rows = std::min(std::max(limits.slots, kMinHeadRows), limits.max_batch_tokens);
  draft_.Limit(limits);
  limits.adapters = static_cast<int>(options_.adapters.size()) + options_.adapter_places;
  limits.cache_groups = static_cast<int>(layout_.groups.size());
  limits.kv_format = layout_.format;
  RETURN_IF_ERROR(CheckCacheFormat(draft_.CachedLayers(spec_), layout_.format));

  // The cache can only get smaller than it would be now, so page tables need room for no more.
  limits.max_context = wanted_context_;
  ASSIGN_OR_RETURN(const CacheSize cache, ChooseCache(limits, used_bytes));
  limits.max_context = cache.max_context;
  const int64_t page_entries = EntriesOfRow(CapacityOf(limits)) * limits.slots;
  if (page_entries > kMaxPageEntries) {
    return Invalid("the page tables of ", limits.slots, " sequences of ", limits.max_context,
                   " tokens are too large; lower --max-context or --max-running");
  }
  limits.page_entries = static_cast<int>(page_entries);
  return limits;
}

Capacity Sizing::CapacityOf(const Limits& limits) const {
  return layout_.ToCapacity(limits, options_.deterministic);
}

absl::StatusOr<CacheSize> Sizing::ChooseCache(const Limits& limits, size_t used_bytes) const {
  Capacity capacity = CapacityOf(limits);
  const size_t left_bytes = budget_bytes_ - std::min(budget_bytes_, used_bytes);
  const auto pages_in = [&](size_t bytes) {
    // A token's place in the cache is an int.
    return std::min<int64_t>(static_cast<int64_t>(bytes / page_bytes_),
                             INT_MAX / capacity.ResumeTokens());
  };
  const int64_t least_pages = capacity.PagesOfTokens(1), most_pages = pages_in(left_bytes);
  if (most_pages < least_pages) {
    return TooBig("no room is left for the KV cache: the weights and workspaces need ",
                  FormatBytes(used_bytes), ", and ", Budget(),
                  "; lower --max-batch-tokens or --max-running, or use a smaller model",
                  OrRaiseBudget());
  }
  capacity.pages = static_cast<int>(most_pages);
  const auto does_not_fit = [&](const char* flag, int tokens, int64_t pages, int most_tokens) {
    return TooBig(flag, " ", tokens, " needs a KV cache of ", FormatBytes(pages * page_bytes_),
                  ", but ", device_name_, " has ", FormatBytes(left_bytes), " left, enough for ",
                  most_tokens, " tokens; lower it", OrRaiseBudget());
  };

  const int context = limits.max_context;
  const int64_t context_pages = capacity.PagesOfSequence(context);
  const bool context_is_fixed = options_.max_context > 0;
  const auto wanted_tokens = static_cast<int>(options_.kv_cache_tokens);
  int64_t pages = wanted_tokens > 0 ? capacity.PagesOfTokens(wanted_tokens) : 0;
  if (pages > most_pages) {
    return does_not_fit("--kv-cache-tokens", wanted_tokens, pages, capacity.CacheTokens());
  }
  if (pages == 0) {
    pages = pages_in(std::min(ShareOf(left_bytes, profile_.cache_share), profile_.max_cache_bytes));
    // States come on top of that share, within a third of what it leaves.
    const int64_t state_pages = int64_t{kStatesPerSlot} * capacity.state_pages;
    pages += std::min(state_pages * limits.slots, (most_pages - pages) / 3);
    // Pages that have left a window still serve the prefix cache, so the upper bound counts them.
    const int64_t slot_pages = capacity.PagesOfTokens(context) - capacity.state_pages + state_pages;
    pages = std::clamp(pages, context_is_fixed ? context_pages : least_pages,
                       slot_pages * limits.slots);
    if (pages > most_pages) {
      return does_not_fit("--max-context", context, pages, capacity.LongestSequence());
    }
  } else if (context_is_fixed && pages < context_pages) {
    capacity.pages = static_cast<int>(pages);
    return Invalid("--max-context is ", context, ", but --kv-cache-tokens is only ", wanted_tokens,
                   ", enough for a context of ", capacity.LongestSequence(),
                   "; lower the one or raise the other");
  }
  capacity.pages = static_cast<int>(pages);
  return CacheSize{capacity.pages, capacity.LongestSequence()};
}

absl::Status Sizing::Explain(const absl::Status& status) const {
  if (!absl::IsResourceExhausted(status)) return status;
  return TooBig(status.message(), "; ", Budget(),
                "; lower --max-batch-tokens, --max-running or --kv-cache-tokens, or use a smaller "
                "model");
}

std::string Sizing::Budget() const {
  return absl::StrCat(device_name_, " has ", FormatBytes(budget_bytes_), " to spare");
}

std::string Sizing::OrRaiseBudget() const {
  if (profile_.memory_flag == nullptr || budget_bytes_ == usable_bytes_) return "";
  return absl::StrCat(", or raise ", profile_.memory_flag);
}

}  // namespace nibble
