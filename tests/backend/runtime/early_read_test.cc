// The other tests on QueuedDevice show that the runtime keeps the early-read rules. These show that
// the device notices when something does not.
#include <gmock/gmock.h>

#include <array>

#include "tests/backend/runtime/early_read_check.h"
#include "tests/backend/runtime/queued_device.h"
#include "tests/kernels/support/devices.h"

namespace nibble::test {
namespace {

TEST(EarlyReadTest, AKernelMayNotWriteThePositions) {
  QueuedDevice device(1 << 20);
  const Rotation rotation{.head_dim = 2, .rotary_dim = 2, .pairing_dim = 2, .theta = 10};
  const auto turns = Must(device.CopyOf<uint64_t>(rotation.Turns()));
  const auto x = Must(device.CopyOf<Bf16>(std::array{ToBf16(1), ToBf16(2)}));
  const auto positions = Must(device.CopyOf<int32_t>(std::array{7}));
  const auto fence = Must(device.MakeFence());
  const auto rotate = [&] {
    Must(Execute(device, RopeParams{1, 1, rotation},
                 {x.span(), positions.span(), turns.span(), x.span()}));
    Must(fence->Place());
    return fence->Wait(absl::InfiniteFuture()).status();
  };
  EXPECT_TRUE(rotate().ok());
  Must(Execute(device, ConvertParams{1, FloatType::kBf16, FloatType::kF32},
               {std::as_bytes(x.first(1)), std::as_writable_bytes(positions.span())}));
  EXPECT_THAT(rotate().ToString(), testing::HasSubstr("early read"));
}

TEST(EarlyReadTest, ALayersStatesAdvanceOnceForEachUpload) {
  struct {
    RecurrentRow rows[1];
    int32_t pages[4];
  } const inputs{};
  const auto memory = std::as_bytes(std::span(&inputs, 1));
  EarlyReadCheck check;
  const auto passes = [&](int first_cell, bool early) {
    const Operation<RecurrenceParams> recurrence{
        {.first_cell = first_cell, .states_readable_early = early},
        {.rows = inputs.rows, .pages = inputs.pages}};
    return check.Check(recurrence).ok();
  };
  check.Uploaded(memory);
  EXPECT_TRUE(passes(0, true));
  EXPECT_TRUE(passes(9, true));
  EXPECT_TRUE(passes(0, false));
  EXPECT_FALSE(passes(0, true));
  check.Uploaded(memory);
  EXPECT_TRUE(passes(0, true));
}

}  // namespace
}  // namespace nibble::test
