// The fused matrix products of a dense layer.
#include "kernels/cuda/fused/fused.h"
#include "kernels/cuda/fused/parts.h"
#include "kernels/spec/buffer_check.h"

namespace nibble::cuda {
namespace {

size_t OutputElements(const LinearSpec& spec) {
  return spec->output_bytes() / BytesOf(spec->output);
}

// Launches the LoRA adapters' kernels. Their terms go straight into a residual stream, and
// otherwise become the epilogue's addend.
absl::Status EnqueueLowRank(const char* kernel, CudaDevice& device, const LinearSpec& spec,
                            std::span<const Bf16> x, LowRankProduct product, Epilogue& epilogue) {
  const LowRankParams& params = product.params;
  product.buffers.x = x;
  RETURN_IF_ERROR(params.Validate());
  RETURN_IF_ERROR(CheckLowRank(params, product.buffers, product.parts));
  if (params.tokens != spec->tokens || params.rows != spec->matrix.rows ||
      params.rows % kTileRows != 0 || product.adds) {
    return Invalid(kernel, ": its adapters' terms are not its own output, in whole tiles");
  }
  if (epilogue.kind == Epilogue::Kind::kResidual) {
    product.buffers.y = {static_cast<Bf16*>(epilogue.y), params.output_elements()};
    product.adds = true;
  } else {
    epilogue.addend = product.buffers.y.data();
  }
  return ToStatus(LaunchLowRank(device.queue(), product), "launch an adapter's product");
}

absl::Status Project(const char* kernel, CudaDevice& device, const LinearSpec& spec,
                     std::span<const Bf16> x, const NormInput& norm,
                     const ProjectionOperands& projection, Epilogue epilogue) {
  const size_t tokens = spec->tokens, rows = spec->matrix.rows;
  RETURN_IF_ERROR(CheckWeights(kernel, projection.weights, spec->matrix));
  RETURN_IF_ERROR(
      CheckBuffers(kernel, {{"x", x.size(), tokens * spec->matrix.columns},
                            {"bias", projection.bias.size(), spec->has_bias ? rows : 0}}));
  if (spec->matrix.columns % kTileColumns != 0) {
    return Invalid(kernel, ": its ", spec->matrix.columns, " columns do not fill tiles of ",
                   kTileColumns);
  }
  epilogue.bias = spec->has_bias ? projection.bias.data() : nullptr;
  unsigned* x_readable_signal = nullptr;
  if (projection.low_rank) {
    LowRankProduct product = *projection.low_rank;
    const TiledMatrix& tiles = CudaMatrix::TilesOf(*projection.weights);
    const Queue& queue = device.queue();
    if (CudaMatrix::OrderOf(*projection.weights) == nullptr &&
        IsGemmInput(x.data(), tiles.columns) &&
        CanRunBesideAdapters(PlanGemm(tiles, spec->tokens, queue.limits), spec->tokens)) {
      product.x_readable_signal = x_readable_signal = queue.signal;
    }
    RETURN_IF_ERROR(EnqueueLowRank(kernel, device, spec, x, product, epilogue));
  }
  Gemm gemm = Gemm::Of(CudaMatrix::TilesOf(*projection.weights), x.data(), spec->tokens, epilogue);
  gemm.norm = norm;
  gemm.lookahead = projection.lookahead;
  gemm.column_order = CudaMatrix::OrderOf(*projection.weights);
  gemm.x_readable_signal = x_readable_signal;
  return device.Multiply(gemm);
}

}  // namespace

absl::Status ProjectWithNorm(const char* kernel, CudaDevice& device, const LinearSpec& spec,
                             const NormedProjection& input, const Epilogue& epilogue) {
  if (!input.given.empty()) {
    return Project(kernel, device, spec, input.given, {}, input.projection, epilogue);
  }
  RETURN_IF_ERROR(CheckState(kernel, input.state, spec->tokens, spec->matrix.columns));
  return Project(kernel, device, spec, input.state.scaled, {input.state.squares.data(), input.eps},
                 input.projection, epilogue);
}

absl::Status ProjectNormed(CudaDevice& device, const LinearSpec& spec,
                           const NormedProjection& input, std::span<Bf16> y) {
  constexpr char kKernel[] = "normed projection";
  RETURN_IF_ERROR(CheckBuffers(kKernel, {{"y", y.size(), OutputElements(spec)}}));
  return ProjectWithNorm(kKernel, device, spec, input, Epilogue::Store(y.data()));
}

absl::Status ProjectScores(CudaDevice& device, const LinearSpec& spec,
                           const NormedProjection& input, std::span<float> y) {
  constexpr char kKernel[] = "router projection";
  RETURN_IF_ERROR(CheckBuffers(kKernel, {{"y", y.size(), OutputElements(spec)}}));
  return ProjectWithNorm(kKernel, device, spec, input, Epilogue::Store(y.data()));
}

absl::Status ProjectGated(CudaDevice& device, const LinearSpec& spec, const NormedProjection& input,
                          std::span<Bf16> y, Activation activation) {
  constexpr char kKernel[] = "gated projection";
  if (spec->matrix.rows % kTileRows != 0) {
    return Invalid(kKernel, ": its ", spec->matrix.rows, " rows do not fill tiles of ", kTileRows);
  }
  RETURN_IF_ERROR(CheckBuffers(kKernel, {{"y", y.size(), OutputElements(spec) / 2}}));
  return ProjectWithNorm(kKernel, device, spec, input, Epilogue::Gated(y.data(), activation));
}

absl::Status ProjectResidual(CudaDevice& device, const LinearSpec& spec, std::span<const Bf16> x,
                             const ProjectionOperands& projection, std::span<Bf16> residual,
                             std::span<const float> next_weight, const NormState& state) {
  constexpr char kKernel[] = "residual projection";
  ASSIGN_OR_RETURN(
      const Epilogue epilogue,
      ResidualEpilogue(kKernel, spec->tokens, spec->matrix.rows, residual, next_weight, state));
  return Project(kKernel, device, spec, x, {}, projection, epilogue);
}

}  // namespace nibble::cuda
