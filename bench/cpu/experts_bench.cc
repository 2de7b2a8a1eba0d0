// Times the expert kernels on the shapes of granite-3.1-1b-a400m. An iteration is one step through
// all 24 layers, and `tokens` is the rate that kernel allows.
//
//   cpu_kernels_bench --benchmark_filter='grouped_.*/affine4-g64/'
#include <memory>
#include <vector>

#include "bench/cpu/support.h"

namespace nibble {
namespace {

constexpr int kLayers = 24, kHidden = 1024, kExperts = 32, kWidth = 512, kTopK = 8;

// The buffers of one step, with its routes made and sorted. The CPU's kernels take host memory.
struct Step {
  Step(const benchmark::State& state, RoutePattern route_pattern)
      : device(Must(OpenCpuDevice(state.range(1)))),
        routes{static_cast<int>(state.range(0)), kExperts, kTopK},
        pattern(route_pattern) {
    Pattern();
    Sort();
    for (const Bf16 value : RandomValues(routes.tokens * kExperts))
      scores.push_back(ToFloat(value));
  }

  template <class Params, class Buffers>
  void Run(const Params& params, const Buffers& buffers) {
    Must(device->Execute(Must(Validated<Params>::Create(params)), buffers));
  }

  void Route() { Run(RouterParams{routes}, RouterBuffers{scores, {}, selected, routing}); }
  void Pattern() {
    Run(RoutePatternParams{routes, pattern}, RoutePatternBuffers{selected, routing});
  }
  void Sort() {
    Run(ExpertSortParams{routes}, ExpertSortBuffers{selected, offsets, sources, places});
  }
  void Combine() {
    Run(ExpertCombineParams{routes, kHidden}, ExpertCombineBuffers{parts, places, routing, y});
  }

  void Selected(const Bank& bank) {
    const BankProduct product{routes, bank.shape()};
    workspace.resize(product.workspace_bytes());
    if (bank.shape().gated) {
      Run(SelectedGateUpParams{product},
          SelectedGateUpBuffers{x, selected, &bank, workspace, inner});
    } else {
      Run(SelectedReduceParams{product},
          SelectedReduceBuffers{inner, selected, routing, &bank, workspace, y});
    }
  }

  void Grouped(const Bank& bank) {
    const GroupedLinearParams params{{routes, bank.shape()}};
    workspace.resize(params.workspace_bytes());
    if (bank.shape().gated) {
      Run(params, GroupedLinearBuffers{x, offsets, sources, &bank, workspace,
                                       std::as_writable_bytes(std::span(inner))});
    } else {
      Run(params,
          GroupedLinearBuffers{
              inner, offsets, {}, &bank, workspace, std::as_writable_bytes(std::span(parts))});
    }
  }

  const std::unique_ptr<Device> device;
  const Routes routes;
  const RoutePattern pattern;
  const size_t count = routes.assignments();
  std::vector<int32_t> selected = std::vector<int32_t>(count), sources = selected,
                       places = selected;
  std::vector<int32_t> offsets = std::vector<int32_t>(kExperts + 1);
  std::vector<float> scores, routing = std::vector<float>(count);
  std::vector<float> parts = std::vector<float>(count * kHidden);
  std::vector<Bf16> x = RandomValues(routes.tokens * kHidden), y = x;
  std::vector<Bf16> inner = RandomValues(count * kWidth);
  std::vector<std::byte> workspace;
};

void Routing(benchmark::State& state, void (Step::*kernel)(), RoutePattern pattern) {
  Step step(state, pattern);
  for (auto _ : state) {
    for (int layer = 0; layer < kLayers; ++layer) (step.*kernel)();
  }
  state.counters["tokens"] = Rate(step.routes.tokens);
}

struct BankKernel {
  const char* name;
  void (Step::*run)(const Bank&);
  bool gated;
};

void Product(benchmark::State& state, BankKernel kernel, WeightFormat format,
             RoutePattern pattern) {
  Step step(state, pattern);
  const std::vector<Bf16> noise = RandomValues(kWidth * kHidden);
  const MatrixShape shape{kernel.gated ? kWidth : kHidden, kernel.gated ? kHidden : kWidth, format};
  BankSource source{std::vector(kExperts, SourceOver(std::as_bytes(std::span(noise)), shape))};
  if (kernel.gated) source.up = source.experts;
  std::vector<std::unique_ptr<Bank>> banks;
  for (int layer = 0; layer < kLayers; ++layer)
    banks.push_back(Must(step.device->LoadBank(source)));
  for (auto _ : state) {
    for (const auto& bank : banks) (step.*kernel.run)(*bank);
  }
  state.counters["tokens"] = Rate(step.routes.tokens);
  state.counters["flop"] =
      Rate(2.0 * kLayers * step.count * kWidth * kHidden * (kernel.gated ? 2 : 1));
}

template <class Function, class... Arguments>
void AddRows(const std::string& name, Function function, Arguments... arguments) {
  AddBenchmark(name, function, arguments...)
      ->ArgNames({"tokens", "threads"})
      ->ArgsProduct({{1, 8, 128}, ThreadCounts()});
}

}  // namespace

void RegisterExpertBenchmarks() {
  constexpr BankKernel kKernels[] = {{"selected_gate_up", &Step::Selected, true},
                                     {"selected_reduce", &Step::Selected, false},
                                     {"grouped_gate_up", &Step::Grouped, true},
                                     {"grouped_down", &Step::Grouped, false}};
  AddRows("router", Routing, &Step::Route, RoutePattern::kBalanced);
  for (const RoutePattern pattern : {RoutePattern::kBalanced, RoutePattern::kHotSet}) {
    const std::string suffix = pattern == RoutePattern::kBalanced ? "/balanced" : "/hot_set";
    AddRows("route_pattern" + suffix, Routing, &Step::Pattern, pattern);
    AddRows("expert_sort" + suffix, Routing, &Step::Sort, pattern);
    AddRows("expert_combine" + suffix, Routing, &Step::Combine, pattern);
    for (const BankKernel& kernel : kKernels) {
      for (const WeightFormat& format :
           {WeightFormat::Dense(), WeightFormat::Table(), WeightFormat::Affine()}) {
        AddRows(absl::StrCat(kernel.name, "/", NameOf(format), suffix), Product, kernel, format,
                pattern);
      }
    }
  }
}

}  // namespace nibble
