// The command line of `nibble`.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/time/time.h"
#include "client/client.h"
#include "client/command/batch.h"
#include "client/command/bench.h"
#include "client/command/command.h"
#include "client/command/connection.h"

namespace nibble {

inline constexpr char kDefaultAddress[] = "127.0.0.1:50051";

struct CommandFlags {
  std::string command;  // Such as "chat".

  std::string address = kDefaultAddress;
  ConnectionFlags connection_flags;
  ConnectOptions connection;
  std::optional<double> timeout_seconds;

  std::optional<std::string> prompt;
  v1::GenerateRequest request;
  bool stats = false;

  std::optional<std::string> system;
  std::string template_arguments;
  std::vector<std::string> image_files;

  double wait_seconds = 0;

  BenchLoad load;
  bool json = false;

  std::string url, input_file, output_file;
  BatchOptions batch;

  Client Connect() const { return Client(address, connection); }
  CallOptions Options(absl::Duration default_timeout = absl::InfiniteDuration()) const {
    return {.timeout = timeout_seconds ? absl::Seconds(*timeout_seconds) : default_timeout};
  }
};

// Returns the exit code in place of flags if it has printed the help, the version or an error.
std::variant<CommandFlags, ExitCode> ParseCommandLine(const std::vector<std::string>& arguments,
                                                      const Console& console);

}  // namespace nibble
