#include "server/net/descriptors.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>

namespace nibble {

bool IsWithinShare(int descriptor, DescriptorUse use) {
  const int64_t limit = sysconf(_SC_OPEN_MAX);
  int64_t reserve = std::min<int64_t>(limit / 4, 512);
  if (use == DescriptorUse::kHttpCall) reserve /= 2;
  if (use == DescriptorUse::kHttpConnection) reserve /= 4;
  return descriptor < limit - reserve;
}

void RaiseDescriptorLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace nibble
