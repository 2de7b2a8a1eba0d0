#include "base/host_limits.h"

#include <gtest/gtest.h>
#include <sched.h>

#include <algorithm>
#include <thread>

#include "tests/support/files.h"

namespace nibble::test {
namespace {

class HostLimitsTest : public testing::Test {
 protected:
  HostLimitsTest() {
    Write("proc/meminfo", "MemTotal:  1000 kB\nMemFree:  100 kB\nMemAvailable:  600 kB\n");
    cpu_set_t mask;
    EXPECT_EQ(sched_getaffinity(0, sizeof mask, &mask), 0);
    host_cores_ = CPU_COUNT(&mask);
  }

  void Write(const std::string& path, std::string_view text) {
    WriteFile(root_.path() / path, text);
  }

  void Expect(int cores, size_t total_bytes, size_t available_bytes) const {
    const HostLimits limits = ReadHostLimits(root_.path());
    EXPECT_EQ(limits.cores, std::min(cores, host_cores_));
    EXPECT_EQ(limits.total_bytes, total_bytes);
    EXPECT_EQ(limits.available_bytes, available_bytes);
  }

  TempFolder root_;
  int host_cores_;
};

TEST_F(HostLimitsTest, WithoutCgroups) { Expect(host_cores_, 1000 * 1024, 600 * 1024); }

TEST_F(HostLimitsTest, UnifiedMemoryCountsThePageCacheAsAvailable) {
  Write("sys/fs/cgroup/memory.max", "4096\n");
  Write("sys/devices/system/node/node1/meminfo",
        "Node 1 MemTotal:  900 kB\nNode 1 MemFree:  10 kB\nNode 1 Active(anon):  50 kB\n"
        "Node 1 Active(file):  200 kB\nNode 1 Inactive(file):  300 kB\n");
  EXPECT_EQ(ReadAvailableMemory(std::nullopt, root_.path()), 600 * 1024);
  EXPECT_EQ(ReadAvailableMemory(1, root_.path()), 510 * 1024);
  EXPECT_EQ(ReadAvailableMemory(2, root_.path()), 0);
}

TEST_F(HostLimitsTest, CgroupsThatSetNoLimit) {
  Write("sys/fs/cgroup/cpu.max", "max 100000\n");
  Write("sys/fs/cgroup/memory.max", "max\n");
  Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  Write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  Expect(host_cores_, 1000 * 1024, 600 * 1024);
}

TEST_F(HostLimitsTest, Version2CountsFileCacheAsFree) {
  Write("proc/self/cgroup", "0::/\n");
  Write("sys/fs/cgroup/cpu.max", "50000 100000\n");
  Write("sys/fs/cgroup/memory.max", "5000\n");
  Write("sys/fs/cgroup/memory.current", "4000\n");
  Write("sys/fs/cgroup/memory.stat", "anon 3000\ninactive_file 700\nactive_file 300\n");
  Expect(1, 5000, 2000);
  Write("sys/fs/cgroup/cpu.max", "150000 100000\n");
  Write("sys/fs/cgroup/memory.current", "7000\n");
  Expect(2, 5000, 0);
}

TEST_F(HostLimitsTest, TheTightestAncestorWins) {
  Write("proc/self/cgroup", "0::/pods/a:b/worker\n");
  Write("sys/fs/cgroup/pods/cpu.max", "100000 100000\n");
  Write("sys/fs/cgroup/pods/memory.max", "9000\n");
  Write("sys/fs/cgroup/pods/memory.current", "8000\n");
  Write("sys/fs/cgroup/pods/a:b/worker/cpu.max", "800000 100000\n");
  Write("sys/fs/cgroup/pods/a:b/worker/memory.max", "5000\n");
  Write("sys/fs/cgroup/pods/other/memory.max", "10\n");
  Expect(1, 5000, 1000);
}

TEST_F(HostLimitsTest, Version1) {
  // The CPU group is mounted as the top, as in a container; the memory group is at its own path.
  Write("proc/self/cgroup", "5:cpuset:/x\n4:memory:/job\n3:cpu,cpuacct:/docker/1f\n0::/\n");
  Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "100000\n");
  Write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  Write("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "5000\n");
  Write("sys/fs/cgroup/memory/job/memory.usage_in_bytes", "4000\n");
  Write("sys/fs/cgroup/memory/job/memory.stat", "inactive_file 1\ntotal_inactive_file 500\n");
  Expect(1, 5000, 1500);
}

TEST_F(HostLimitsTest, ObeysTheAffinityMask) {
  std::thread([&] {
    cpu_set_t mask;
    CPU_ZERO(&mask);
    CPU_SET(sched_getcpu(), &mask);
    ASSERT_EQ(sched_setaffinity(0, sizeof mask, &mask), 0);
    EXPECT_EQ(ReadHostLimits(root_.path()).cores, 1);
  }).join();
}

TEST_F(HostLimitsTest, KnowsTheMemoryEvenWithoutProc) {
  EXPECT_GT(ReadHostLimits(root_.path() / "absent").total_bytes, size_t{1} << 20);
}

}  // namespace
}  // namespace nibble::test
