#pragma once

namespace nibble {

[[noreturn]] void CheckFailed(const char* file, int line, const char* condition);

}  // namespace nibble

// Aborts on a bug of our own. Whatever input can cause returns a Status instead.
#define NIBBLE_CHECK(condition) \
  ((condition) ? void() : ::nibble::CheckFailed(__FILE__, __LINE__, #condition))
