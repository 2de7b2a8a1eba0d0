#pragma once

#include <signal.h>

#include <stop_token>
#include <thread>

namespace nibble {

// While one exists, Ctrl-C requests a stop and does not end the process. At most one may exist.
class Interrupt {
 public:
  Interrupt();
  ~Interrupt();

  std::stop_token token() const { return source_.get_token(); }

 private:
  std::stop_source source_;
  struct sigaction previous_ {};
  std::jthread watcher_;
};

}  // namespace nibble
