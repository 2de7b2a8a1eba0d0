#include "tests/kernels/support/devices.h"

#include <hwy/targets.h>

#include <cstdlib>
#include <map>
#include <string_view>

#include "kernels/cpu/open.h"
#include "kernels/cuda/device/open.h"
#include "kernels/cuda/launch/gpu_limits.h"

namespace nibble::test {
namespace {

using Opened = absl::StatusOr<std::unique_ptr<Device>>;

Opened Open(const std::string& name) {
  if (name.starts_with("cuda")) {
    return OpenCudaDevice({.deterministic = name.ends_with("_deterministic"),
                           .limits = CardOf(name),
                           .fp8_activations = name.ends_with("_fp8")});
  }
  // A CPU device keeps the instruction set that was the best when it was opened.
  if (name == "cpu_avx2") hwy::SetSupportedTargetsForTest(HWY_AVX2);
  if (name == "cpu_portable") hwy::SetSupportedTargetsForTest(HWY_EMU128 | HWY_SCALAR);
  Opened device = OpenCpuDevice(3);
  hwy::SetSupportedTargetsForTest(0);
  return device;
}

void SkipOrFail(const absl::Status& status) {
  const char* required = std::getenv("NIBBLE_REQUIRE_GPU");
  if (!absl::IsNotFound(status)) FAIL() << status;
  if (required != nullptr && std::string_view(required) == "1") {
    FAIL() << "NIBBLE_REQUIRE_GPU is set, but: " << status.message();
  }
  GTEST_SKIP() << status.message();
}

}  // namespace

std::vector<std::string> CardDeviceNames() {
  std::vector<std::string> names = {"cuda"};
  for (const cuda::Card& card : cuda::kOtherCards)
    names.push_back("cuda_" + std::string(card.name));
  return names;
}

std::string CardOf(const std::string& device) {
  for (const cuda::Card& card : cuda::kOtherCards) {
    if (device.starts_with("cuda_" + std::string(card.name))) return std::string(card.name);
  }
  return "";
}

std::vector<std::string> DeviceNames() {
  std::vector<std::string> names = CardDeviceNames();
  names.insert(names.end(), {"cuda_deterministic", "cpu", "cpu_portable"});
  if (hwy::SupportedTargets() & HWY_AVX3) names.emplace_back("cpu_avx2");
  return names;
}

Device* DeviceOrSkip(const std::string& name) {
  // Never destroyed, because CUDA may have shut down by the time statics are.
  static auto& devices = *new std::map<std::string, Opened>;
  if (!devices.contains(name)) devices.emplace(name, Open(name));
  const Opened& device = devices.at(name);
  if (device.ok()) return device->get();
  SkipOrFail(device.status());
  return nullptr;
}

}  // namespace nibble::test
