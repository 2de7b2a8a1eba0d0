#include "backend/runtime/startup/expert_switch.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <chrono>
#include <optional>
#include <utility>
#include <vector>

#include "base/math.h"

namespace nibble {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;
using Layers = std::vector<ExpertBanks*>;

// The batch sizes to time, which are those of the CUDA graphs. One token has nothing to group.
constexpr int kTokenCounts[] = {2, 4, 8, 16, 24, kMaxSelectedTokens};
// No replay starts after this much time. One replay takes less than all those before it, so the
// whole stays within 2 s.
constexpr Seconds kBudget(1);
// A timing reads this many bytes, well above a GPU's L2, because in a real step an expert's weights
// come from memory.
constexpr size_t kRotatedBytes = size_t{128} << 20;
// The first replay may load kernels, and the fastest of several is the least disturbed.
constexpr int kMinReplays = 2, kMaxReplays = 5;
constexpr Seconds kEnoughReplayed(0.005);

bool RunAlike(const ExpertBanks& a, const ExpertBanks& b) {
  return a.gate_up->shape() == b.gate_up->shape() && a.top_k == b.top_k && a.formats == b.formats;
}

std::vector<Layers> GroupByKind(std::span<const std::shared_ptr<ExpertBanks>> layers) {
  std::vector<Layers> kinds;
  for (const std::shared_ptr<ExpertBanks>& layer : layers) {
    const auto kind =
        std::ranges::find_if(kinds, [&](const Layers& k) { return RunAlike(*k[0], *layer); });
    (kind == kinds.end() ? kinds.emplace_back() : *kind).push_back(layer.get());
  }
  return kinds;
}

// Keeps as many of the layers as it takes for even one token to read kRotatedBytes.
Layers EnoughOf(Layers layers) {
  const ExpertBanks& first = *layers[0];
  const size_t bytes_per_token =
      (first.gate_up->bytes() + first.down->bytes()) / first.down->shape().experts * first.top_k;
  layers.resize(std::min(layers.size(), CeilDiv(kRotatedBytes, bytes_per_token)));
  return layers;
}

// Times layers of one kind.
class Timer {
 public:
  Timer(Device& device, const Scratch& scratch, Fence& fence, Layers layers,
        Clock::time_point deadline)
      : device_(device),
        scratch_(scratch),
        fence_(fence),
        layers_(std::move(layers)),
        deadline_(deadline) {}

  // Stops at the deadline, or once the grouped kernels win under both patterns: they only gain
  // from more tokens.
  absl::StatusOr<std::vector<ExpertTiming>> TimeUpTo(int max_tokens) {
    std::vector<ExpertTiming> timings;
    for (const int tokens : kTokenCounts) {
      if (tokens > max_tokens) break;
      ExpertTiming timing{tokens};
      bool grouped_wins = true;
      for (size_t i = 0; i < kRoutePatterns.size(); ++i) {
        RETURN_IF_ERROR(SetInputs(tokens, kRoutePatterns[i]));
        ASSIGN_OR_RETURN(const auto selected, Time(tokens, &ExpertBanks::RunSelected));
        ASSIGN_OR_RETURN(const auto grouped, Time(tokens, &ExpertBanks::RunGrouped));
        if (!selected || !grouped) return timings;
        timing.selected_seconds[i] = selected->count();
        timing.grouped_seconds[i] = grouped->count();
        grouped_wins &= grouped < selected;
      }
      spdlog::debug(
          "Experts on {} tokens, selected and grouped: {:.1f} and {:.1f} us when balanced, {:.1f} "
          "and {:.1f} us on a hot set",
          tokens, 1e6 * timing.selected_seconds[0], 1e6 * timing.grouped_seconds[0],
          1e6 * timing.selected_seconds[1], 1e6 * timing.grouped_seconds[1]);
      timings.push_back(timing);
      if (grouped_wins) break;
    }
    return timings;
  }

 private:
  size_t Elements(int tokens) const {
    return static_cast<size_t>(tokens) * layers_[0]->gate_up->shape().columns;
  }

  absl::Status SetInputs(int tokens, RoutePattern pattern) {
    const Routes routes = layers_[0]->RoutesOf(tokens);
    RETURN_IF_ERROR(Execute(device_, RoutePatternParams{routes, pattern},
                            RoutePatternBuffers{scratch_.selected.first(routes.assignments()),
                                                scratch_.routing.first(routes.assignments())}));
    // Uninitialized memory might hold denormals, which slow a CPU.
    const std::vector<Bf16> ones(Elements(tokens), ToBf16(1.0f));
    return device_.Upload(std::as_bytes(std::span(ones)),
                          std::as_writable_bytes(scratch_.hidden.first(ones.size())));
  }

