#include "backend/open/load.h"

#include <spdlog/spdlog.h>

#include <string>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "backend/cpu/load.h"
#include "backend/cuda/load.h"
#include "kernels/cuda/device/open.h"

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

struct DeviceChoice {
  std::unique_ptr<Device> gpu;  // Null for the CPU.
  std::string description;
};

absl::StatusOr<DeviceChoice> ChooseDevice(const BackendOptions& options) {
  if (options.device == "cpu") {
    RETURN_IF_ERROR(CheckCpuOptions(options));
    return DeviceChoice{nullptr, "the CPU"};
  }
  ASSIGN_OR_RETURN(const int index, GpuIndex(options.device));
  absl::StatusOr<std::unique_ptr<Device>> gpu =
      OpenCudaDevice({index, options.overlap_kernels, options.deterministic, options.gpu_limits,
                      options.fp8_activations});
  if (options.device == "auto" && absl::IsNotFound(gpu.status())) {
    RETURN_IF_ERROR(InContext(std::string(gpu.status().message()), CheckCpuOptions(options)));
    return DeviceChoice{nullptr, absl::StrCat("the CPU: ", gpu.status().message())};
  }
  RETURN_IF_ERROR(InContext("--device " + options.device, gpu.status()));
  std::string name((*gpu)->name());
  return DeviceChoice{*std::move(gpu), std::move(name)};
}

}  // namespace

absl::Status CheckDevice(const BackendOptions& options) { return ChooseDevice(options).status(); }

absl::StatusOr<std::unique_ptr<Backend>> LoadBackend(const BackendOptions& options) {
  if (!(options.gpu_memory_fraction > 0 && options.gpu_memory_fraction <= 1)) {
    return Invalid("--gpu-memory-fraction must be above 0 and at most 1, but is ",
                   options.gpu_memory_fraction);
  }
  ASSIGN_OR_RETURN(DeviceChoice choice, ChooseDevice(options));
  spdlog::info("Using {}", choice.description);
  return choice.gpu ? LoadCudaBackend(std::move(choice.gpu), options) : LoadCpuBackend(options);
}

}  // namespace nibble
