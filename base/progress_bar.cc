#include "base/progress_bar.h"

#include <sys/ioctl.h>
#include <unistd.h>

namespace nibble {
namespace {

constexpr int kBarColumns = 24;

int TerminalColumns() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

std::string ProgressBarFrame(double fraction, const std::string& figures) {
  std::string bar(static_cast<size_t>(fraction * kBarColumns), '#');
  bar.resize(kBarColumns, '.');
  // The bar is cut to the terminal's width, because a line that wrapped could not be redrawn.
  return kEraseLine + ("[" + bar + "] " + figures).substr(0, TerminalColumns() - 1);
}

}  // namespace nibble
