#pragma once

#include <gtest/gtest.h>

#include <string>

#include "tests/backend/runtime/models.h"
#include "tests/kernels/support/devices.h"

namespace nibble::test {

// Tests of one small checkpoint, which run once for each device.
class OnEachDevice : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override { DeviceOrSkip(GetParam()); }

  const TestModel model_ = TestModel::Named("llama-bf16");
  BackendOptions options_ = model_.Options(GetParam());
};

}  // namespace nibble::test

#define NIBBLE_ON_EACH_DEVICE(suite)                                \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::Values("cpu", "cuda"), \
                           [](const auto& device) { return device.param; })
