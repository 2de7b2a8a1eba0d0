#pragma once

#include <memory>
#include <optional>
#include <string>

namespace nibble {

// Reads messages at a terminal, with libedit's editing keys and a history that is kept in memory.
// It reads standard input and draws on standard error, which must both be the terminal.
class LineEditor {
 public:
  LineEditor();
  ~LineEditor();

  // Shows a prompt and returns the next message, or nothing at the end of the input. A paste stays
  // in one message, whatever lines it has. After Ctrl-C the message is empty.
  std::optional<std::string> Read();

 private:
  struct State;

  const std::unique_ptr<State> state_;
};

}  // namespace nibble