  // Returns the time of one layer, or nothing if the deadline came first.
  absl::StatusOr<std::optional<Seconds>> Time(int tokens, decltype(&ExpertBanks::Run) kernels) {
    const auto work = [&]() -> absl::Status {
      for (const ExpertBanks* layer : layers_) {
        RETURN_IF_ERROR((layer->*kernels)(device_, scratch_,
                                          scratch_.hidden.first(Elements(tokens)),
                                          scratch_.mixed.first(Elements(tokens))));
      }
      return absl::OkStatus();
    };
    ASSIGN_OR_RETURN(const std::unique_ptr<Recording> recording, device_.Record(work));
    Seconds fastest = Seconds::max(), total{};
    for (int i = 0; i < kMaxReplays && (i < kMinReplays || total < kEnoughReplayed); ++i) {
      const Clock::time_point start = Clock::now();
      if (start > deadline_) return std::nullopt;
      RETURN_IF_ERROR(recording->Replay());
      RETURN_IF_ERROR(fence_.Place());
      RETURN_IF_ERROR(fence_.Wait(absl::InfiniteFuture()).status());
      const Seconds taken = Clock::now() - start;
      fastest = std::min(fastest, taken);
      total += taken;
    }
    return fastest / layers_.size();
  }

  Device& device_;
  const Scratch& scratch_;
  Fence& fence_;
  const Layers layers_;
  const Clock::time_point deadline_;
};

// The worst slowdown, and to break ties, the sum of all.
std::pair<double, double> Slowdowns(std::span<const ExpertTiming> timings, int grouped_from) {
  double worst = 0, sum = 0;
  for (const auto& [tokens, selected, grouped] : timings) {
    for (size_t i = 0; i < kRoutePatterns.size(); ++i) {
      const double taken = tokens >= grouped_from ? grouped[i] : selected[i];
      const double slowdown = taken / std::min(selected[i], grouped[i]);
      worst = std::max(worst, slowdown);
      sum += slowdown;
    }
  }
  return {worst, sum};
}

}  // namespace

int ChooseGroupedFrom(std::span<const ExpertTiming> timings) {
  int best = (timings.empty() ? 1 : timings.back().tokens) + 1;
  for (const ExpertTiming& timing : timings) {
    if (Slowdowns(timings, timing.tokens) < Slowdowns(timings, best)) best = timing.tokens;
  }
  return std::min(best, kMaxSelectedTokens + 1);
}

absl::Status ChooseExpertKernels(Device& device, const Scratch& scratch, int max_tokens,
                                 std::span<const std::shared_ptr<ExpertBanks>> layers, int forced) {
  if (forced < 0 || forced > kMaxSelectedTokens + 1) {
    return Invalid("the grouped kernels must take over at 1 to ", kMaxSelectedTokens + 1,
                   " tokens, not at ", forced);
  }
  if (forced > 0 || layers.empty()) {
    for (const std::shared_ptr<ExpertBanks>& layer : layers) layer->grouped_from = forced;
    return absl::OkStatus();
  }

  ASSIGN_OR_RETURN(const std::unique_ptr<Fence> fence, device.MakeFence());
  const std::vector<Layers> kinds = GroupByKind(layers);
  const auto share = std::chrono::duration_cast<Clock::duration>(kBudget / kinds.size());
  Clock::time_point deadline = Clock::now();
  for (const Layers& kind : kinds) {
    const Clock::time_point start = Clock::now();
    deadline += share;
    Timer timer(device, scratch, *fence, EnoughOf(kind), deadline);
    ASSIGN_OR_RETURN(const std::vector<ExpertTiming> timings, timer.TimeUpTo(max_tokens));
    const int grouped_from = ChooseGroupedFrom(timings);
    for (ExpertBanks* layer : kind) layer->grouped_from = grouped_from;
    spdlog::info(
        "Experts ({}) in {} layers take the grouped kernels from {} tokens; timed in {:.2f} s",
        kind[0]->formats, kind.size(), grouped_from, Seconds(Clock::now() - start).count());
  }
  return absl::OkStatus();
}

}  // namespace nibble
