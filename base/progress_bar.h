#pragma once

#include <string>

namespace nibble {

// Returns a terminal's cursor to the start of its line, and clears the line.
inline constexpr char kEraseLine[] = "\r\x1b[K";

// The text that redraws the current line of standard error's terminal as a bar, followed by
// `figures`. `fraction` is from 0 to 1.
std::string ProgressBarFrame(double fraction, const std::string& figures);

}  // namespace nibble
