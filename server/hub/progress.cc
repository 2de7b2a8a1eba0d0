#include "server/hub/progress.h"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/format_bytes.h"
#include "base/progress_bar.h"

namespace nibble {
namespace {

constexpr std::chrono::milliseconds kBarInterval{100};
constexpr std::chrono::milliseconds kLogInterval{10'000};

}  // namespace

Progress::Progress(std::string label, int64_t done_bytes, int64_t total_bytes)
    : label_(std::move(label)),
      first_bytes_(done_bytes),
      total_bytes_(total_bytes),
      on_terminal_(isatty(STDERR_FILENO)) {}

Progress::~Progress() {
  if (on_terminal_) std::fputs(kEraseLine, stderr);
}

void Progress::Update(int64_t done_bytes) {
  const Clock::time_point now = Clock::now();
  const bool last_frame = on_terminal_ && done_bytes == total_bytes_;
  if (now - last_shown_ < (on_terminal_ ? kBarInterval : kLogInterval) && !last_frame) return;
  last_shown_ = now;

  first_bytes_ = std::min(first_bytes_, done_bytes);  // The download may have started over.
  const double seconds = std::max(1e-3, std::chrono::duration<double>(now - start_).count());
  const double bytes_per_second = std::max(1.0, (done_bytes - first_bytes_) / seconds);
  const double fraction = static_cast<double>(done_bytes) / total_bytes_;
  const std::string figures = absl::StrFormat(
      "%d%% of %s, %s/s, %.0f s left", static_cast<int>(100 * fraction), FormatBytes(total_bytes_),
      FormatBytes(bytes_per_second), (total_bytes_ - done_bytes) / bytes_per_second);
  if (on_terminal_) {
    std::fputs(ProgressBarFrame(fraction, figures).c_str(), stderr);
  } else {
    spdlog::info("{}: {}", label_, figures);
  }
}

}  // namespace nibble
