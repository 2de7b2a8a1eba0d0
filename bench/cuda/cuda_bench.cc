// Times the kernels of a Llama-3.1-8B layer and of a Qwen3-30B-A3B mixture. With --sweep it also
// times every launch geometry of each product, which is what EstimatedClocks is fitted to.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "bench/cuda/attention.h"
#include "bench/cuda/experts.h"
#include "bench/cuda/layer.h"
#include "bench/cuda/table.h"
#include "kernels/cuda/device/cuda_device.h"
#include "kernels/cuda/device/open.h"
#include "kernels/cuda/matmul/round_input.h"

namespace nibble::cuda {
namespace {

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
    GemmPlan chosen = PlanGemm(tiles, tokens, limits);
    std::vector<GemmPlan> candidates = GemmCandidates(tiles, tokens, limits);
    if (const auto in_fp8 = PlanFp8Gemm(tiles, tokens, limits)) {
      chosen = *in_fp8;
      std::ranges::copy(WgmmaCandidates(tiles, tokens, 0, limits, /*fp8=*/true),
                        std::back_inserter(candidates));
    }
    const auto launch = [&](const GemmPlan& plan, int i) {
      Gemm gemm = buffers.GemmOf(product, CudaMatrix::TilesOf(*matrices[i % copies]), tokens);
      if (const auto* wgmma = std::get_if<WgmmaPlan>(&plan); wgmma != nullptr && wgmma->fp8) {
        RETURN_IF_ERROR(
            ToStatus(LaunchRoundToFp8(device.queue(), gemm, buffers.rounded.data()), "round"));
      }
      return ToStatus(LaunchGemm(device.queue(), gemm, plan), "launch");
    };
    RETURN_IF_ERROR(
        TimePlans(device, options,
                  {.label = absl::StrFormat("%-8s %-8s %5d tokens", format, product.name, tokens),
                   .bytes = static_cast<double>(tiles.bytes()),
                   .operations = 2.0 * tokens * product.rows * product.columns,
                   .launches = tokens > 512 ? 2 : 2 * copies},
                  chosen, candidates, launch));
  }
  return absl::OkStatus();
}

absl::Status Run(const Options& options) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Device> opened,
                   OpenCudaDevice({.deterministic = options.deterministic,
                                   .fp8_activations = options.fp8_activations}));
  auto& device = static_cast<CudaDevice&>(*opened);
  if (options.table) return PrintTable(device);
  if (options.roof) {
    ASSIGN_OR_RETURN(const Roof roof, MeasureRoof(device));
    std::printf("{\"bytes_per_second\": %.4g, \"flops_per_second\": %.4g}\n", roof.bytes_per_second,
                roof.flops_per_second);
    return absl::OkStatus();
  }
  std::printf("%s\n", device.name().c_str());
  if (options.attention) return TimeAttention(device);
  for (const std::string& format : options.formats) {
    for (const Product& product :
         options.experts ? std::span<const Product>(kMixtureProducts) : kProducts) {
      RETURN_IF_ERROR(TimeProduct(device, options, format, product));
    }
  }
  return options.experts ? TimeExperts(device, options) : absl::OkStatus();
}

}  // namespace
}  // namespace nibble::cuda

int main(int argc, char** argv) {
  nibble::cuda::Options options;
  CLI::App app("Times the CUDA kernels");
  app.add_flag("--experts", options.experts, "The mixture's kernels, and not the dense layer's");
  app.add_flag("--attention", options.attention, "Only attention, for each shape of head");
  app.add_flag("--fp8-activations", options.fp8_activations, "As --activations fp8 of the server");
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
