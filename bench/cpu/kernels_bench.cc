// Times the CPU kernels on the shapes of SmolLM2-135M. An iteration is one step through all 30
// layers, so that the weights do not stay in the cache, and `tokens` is the rate that kernel
// allows.
//
//   cpu_kernels_bench --benchmark_filter='linear/nf4/'
//   cpu_kernels_bench --without_avx512
#include <benchmark/benchmark.h>
#include <hwy/targets.h>

#include <numeric>
#include <string_view>
#include <utility>
#include <vector>

#include "base/math.h"
#include "bench/cpu/support.h"

namespace nibble {
namespace {

constexpr int kLayers = 30, kHidden = 576, kFeedForward = 1536;
constexpr int kQueryHeads = 9, kKvHeads = 3, kHeadDim = 64, kKvWidth = kKvHeads * kHeadDim;
constexpr std::pair<int, int> kProjections[] = {
    {kHidden, kHidden},      {kKvWidth, kHidden},     {kKvWidth, kHidden},    {kHidden, kHidden},
    {kFeedForward, kHidden}, {kFeedForward, kHidden}, {kHidden, kFeedForward}};

void Linear(benchmark::State& state, WeightFormat format) {
  const int tokens = state.range(0);
  const auto device = Must(OpenCpuDevice(state.range(1)));
  const std::vector<Bf16> noise = RandomValues(kFeedForward * std::max(kHidden, tokens));
  std::vector<std::unique_ptr<Matrix>> matrices;
  double weights = 0, bytes = 0;
  for (int layer = 0; layer < kLayers; ++layer) {
    for (const auto& [rows, columns] : kProjections) {
      matrices.push_back(
          Must(device->Load(SourceOver(std::as_bytes(std::span(noise)), {rows, columns, format}))));
      weights += rows * columns;
      bytes += matrices.back()->bytes();
    }
  }
  const auto x = Must(device->CopyOf<Bf16>(noise));
  const auto y = Must(device->Allocate<std::byte>(sizeof(Bf16) * tokens * kFeedForward));
  for (auto _ : state) {
    for (const auto& matrix : matrices) {
      const auto spec = Must(LinearSpec::Create({tokens, matrix->shape()}));
      Must(device->Execute(device->Compile(spec), {.x = x.first(tokens * spec->matrix.columns),
                                                   .weights = matrix.get(),
                                                   .y = y.first(spec->output_bytes())}));
    }
  }
  state.counters["tokens"] = Rate(tokens);
  state.counters["flop"] = Rate(2 * weights * tokens);
  state.counters["weight_bytes"] = Rate(bytes);
}

// The last `tokens` of a sequence of `context`.
void Attention(benchmark::State& state) {
  const int tokens = state.range(0), context = state.range(1);
  const auto device = Must(OpenCpuDevice(state.range(2)));
  const CacheShape shape{CeilDiv(context, device->page_tokens()), device->page_tokens(), kKvHeads,
                         kHeadDim};
  const auto spec = Must(AttentionSpec::Create({.tokens = tokens,
                                                .rows = 1,
                                                .decode_rows = tokens == 1,
                                                .page_entries = shape.pages,
                                                .query_heads = kQueryHeads,
                                                .cache = shape,
                                                .scale = 0.125f}));
  const std::vector<AttentionRow> rows = {{0, tokens, context - tokens, 0}};
  std::vector<int32_t> pages(shape.pages);
  std::iota(pages.begin(), pages.end(), 0);
  const std::vector<Bf16> q = RandomValues(spec->output_elements());
  const std::vector<std::vector<Bf16>> caches(kLayers, RandomValues(shape.elements()));
  std::vector<Bf16> y(q.size());
  for (auto _ : state) {
    for (const auto& cache : caches)
      Must(device->Execute(spec, {q, std::as_bytes(std::span(cache)), rows, pages, y}));
  }
  state.counters["tokens"] = Rate(tokens);
}

// On the vocabulary of the Gemma models, once a step.
void SoftCap(benchmark::State& state) {
  const auto spec = Must(SoftCapSpec::Create({static_cast<int>(state.range(0)), 262144, 30}));
  const auto device = Must(OpenCpuDevice(state.range(1)));
  std::vector<float> logits;
  for (const Bf16 value : RandomValues(spec->output_elements())) logits.push_back(ToFloat(value));
  for (auto _ : state) Must(device->Execute(spec, {logits}));
  state.counters["tokens"] = Rate(spec->rows);
}

void Register() {
  const std::vector<int64_t> threads = ThreadCounts();
  std::vector<WeightFormat> formats = {WeightFormat::Dense(), WeightFormat::Table()};
  for (const int bits : {2, 3, 4, 5, 6, 8}) formats.push_back(WeightFormat::Affine(bits));
  for (const WeightFormat& format : formats) {
    AddBenchmark("linear/" + NameOf(format), Linear, format)
        ->ArgNames({"tokens", "threads"})
        ->ArgsProduct({{1, 8, 256}, threads});
  }
  AddBenchmark("attention", Attention)
      ->ArgNames({"tokens", "context", "threads"})
      ->ArgsProduct({{1, 256}, {512, 2048}, threads});
  AddBenchmark("soft_cap", SoftCap)
      ->ArgNames({"tokens", "threads"})
      ->ArgsProduct({{1, 8}, threads});
  RegisterExpertBenchmarks();
}

}  // namespace
}  // namespace nibble

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (argc == 2 && std::string_view(argv[1]) == "--without_avx512") {
    hwy::DisableTargets(HWY_AVX3);
  } else if (benchmark::ReportUnrecognizedArguments(argc, argv)) {
    return 1;
  }
  nibble::Register();
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
