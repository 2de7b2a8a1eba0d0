#include "base/check.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>

namespace nibble {

void CheckFailed(const char* file, int line, const char* condition) {
  alarm(1);  // SIGALRM ends the process if nobody reads standard error.
  std::fprintf(stderr, "%s:%d: check failed: %s\n", file, line, condition);
  std::abort();
}

}  // namespace nibble
