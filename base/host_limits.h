#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>

namespace nibble {

// What this process may use of its host, which in a container is less than the host has.
struct HostLimits {
  int cores;               // At least 1: the affinity mask, or the CPU quota rounded up if less.
  size_t total_bytes;      // Physical memory, or the memory limit if less.
  size_t available_bytes;  // What is left of that, counting file cache as free.
};

// Obeys cgroups of both versions, and their ancestors. `root` holds proc/ and sys/.
HostLimits ReadHostLimits(const std::filesystem::path& root = "/");

// The free and reclaimable memory of the whole machine, or of one NUMA node. It counts the page
// cache as available, and ignores cgroups, which do not limit what a GPU's driver allocates.
// Returns 0 if the kernel does not say.
size_t ReadAvailableMemory(std::optional<int> numa_node, const std::filesystem::path& root = "/");

}  // namespace nibble
