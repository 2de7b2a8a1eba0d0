#include "kernels/cuda/launch/sm_sharing.h"

#include <gmock/gmock.h>

#include <vector>

namespace nibble::cuda {
namespace {

using Request = SmSharing::Request;
using testing::ElementsAre;

constexpr GpuLimits kH100{
    .sm_count = 132, .block_shared_bytes = 227 << 10, .sm_shared_bytes = 228 << 10, .pdl = true};
constexpr int kHalf = 110 << 10, kLarger = 114 << 10;
constexpr Request kDecode{132, kHalf};

std::vector<int> Grants(const std::vector<Request>& requests, const GpuLimits& limits = kH100) {
  SmSharing sharing;
  std::vector<int> bytes;
  bytes.reserve(requests.size());
  for (const Request& request : requests) bytes.push_back(sharing.Grant(limits, request));
  return bytes;
}

TEST(SmSharingTest, TheLargerHalfFitsBesideAHalfButNotBesideItself) {
  constexpr int kDriverBytes = 1024;
  EXPECT_LE(kH100.larger_half_bytes() + kH100.half_shared_bytes() + 2 * kDriverBytes,
            kH100.sm_shared_bytes);
  EXPECT_GT(2 * (kH100.larger_half_bytes() + kDriverBytes), kH100.sm_shared_bytes);
}

TEST(SmSharingTest, DecodeKernelsGetTheLargerHalfInTurns) {
  EXPECT_THAT(Grants({kDecode, kDecode, kDecode, kDecode}),
              ElementsAre(kLarger, kHalf, kLarger, kHalf));
}

TEST(SmSharingTest, AnyOtherKernelGetsWhatItAsksForAndLeavesTheLargerHalfToTheNext) {
  for (const Request other : {Request{4, 0}, {264, kHalf}, {132, 200 << 10}, {132, kHalf, true}}) {
    EXPECT_THAT(Grants({other, kDecode, other, kDecode}),
                ElementsAre(other.shared_bytes, kLarger, other.shared_bytes, kLarger));
  }
}

TEST(SmSharingTest, WithoutPdlNothingChanges) {
  GpuLimits limits = kH100;
  limits.pdl = false;
  EXPECT_THAT(Grants({kDecode, kDecode}, limits), ElementsAre(kHalf, kHalf));
}

}  // namespace
}  // namespace nibble::cuda
