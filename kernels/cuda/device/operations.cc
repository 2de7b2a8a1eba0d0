// From each plain operation to the code that launches it.
#include <variant>

#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/deltanet/recurrence.h"
#include "kernels/cuda/device/cuda_device.h"
#include "kernels/cuda/drafting/drafting.h"
#include "kernels/cuda/elementwise/elementwise.h"
#include "kernels/cuda/lora/low_rank.h"
#include "kernels/cuda/moe/experts.h"

namespace nibble::cuda {
namespace {

// Most operations go straight to their Enqueue. The overloads below are for those that take more
// work on the host.
template <class Params>
absl::Status Run(CudaDevice& device, const Params& params,
                 const typename Params::Buffers& buffers) {
  if constexpr (requires { EnqueueExperts(device.queue(), params, buffers, nullptr); }) {
    return EnqueueExperts(device.queue(), params, buffers, /*fusion=*/nullptr);
  } else {
    const cudaError_t error = Enqueue(device.queue(), params, buffers);
    return error == cudaSuccess ? absl::OkStatus()
                                : ToStatus(error, absl::StrCat("launch ", Params::kName).c_str());
  }
}

absl::Status Run(CudaDevice& device, const LinearPlan& plan, const LinearBuffers& buffers) {
  const LinearParams& params = *plan.spec;
  Epilogue epilogue = params.output == FloatType::kF32
                          ? Epilogue::Store(reinterpret_cast<float*>(buffers.y.data()))
                          : Epilogue::Store(reinterpret_cast<Bf16*>(buffers.y.data()));
  if (params.has_bias) epilogue.bias = buffers.bias.data();
  Gemm gemm =
      Gemm::Of(CudaMatrix::TilesOf(*buffers.weights), buffers.x.data(), params.tokens, epilogue);
  gemm.column_order = CudaMatrix::OrderOf(*buffers.weights);
  return device.Multiply(gemm);
}

absl::Status Run(CudaDevice& device, const LowRankParams& params, const LowRankBuffers& buffers) {
  return ToStatus(
      LaunchLowRank(
          device.queue(),
          {.params = params, .buffers = buffers, .part_rows = {params.rows}, .adds = true}),
      "launch an adapter's product");
}

absl::Status Run(CudaDevice& device, const EmbeddingParams& params,
                 const EmbeddingBuffers& buffers) {
  return ToStatus(
      LaunchEmbedding(device.queue(), CudaMatrix::TilesOf(*buffers.weights), params.scale, buffers),
      "launch an embedding lookup");
}

absl::Status Run(CudaDevice& device, const JoinParams& params, const JoinBuffers& buffers) {
  const TiledMatrix table =
      params.table.columns > 0 ? CudaMatrix::TilesOf(*buffers.table) : TiledMatrix{};
  return ToStatus(LaunchJoin(device.queue(), params, buffers, table), "launch a join");
}

absl::Status Run(CudaDevice& device, const SelectDraftsParams& params,
                 const SelectDraftsBuffers& buffers) {
  return ToStatus(LaunchSelectDrafts(device.queue(), params, buffers,
                                     CudaMatrix::TilesOf(*buffers.predecessors),
                                     CudaMatrix::TilesOf(*buffers.successors)),
                  "launch a selection of drafts");
}

absl::Status Run(CudaDevice& device, const AttentionParams& params,
                 const AttentionBuffers& buffers) {
  RETURN_IF_ERROR(CheckAlignment(buffers));
  return ToStatus(LaunchAttention(device.queue(), AttentionOf(params, buffers)),
                  "launch attention");
}

absl::Status Run(CudaDevice& device, const RecurrenceParams& params,
                 const RecurrenceBuffers& buffers) {
  cudaError_t error = cudaSuccess;
  const auto launch_decode = params.width > 1 ? LaunchRecurrenceVerify : LaunchRecurrenceDecode;
  if (params.decode_rows > 0) error = launch_decode(device.queue(), {params, buffers});
  if (error == cudaSuccess && params.rows > params.decode_rows) {
    error = LaunchRecurrencePrefill(device.queue(), {params, buffers});
  }
  return ToStatus(error, "launch a recurrence");
}

}  // namespace

absl::Status CudaDevice::Launch(const AnyOperation& operation) {
  return std::visit([this](const auto& op) { return Run(*this, op.params, op.buffers); },
                    operation);
}

}  // namespace nibble::cuda
