#include <unistd.h>

#include <iostream>

#include "client/command/command.h"

int main(int argc, char** argv) {
  return nibble::RunCommand({argv + 1, argv + argc}, {isatty(STDIN_FILENO) ? nullptr : &std::cin,
                                                      std::cout, std::cerr, &std::cin});
}
