#include "kernels/cuda/device/open.h"

#include <algorithm>
#include <filesystem>
#include <string>

#include "kernels/cuda/arch/probe.h"
#include "kernels/cuda/device/cuda_device.h"
#include "kernels/cuda/launch/kernel_set.h"

namespace nibble {
namespace {

using cuda::ToStatus;

std::string VersionText(int version) {
  return absl::StrCat(version / 1000, ".", version % 1000 / 10);
}

absl::Status ExplainMissingDevices(cudaError_t error) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0 && std::filesystem::exists("/dev/nvidiactl")) {
    return absl::FailedPreconditionError(
        "there is an NVIDIA GPU, but its driver's libcuda.so.1 cannot be loaded. Install the "
        "driver's libraries; in a container, set NVIDIA_DRIVER_CAPABILITIES=compute,utility. Or "
        "pass --device cpu");
  }
  if (driver == 0 || error == cudaErrorNoDevice || error == cudaErrorStubLibrary) {
    return absl::NotFoundError("no NVIDIA GPU was found");
  }
  if (error == cudaErrorInsufficientDriver) {
    return absl::FailedPreconditionError(
        absl::StrCat("the NVIDIA driver supports CUDA ", VersionText(driver),
                     ", but this build needs CUDA ", CUDART_VERSION / 1000, ". Install driver ",
                     CUDART_VERSION >= 13000 ? 580 : 570, " or later, or pass --device cpu"));
  }
  return absl::FailedPreconditionError(
      absl::StrCat("the NVIDIA driver cannot start (", cudaGetErrorString(error),
                   "). Check that nvidia-smi works, or pass --device cpu"));
}

// A GPU can imitate only what it has itself.
cuda::GpuLimits Lesser(const cuda::GpuLimits& a, const cuda::GpuLimits& b) {
  return {.sm_count = std::min(a.sm_count, b.sm_count),
          .block_shared_bytes = std::min(a.block_shared_bytes, b.block_shared_bytes),
          .sm_shared_bytes = std::min(a.sm_shared_bytes, b.sm_shared_bytes),
          .pdl = a.pdl && b.pdl,
          .wgmma = a.wgmma && b.wgmma,
          .memory_bytes = std::min(a.memory_bytes, b.memory_bytes)};
}

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> OpenCudaDevice(const CudaOptions& options) {
  RETURN_IF_ERROR(CheckCudaOptions(options));
  int count = 0;
  if (const cudaError_t error = cudaGetDeviceCount(&count)) return ExplainMissingDevices(error);
  if (options.index < 0 || options.index >= count) {
    return Invalid("there is no GPU ", options.index,
                   ": --device takes cuda:0 to cuda:", count - 1);
  }
  cudaDeviceProp gpu;
  RETURN_IF_ERROR(ToStatus(cudaGetDeviceProperties(&gpu, options.index), "describe the GPU"));
  const std::string name = absl::StrCat("cuda:", options.index, " (", gpu.name, ")");
  const std::string capability = absl::StrCat("compute capability ", gpu.major, ".", gpu.minor);
  if (gpu.major < 8) {
    return absl::FailedPreconditionError(absl::StrCat(
        name, " has ", capability, ", but 8.0 (Ampere) is the oldest that works. Choose another ",
        "GPU with --device cuda:N, or pass --device cpu"));
  }

  RETURN_IF_ERROR(ToStatus(cudaSetDevice(options.index), "open the GPU"));
  cudaFuncAttributes kernel;
  if (const cudaError_t error =
          cudaFuncGetAttributes(&kernel, cuda::KernelSet().front().function)) {
    return absl::FailedPreconditionError(absl::StrCat(
        "this build's kernels do not load on ", name, ", which has ", capability, " (",
        cudaGetErrorString(error), "). Build on this host with scripts/run, or use a bundle made ",
        "by scripts/bundle with an up-to-date driver"));
  }
  // Kernels that were compiled for an older GPU have no PDL wait, even when they run on a newer
  // one.
  cuda::GpuLimits limits{.sm_count = gpu.multiProcessorCount,
                         .block_shared_bytes = static_cast<int>(gpu.sharedMemPerBlockOptin),
                         .sm_shared_bytes = static_cast<int>(gpu.sharedMemPerMultiprocessor),
                         .pdl = options.overlap_kernels && kernel.ptxVersion >= 90,
                         .wgmma = cuda::KernelsHaveWgmma()};
  if (!options.limits.empty()) {
    const auto* card = std::ranges::find(cuda::kOtherCards, options.limits, &cuda::Card::name);
    if (card == std::end(cuda::kOtherCards)) return Invalid("no card is called ", options.limits);
    limits = Lesser(limits, card->limits);
  }
  limits.deterministic = options.deterministic;
  limits.fp8_activations = options.fp8_activations;
  if (limits.fp8_activations && !limits.wgmma) {
    return absl::FailedPreconditionError(
        absl::StrCat("--activations fp8 needs the tensor cores of a Hopper GPU, such as an H100, "
                     "and a build for sm_90a. This is ",
                     name));
  }
  return cuda::CudaDevice::Create(options.index, name, limits);
}

}  // namespace nibble
