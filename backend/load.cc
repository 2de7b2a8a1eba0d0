#include "backend/load.h"

#include <spdlog/spdlog.h>

#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "backend/cpu/load.h"
#include "backend/cuda/load.h"
#include "kernels/cuda/open.h"

namespace nibble {
namespace {

absl::StatusOr<int> GpuIndex(absl::string_view device) {
  if (device == "auto" || device == "cuda") return 0;
  absl::string_view digits = device;
  int index = 0;
  if (absl::ConsumePrefix(&digits, "cuda:") && absl::SimpleAtoi(digits, &index) && index >= 0) {
    return index;
  }
  return Invalid("--device must be auto, cpu, cuda or cuda:N, but is \"",
                 absl::Utf8SafeCEscape(device), "\"");
}

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> LoadBackend(const BackendOptions& options) {
  if (!(options.gpu_memory_fraction > 0 && options.gpu_memory_fraction <= 1)) {
    return Invalid("--gpu-memory-fraction must be above 0 and at most 1, but is ",
                   options.gpu_memory_fraction);
  }
  if (options.device == "cpu") {
    spdlog::info("Using the CPU");
    return LoadCpuBackend(options);
  }

  ASSIGN_OR_RETURN(const int index, GpuIndex(options.device));
  absl::StatusOr<std::unique_ptr<Device>> gpu = OpenCudaDevice({index, options.overlap_kernels});
  if (options.device == "auto" && absl::IsNotFound(gpu.status())) {
    spdlog::info("Using the CPU: {}", std::string(gpu.status().message()));
    return LoadCpuBackend(options);
  }
  RETURN_IF_ERROR(InContext("--device " + options.device, gpu.status()));
  spdlog::info("Using {}", (*gpu)->name());
  return LoadCudaBackend(*std::move(gpu), options);
}

}  // namespace nibble
