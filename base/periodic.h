#pragma once

#include <chrono>
#include <functional>
#include <thread>

namespace nibble {

// Runs a task on a thread of its own, with a pause before each run, until it is destroyed.
class Periodic {
 public:
  Periodic(std::chrono::milliseconds pause, std::function<void()> task);

 private:
  std::jthread thread_;
};

}  // namespace nibble
