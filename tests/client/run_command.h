#pragma once

#include <sstream>
#include <string>
#include <vector>

#include "client/command/command.h"

namespace nibble::test {

struct Outcome {
  ExitCode code;
  std::string output;
  std::string errors;
};

// A null `input` stands for a terminal, at which `typed` is typed.
inline Outcome Nibble(const std::string& address, std::vector<std::string> arguments,
                      const char* input = nullptr, const char* typed = "") {
  arguments.insert(arguments.begin() + 1, {"--address", address});
  std::istringstream in(input ? input : typed);
  std::ostringstream output, errors;
  const ExitCode code = RunCommand(arguments, {input ? &in : nullptr, output, errors, &in});
  return {code, output.str(), errors.str()};
}

}  // namespace nibble::test
