// The residual stream and its deferred norm.
#include "kernels/cuda/fused/fused.h"
#include "kernels/cuda/fused/parts.h"
#include "kernels/cuda/matmul/norm_kernels.h"
#include "kernels/spec/buffer_check.h"

namespace nibble::cuda {

absl::Status CheckState(const char* kernel, const NormState& state, size_t tokens, size_t width) {
  if (width % kTileColumns != 0) {
    return Invalid(kernel, ": a fused norm needs a width that is a multiple of ", kTileColumns,
                   ", not ", width);
  }
  return CheckBuffers(kernel,
                      {{"scaled", state.scaled.size(), tokens * width},
                       {"squares", state.squares.size(), tokens * width / kColumnsPerSquare}});
}

absl::StatusOr<Epilogue> ResidualEpilogue(const char* kernel, size_t tokens, size_t width,
                                          std::span<Bf16> residual,
                                          std::span<const float> next_weight,
                                          const NormState& state) {
  RETURN_IF_ERROR(CheckState(kernel, state, tokens, width));
  RETURN_IF_ERROR(CheckBuffers(kernel, {{"residual", residual.size(), tokens * width}}));
  if (next_weight.empty()) return Epilogue::Residual(residual.data(), {});
  RETURN_IF_ERROR(CheckBuffers(kernel, {{"next_weight", next_weight.size(), width}}));
  return Epilogue::Residual(residual.data(),
                            {next_weight.data(), state.scaled.data(), state.squares.data()});
}

absl::Status JoinBranches(CudaDevice& device, const BranchJoin& join) {
  constexpr char kKernel[] = "join of branches";
  const bool full =
      !join.branches[1].x.empty() || !join.joint_norm.weight.empty() || !join.outputs[1].y.empty();
  if (join.width % 8 != 0 ||
      join.width > (full ? BranchJoin::kMaxFullWidth : BranchJoin::kMaxWidth)) {
    return Invalid(kKernel, ": it has no such form for a width of ", join.width);
  }
  const size_t width = join.width, elements = join.tokens * width;
  const auto optional = [](const char* name, auto span, size_t size) {
    return BufferSize{name, span.size(), span.empty() ? 0 : size};
  };
  RETURN_IF_ERROR(CheckBuffers(kKernel, {{"residual", join.residual.size(), elements},
                                         optional("joint weight", join.joint_norm.weight, width)}));
  for (const auto& [x, norm] : join.branches) {
    RETURN_IF_ERROR(CheckBuffers(
        kKernel, {optional("x", x, elements), optional("branch weight", norm.weight, width)}));
  }
  for (const auto& [norm, y] : join.outputs) {
    RETURN_IF_ERROR(
        CheckBuffers(kKernel, {optional("y", y, elements),
                               {"output weight", norm.weight.size(), y.empty() ? 0 : width}}));
  }
  return ToStatus(LaunchBranchJoin(device.queue(), join), "launch a join of branches");
}

absl::Status PrepareNorm(CudaDevice& device, const RmsNormSpec& spec,
                         std::span<const Bf16> residual, std::span<const float> weight,
                         const NormState& state) {
  constexpr char kKernel[] = "norm preparation";
  const size_t width = spec->columns;
  RETURN_IF_ERROR(CheckState(kKernel, state, spec->rows, width));
  RETURN_IF_ERROR(CheckBuffers(kKernel, {{"residual", residual.size(), spec->output_elements()},
                                         {"weight", weight.size(), width}}));
  return ToStatus(LaunchNormOutput(device.queue(), residual.data(), spec->rows, spec->columns,
                                   {weight.data(), state.scaled.data(), state.squares.data()}),
                  "launch a norm preparation");
}

}  // namespace nibble::cuda
