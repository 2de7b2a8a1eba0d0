// The `nibble` command.
#pragma once

#include <iosfwd>
#include <string>
#include <vector>

namespace nibble {

enum ExitCode {
  kExitOk = 0,
  kExitFailed = 1,         // The server refused the call, or it failed or timed out.
  kExitUsage = 2,          // A bad command line or prompt; nothing was sent.
  kExitUnavailable = 3,    // No server at the address, or it is loading or stopping.
  kExitInterrupted = 130,  // Ctrl-C ended a batch. A shell gives the same code for SIGINT.
};

struct Console {
  std::istream* input;  // Null if it is a terminal, where waiting would look like a hang.
  std::ostream& output;
  std::ostream& errors;
  std::istream* terminal = nullptr;  // What `chat` reads when `input` is null.
  // Whether `errors` is the process's standard error, and a terminal whose lines can be redrawn.
  bool errors_at_terminal = false;
};

// `arguments` are those after the program's name.
ExitCode RunCommand(const std::vector<std::string>& arguments, const Console& console);

}  // namespace nibble
