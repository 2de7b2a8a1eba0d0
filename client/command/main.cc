#include <unistd.h>

#include <cstdlib>
#include <iostream>
#include <string_view>

#include "client/command/command.h"

int main(int argc, char** argv) {
  const char* kind = std::getenv("TERM");
  const bool is_dumb = kind != nullptr && std::string_view(kind) == "dumb";
  const nibble::Console console{.input = isatty(STDIN_FILENO) ? nullptr : &std::cin,
                                .output = std::cout,
                                .errors = std::cerr,
                                .terminal = &std::cin,
                                .errors_at_terminal = isatty(STDERR_FILENO) && !is_dumb};
  return nibble::RunCommand({argv + 1, argv + argc}, console);
}
