#include "base/host_limits.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/math.h"

namespace nibble {
namespace {

namespace fs = std::filesystem;

// Word `index` of a file, if it is a count. "No limit" is spelled "max" or -1, and neither is one.
std::optional<uint64_t> CountAt(const fs::path& path, int index = 0) {
  std::ifstream file(path);
  std::string word;
  for (int i = 0; i <= index; ++i) file >> word;
  uint64_t count;
  if (!file || !absl::SimpleAtoi(word, &count)) return std::nullopt;
  return count;
}

std::optional<uint64_t> CountAfter(const fs::path& path, const std::string& key) {
  std::ifstream file(path);
  for (std::string word; file >> word;) {
    if (uint64_t count; word == key && file >> count) return count;
  }
  return std::nullopt;
}

// The folders of this process's cgroup and of its ancestors, for a controller of version 1, or
// for "" in version 2. A container mounts its own group as the top, and deeper ones do not exist.
std::vector<fs::path> CgroupFolders(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders = {root / "sys/fs/cgroup" / controller};
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const std::vector<std::string> controllers = absl::StrSplit(fields[1], ',');
    if (std::ranges::count(controllers, controller) == 0) continue;
    for (const fs::path& part : fs::path(fields[2]).relative_path()) {
      folders.push_back(folders.back() / part);
    }
  }
  return folders;
}

int UsableCores(const fs::path& root) {
  cpu_set_t mask;
  uint64_t cores = sched_getaffinity(0, sizeof mask, &mask) == 0
                       ? CPU_COUNT(&mask)
                       : std::thread::hardware_concurrency();  // Too many for one mask.
  const auto obey = [&](std::optional<uint64_t> quota, std::optional<uint64_t> period) {
    if (quota && period > 0u) cores = std::min(cores, CeilDiv(*quota, *period));
  };
  for (const fs::path& folder : CgroupFolders(root, "")) {
    obey(CountAt(folder / "cpu.max", 0), CountAt(folder / "cpu.max", 1));
  }
  for (const fs::path& folder : CgroupFolders(root, "cpu")) {
    obey(CountAt(folder / "cpu.cfs_quota_us"), CountAt(folder / "cpu.cfs_period_us"));
  }
  return std::max(1, static_cast<int>(cores));
}

struct MemoryFiles {
  const char *controller, *limit, *usage, *active_cache, *inactive_cache;
};

constexpr MemoryFiles kMemoryFiles[] = {
    {"", "memory.max", "memory.current", "active_file", "inactive_file"},
    {"memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file",
     "total_inactive_file"}};

}  // namespace

HostLimits ReadHostLimits(const fs::path& root) {
  const fs::path meminfo = root / "proc/meminfo";
  const uint64_t physical_kib = sysconf(_SC_PHYS_PAGES) * (sysconf(_SC_PAGESIZE) / 1024);
  uint64_t total = CountAfter(meminfo, "MemTotal:").value_or(physical_kib) * 1024;
  uint64_t available = CountAfter(meminfo, "MemAvailable:").value_or(total / 1024) * 1024;
  for (const MemoryFiles& files : kMemoryFiles) {
    for (const fs::path& folder : CgroupFolders(root, files.controller)) {
      const std::optional<uint64_t> limit = CountAt(folder / files.limit);
      if (!limit) continue;
      const uint64_t usage = CountAt(folder / files.usage).value_or(0);
      const uint64_t cache = CountAfter(folder / "memory.stat", files.active_cache).value_or(0) +
                             CountAfter(folder / "memory.stat", files.inactive_cache).value_or(0);
      const uint64_t held = usage - std::min(usage, cache);
      total = std::min(total, *limit);
      available = std::min(available, *limit - std::min(*limit, held));
    }
  }
  return {UsableCores(root), total, available};
}

size_t ReadAvailableMemory(std::optional<int> numa_node, const fs::path& root) {
  if (!numa_node) return CountAfter(root / "proc/meminfo", "MemAvailable:").value_or(0) * 1024;
  const fs::path meminfo =
      root / "sys/devices/system/node" / ("node" + std::to_string(*numa_node)) / "meminfo";
  uint64_t kib = 0;
  for (const char* key : {"MemFree:", "Active(file):", "Inactive(file):"}) {
    kib += CountAfter(meminfo, key).value_or(0);
  }
  return kib * 1024;
}

}  // namespace nibble
