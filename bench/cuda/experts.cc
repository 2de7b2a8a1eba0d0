#include "bench/cuda/experts.h"

#include <algorithm>
#include <cstdio>

#include "absl/strings/str_format.h"
#include "kernels/cuda/moe/experts.h"

namespace nibble::cuda {
namespace {

constexpr int kExperts = 128, kTopK = 8, kHidden = 2048, kWidth = 768;
constexpr int kLayers = 12;  // Even one token's experts then overflow the L2 cache.

using Banks = std::vector<std::unique_ptr<Bank>>;

absl::StatusOr<Banks> LoadBanks(CudaDevice& device, const std::string& format, bool gated) {
  const MatrixSource expert{.shape = {gated ? kWidth : kHidden, gated ? kHidden : kWidth},
                            .random = {{1, 0.02f}},
                            .quantize = QuantizeOf(format)};
  const BankSource source{std::vector(kExperts, expert), std::vector(gated ? kExperts : 0, expert)};
  Banks banks(kLayers);
  for (auto& bank : banks) {
    ASSIGN_OR_RETURN(bank, device.LoadBank(source));
  }
  return banks;
}

// The buffers of one token count, with routes of one pattern.
class Mixture {
 public:
  Mixture(CudaDevice& device, int tokens, RoutePattern pattern)
      : device_(device), routes_{tokens, kExperts, kTopK}, pattern_(pattern) {}

  absl::Status Prepare() {
    const size_t count = routes_.assignments();
    for (Array<int32_t>* array : {&selected_, &sources_, &places_}) {
      ASSIGN_OR_RETURN(*array, device_.Allocate<int32_t>(count));
    }
    ASSIGN_OR_RETURN(offsets_, device_.Allocate<int32_t>(kExperts + 1));
    ASSIGN_OR_RETURN(routing_, device_.Allocate<float>(count));
    ASSIGN_OR_RETURN(parts_, device_.Allocate<float>(count * kHidden));
    ASSIGN_OR_RETURN(x_, RandomActivations(device_, count * kHidden));
    RETURN_IF_ERROR(Pattern());
    return Sort();
  }

  absl::Status TimeProduct(const Options& options, const std::string& format, const Banks& banks,
                           bool grouped) {
    const bool gated = banks[0]->shape().gated;
    const ExpertRoutes routes =
        grouped ? ExpertRoutes::Grouped(routes_, offsets_.data(), sources_.data())
        : gated ? ExpertRoutes::Selected(routes_, selected_.data())
                : ExpertRoutes::Reduced(routes_, selected_.data(), routing_.data());
    auto* const y = reinterpret_cast<Bf16*>(parts_.data());
    const Epilogue epilogue = gated     ? Epilogue::Gated(y, Activation::kSilu)
                              : grouped ? Epilogue::Store(parts_.data())
                                        : Epilogue::Store(y);
    const auto tiles = [&](int i) { return static_cast<const CudaBank&>(*banks[i]).sets[0].tiles; };
    const ExpertWork work{routes.routed, routes_.tokens, kTopK, kExperts,
                          routes_.tokens <= kMaxSelectedTokens};
    const GpuLimits& limits = device_.queue().limits;
    const int touched =
        pattern_ == RoutePattern::kHotSet ? kTopK : std::min(kExperts, routes_.tokens * kTopK);
    return TimePlans(
        device_, options,
        {.label = Label(
             format, absl::StrCat(grouped ? "grouped " : "selected ", gated ? "gate/up" : "down")),
         .bytes = static_cast<double>(tiles(0).bytes()) * touched,
         .operations = 2.0 * routes_.tokens * kTopK * tiles(0).rows * tiles(0).columns,
         .launches = routes_.tokens > 512 ? 2 : kLayers},
        *PlanExperts(tiles(0), work, limits), ExpertCandidates(tiles(0), work, limits),
        [&](const GemmPlan& plan, int i) {
          Gemm gemm = Gemm::OfExperts(tiles(i), x_.data(), routes_.tokens, routes, epilogue);
          gemm.routes.x_by_token = gated;
          return ToStatus(LaunchGemm(device_.queue(), gemm, plan), "launch");
        });
  }

  // The router goes last, since it overwrites the routes.
  absl::Status TimeRouting() {
    using Kernel = absl::Status (Mixture::*)();
    const std::pair<const char*, Kernel> kernels[] = {{"route pattern", &Mixture::Pattern},
                                                      {"sort", &Mixture::Sort},
                                                      {"combine", &Mixture::Combine},
                                                      {"router", &Mixture::Route}};
    for (const auto& kernel : kernels) {
      ASSIGN_OR_RETURN(const double us, Microseconds(device_, kLayers, [&](int) {
                         return (this->*kernel.second)();
                       }));
      std::printf("%s %8.1f us\n", Label("", kernel.first).c_str(), us);
    }
    return absl::OkStatus();
  }

 private:
  std::string Label(const std::string& format, const std::string& kernel) const {
    return absl::StrFormat("%-8s %-16s %-8s %5d tokens", format, kernel,
                           pattern_ == RoutePattern::kHotSet ? "hot set" : "balanced",
                           routes_.tokens);
  }

  absl::Status Pattern() {
    ASSIGN_OR_RETURN(const auto spec, RoutePatternSpec::Create({routes_, pattern_}));
    return device_.Execute(spec, {selected_.span(), routing_.span()});
  }
  absl::Status Sort() {
    ASSIGN_OR_RETURN(const auto spec, ExpertSortSpec::Create({routes_}));
    return device_.Execute(spec,
                           {selected_.span(), offsets_.span(), sources_.span(), places_.span()});
  }
  absl::Status Combine() {
    ASSIGN_OR_RETURN(const auto spec, ExpertCombineSpec::Create({routes_, kHidden}));
    return device_.Execute(
        spec, {parts_.span(), places_.span(), routing_.span(), x_.first(spec->output_elements())});
  }
  absl::Status Route() {
    ASSIGN_OR_RETURN(const auto spec, RouterSpec::Create({routes_}));
    return device_.Execute(
        spec,
        {parts_.first(size_t{kExperts} * routes_.tokens), {}, selected_.span(), routing_.span()});
  }

  CudaDevice& device_;
  const Routes routes_;
  const RoutePattern pattern_;
  Array<int32_t> selected_, offsets_, sources_, places_;
  Array<float> routing_, parts_;
  Array<Bf16> x_;
};

}  // namespace

absl::Status TimeExperts(CudaDevice& device, const Options& options) {
  for (const std::string& format : options.formats) {
    ASSIGN_OR_RETURN(const Banks gate_up, LoadBanks(device, format, true));
    ASSIGN_OR_RETURN(const Banks down, LoadBanks(device, format, false));
    for (const int tokens : options.tokens) {
      for (const RoutePattern pattern : {RoutePattern::kBalanced, RoutePattern::kHotSet}) {
        Mixture mixture(device, tokens, pattern);
        RETURN_IF_ERROR(mixture.Prepare());
        for (const bool grouped : {false, true}) {
          if (!grouped && tokens > kMaxSelectedTokens) continue;
          RETURN_IF_ERROR(mixture.TimeProduct(options, format, gate_up, grouped));
          RETURN_IF_ERROR(mixture.TimeProduct(options, format, down, grouped));
        }
        if (format == options.formats.back()) RETURN_IF_ERROR(mixture.TimeRouting());
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace nibble::cuda
