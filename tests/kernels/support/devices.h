// Opens each device once for the whole test program, and gives fixtures over them.
#pragma once

#include <gtest/gtest.h>

#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/spec/device.h"

namespace nibble::test {

// For steps that a test cannot go on without: the exception fails that test, with the status.
inline void Must(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}
template <class T>
T Must(absl::StatusOr<T> result) {
  Must(result.status());
  return *std::move(result);
}

// "cuda", and names such as "cuda_l4" that keep to the limits of another card.
std::vector<std::string> CardDeviceNames();
// Returns the value of --gpu-limits for a device, which is empty if it has none.
std::string CardOf(const std::string& device);
// Those, "cuda_deterministic", "cpu", "cpu_portable", and "cpu_avx2" where that is not what "cpu"
// already uses.
std::vector<std::string> DeviceNames();

// It also opens "cuda_fp8", which has FP8 activations.
// Call it from SetUp(), where a null result keeps the test from running. A missing GPU skips the
// test, or fails it if NIBBLE_REQUIRE_GPU=1 is in the environment. Any other error fails it.
Device* DeviceOrSkip(const std::string& name);

// For TEST_P, with NIBBLE_TEST_ON_EVERY_DEVICE. Each test's name ends with its device's.
class DeviceTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override { device_ = DeviceOrSkip(GetParam()); }
  Device& device() const { return *device_; }

 private:
  Device* device_ = nullptr;
};

// For TEST_F.
class GpuTest : public testing::Test {
 protected:
  void SetUp() override { device_ = DeviceOrSkip("cuda"); }
  Device& device() const { return *device_; }

 private:
  Device* device_ = nullptr;
};

}  // namespace nibble::test

#define NIBBLE_TEST_ON_EVERY_DEVICE(suite)                                            \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(::nibble::test::DeviceNames()), \
                           [](const auto& test) { return test.param; })
