#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace nibble {

// Shows how one download is going: as a bar if standard error is a terminal, and otherwise as a log
// line every ten seconds.
class Progress {
 public:
  Progress(std::string label, int64_t done_bytes, int64_t total_bytes);
  ~Progress();  // Erases the bar.
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  void Update(int64_t done_bytes);

 private:
  using Clock = std::chrono::steady_clock;

  std::string label_;
  int64_t first_bytes_;
  int64_t total_bytes_;
  bool on_terminal_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point last_shown_ = start_;
};

}  // namespace nibble
