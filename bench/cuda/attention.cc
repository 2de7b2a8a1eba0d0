#include "bench/cuda/attention.h"

#include <algorithm>
#include <cstdio>
#include <numeric>

#include "kernels/cuda/attention/attention.h"

namespace nibble::cuda {
namespace {

struct Heads {
  const char* name;
  int query_heads, kv_heads, head_dim, window;
};
constexpr Heads kHeads[] = {{"Llama-3.1-8B", 32, 8, 128, 0},
                            {"Qwen3.5-27B", 24, 4, 256, 0},
                            {"Qwen3.5-35B-A3B", 16, 2, 256, 0},
                            {"Gemma-4-31B, sliding", 32, 16, 256, 1024},
                            {"Gemma-4-31B, full", 32, 4, 512, 0}};

// `rows` sequences, each with `tokens` new tokens at the end of `context`.
struct Step {
  int rows, tokens, context;
};
constexpr Step kSteps[] = {{1, 1, 640},   {32, 1, 640},    {256, 1, 640},   {1, 1, 65536},
                           {32, 1, 4096}, {4, 2048, 2048}, {1, 4096, 32768}};

// The cache's memory, whose random bf16 values also make valid FP8.
constexpr size_t kCacheBytes = size_t{4} << 30;

// Returns the GB/s of a decode step, or the TFLOP/s of a prefill step.
absl::StatusOr<double> Rate(CudaDevice& device, const Array<Bf16>& memory, const Heads& heads,
                            KvFormat format, const Step& step) {
  const auto [rows, tokens, context] = step;
  const int row_pages = CeilDiv(context, kPageTokens);
  const CacheShape cache{rows * row_pages, kPageTokens, heads.kv_heads, heads.head_dim, format};
  ASSIGN_OR_RETURN(const auto spec,
                   AttentionSpec::Create({rows * tokens, rows, tokens == 1 ? rows : 0, cache.pages,
                                          heads.query_heads, cache, 0.05f, heads.window}));
  std::vector<AttentionRow> host_rows;
  for (int i = 0; i < rows; ++i)
    host_rows.push_back({i * tokens, tokens, context - tokens, i * row_pages});
  std::vector<int32_t> host_pages(cache.pages);
  std::iota(host_pages.begin(), host_pages.end(), 0);
  ASSIGN_OR_RETURN(const auto q, RandomActivations(device, spec->output_elements()));
  ASSIGN_OR_RETURN(const auto y, device.Allocate<Bf16>(q.size()));
  ASSIGN_OR_RETURN(const auto device_rows, device.CopyOf<AttentionRow>(host_rows));
  ASSIGN_OR_RETURN(const auto pages, device.CopyOf<int32_t>(host_pages));

  const int layers =
      static_cast<int>(std::min<size_t>(kCacheBytes / cache.bytes(), tokens == 1 ? 64 : 2));
  const auto launch = [&](int layer) {
    const auto own = std::as_bytes(memory.span()).subspan(layer * cache.bytes(), cache.bytes());
    Attention attention =
        AttentionOf(*spec, {q.span(), own, device_rows.span(), pages.span(), y.span()});
    attention.history_readable_early = true;
    return ToStatus(LaunchAttention(device.queue(), attention), "launch");
  };
  ASSIGN_OR_RETURN(const double us, Microseconds(device, layers, launch,
                                                 tokens == 1 ? kBriefSeconds : kSustainedSeconds));
  double seen = 0;  // The keys that a row's tokens see, in all.
  for (int end = context - tokens + 1; end <= context; ++end)
    seen += heads.window > 0 ? std::min(end, heads.window) : end;
  const double elements = 2.0 * rows * seen * heads.head_dim;
  return tokens == 1 ? elements * heads.kv_heads * static_cast<double>(BytesOf(format)) / us / 1e3
                     : 2 * elements * heads.query_heads / us / 1e6;
}

}  // namespace

absl::Status TimeAttention(CudaDevice& device) {
  ASSIGN_OR_RETURN(const auto memory, RandomActivations(device, kCacheBytes / sizeof(Bf16)));
  std::printf("| Heads | Cache |");
  for (const auto& [rows, tokens, context] : kSteps)
    std::printf(" %d x %d of %d, %s |", rows, tokens, context, tokens == 1 ? "GB/s" : "TFLOP/s");
  std::printf("\n|---|---|");
  for (size_t i = 0; i < std::size(kSteps); ++i) std::printf("---:|");
  for (const Heads& heads : kHeads) {
    for (const KvFormat format : {KvFormat::kBf16, KvFormat::kFp8}) {
      std::printf("\n| %s | %s |", heads.name, format == KvFormat::kFp8 ? "FP8" : "bf16");
      for (const Step& step : kSteps) {
        ASSIGN_OR_RETURN(const double rate, Rate(device, memory, heads, format, step));
        std::printf(" %.0f |", rate);
      }
    }
  }
  std::printf("\n");
  return absl::OkStatus();
}

}  // namespace nibble::cuda
