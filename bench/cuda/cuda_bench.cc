// Times the kernels of a Llama-3.1-8B layer and of a Qwen3-30B-A3B mixture. With --sweep it also
// times every launch geometry of each product, which is what EstimatedClocks is fitted to.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>
#include <numeric>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "bench/cuda/experts.h"
#include "bench/cuda/layer.h"
#include "bench/cuda/table.h"
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/device/cuda_device.h"
#include "kernels/cuda/device/open.h"

namespace nibble::cuda {
namespace {

constexpr int kQueryHeads = 32, kKvHeads = 8, kHeadDim = 128;

absl::Status TimeProduct(CudaDevice& device, const Options& options, const std::string& format,
                         const Product& product) {
  std::vector<std::unique_ptr<Matrix>> matrices;
  while (matrices.empty() ||
         (matrices.size() * matrices[0]->bytes() < kDistinctBytes && matrices.size() < 64)) {
    ASSIGN_OR_RETURN(matrices.emplace_back(), device.Load({.shape = {product.rows, product.columns},
                                                           .random = {{matrices.size(), 0.01f}},
                                                           .quantize = QuantizeOf(format)}));
  }

  for (const int tokens : options.tokens) {
    ASSIGN_OR_RETURN(const auto buffers, LayerBuffers::For(device, tokens));
    const int copies = static_cast<int>(matrices.size());
    const TiledMatrix& tiles = CudaMatrix::TilesOf(*matrices[0]);
    const GpuLimits& limits = device.queue().limits;
    RETURN_IF_ERROR(
        TimePlans(device, options,
                  {.label = absl::StrFormat("%-8s %-8s %5d tokens", format, product.name, tokens),
                   .bytes = static_cast<double>(tiles.bytes()),
                   .operations = 2.0 * tokens * product.rows * product.columns,
                   .launches = tokens > 512 ? 2 : 2 * copies},
                  PlanGemm(tiles, tokens, limits), GemmCandidates(tiles, tokens, limits),
                  [&](const GemmPlan& plan, int i) {
                    const Gemm gemm =
                        buffers.GemmOf(product, CudaMatrix::TilesOf(*matrices[i % copies]), tokens);
                    return ToStatus(LaunchGemm(device.queue(), gemm, plan), "launch");
                  }));
  }
  return absl::OkStatus();
}

// `rows` sequences, each with `tokens` new tokens at the end of `context`.
absl::Status TimeAttention(CudaDevice& device, int rows, int tokens, int context) {
  const int row_pages = CeilDiv(context, kPageTokens);
  const size_t elements = CacheShape{rows * row_pages, kPageTokens, kKvHeads, kHeadDim}.elements();
  const int layers = static_cast<int>(std::clamp<size_t>(kDistinctBytes / 2 / elements, 4, 64));
  std::vector<AttentionRow> host_rows;
  for (int i = 0; i < rows; ++i) {
    host_rows.push_back({i * tokens, tokens, context - tokens, i * row_pages});
  }
  std::vector<int32_t> host_pages(rows * row_pages);
  std::iota(host_pages.begin(), host_pages.end(), 0);
  const size_t width = size_t{kQueryHeads} * kHeadDim * rows * tokens;
  ASSIGN_OR_RETURN(const auto cache, RandomActivations(device, layers * elements));
  ASSIGN_OR_RETURN(const auto q_and_y, RandomActivations(device, 2 * width));
  ASSIGN_OR_RETURN(const auto device_rows, device.CopyOf<AttentionRow>(host_rows));
  ASSIGN_OR_RETURN(const auto pages, device.CopyOf<int32_t>(host_pages));
  ASSIGN_OR_RETURN(const double us, Microseconds(device, layers, [&](int layer) {
                     return ToStatus(
                         LaunchAttention(device.queue(), {.q = q_and_y.data(),
                                                          .y = q_and_y.data() + width,
                                                          .cache = {cache.data() + layer * elements,
                                                                    kKvHeads, kHeadDim},
                                                          .rows = device_rows.data(),
                                                          .pages = pages.data(),
                                                          .tokens = rows * tokens,
                                                          .row_count = rows,
                                                          .decode_rows = tokens == 1 ? rows : 0,
                                                          .query_heads = kQueryHeads,
                                                          .scale = 0.088f,
                                                          .history_readable_early = true}),
                         "launch");
                   }));
  std::printf("attention %3d x %4d of %5d %8.1f us %5.0f GB/s %4.0f TFLOP/s\n", rows, tokens,
              context, us, elements * sizeof(Bf16) / us / 1e3,
              4e-6 * width * (context - tokens / 2.0) / us);
  return absl::OkStatus();
}

absl::Status Run(const Options& options) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Device> opened,
                   OpenCudaDevice({.deterministic = options.deterministic}));
  auto& device = static_cast<CudaDevice&>(*opened);
  if (options.table) return PrintTable(device);
  if (options.roof) {
    ASSIGN_OR_RETURN(const Roof roof, MeasureRoof(device));
    std::printf("{\"bytes_per_second\": %.4g, \"flops_per_second\": %.4g}\n", roof.bytes_per_second,
                roof.flops_per_second);
    return absl::OkStatus();
  }
  std::printf("%s\n", device.name().c_str());
  for (const std::string& format : options.formats) {
    for (const Product& product :
         options.experts ? std::span<const Product>(kMixtureProducts) : kProducts) {
      RETURN_IF_ERROR(TimeProduct(device, options, format, product));
    }
  }
  if (options.experts) return TimeExperts(device, options);
  for (const int rows : {1, 8, 32, 128}) RETURN_IF_ERROR(TimeAttention(device, rows, 1, 640));
  RETURN_IF_ERROR(TimeAttention(device, 1, 1, 16384));
  RETURN_IF_ERROR(TimeAttention(device, 32, 1, 4096));
  RETURN_IF_ERROR(TimeAttention(device, 2, 2048, 2048));
  return TimeAttention(device, 1, 2048, 16384);
}

}  // namespace
}  // namespace nibble::cuda

int main(int argc, char** argv) {
  nibble::cuda::Options options;
  CLI::App app("Times the CUDA kernels");
  app.add_flag("--experts", options.experts, "The mixture's kernels, and not the dense layer's");
  app.add_flag("--roof", options.roof, "Only the memory's and the tensor cores' rates, as JSON");
  app.add_flag("--table", options.table, "Only a layer's products in each format, as Markdown");
  app.add_flag("--deterministic", options.deterministic, "As the server's flag");
  app.add_option("--formats", options.formats)
      ->check(CLI::IsMember({"affine4", "nf4", "fp8", "nvfp4", "bf16"}));
  app.add_option("--tokens", options.tokens)->check(CLI::Range(1, 8192));
  app.add_option("--sweep", options.sweep, "Show this many of the fastest geometries");
  CLI11_PARSE(app, argc, argv);
  const absl::Status status = nibble::cuda::Run(options);
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
