#pragma once

#include <string>
#include <vector>

#include "backend/options.h"
#include "base/status.h"
#include "server/app/server.h"
#include "server/log/log.h"

namespace nibble {

// What the command line and the NIBBLE_* variables ask for. A flag wins over its variable.
struct Flags {
  // The answer to --help or --version. If there is one, print it and do nothing else.
  std::string message;

  struct NamedAdapter {
    std::string name, place;  // A folder or a Hub id.
  };

  std::string model;
  std::vector<NamedAdapter> adapters;
  std::string adapter_folder;
  std::string drafter;  // The folder or Hub id of --draft, if it names one.
  bool check = false;
  std::vector<std::string> served_names;  // Empty for the model's own name.
  std::string chat_template;              // A file, or empty for the model's own.
  std::string chat_dialect;               // One of DialectNames, or empty for the template's.
  std::string config_overrides;           // The text of a JSON object, or empty.
  RequestDefaults request_defaults;
  LogOptions log;
  std::vector<std::string> warnings;  // For the log, once it is set up.
  BackendOptions backend;             // Without folders, adapters and sampleable_tokens.
  ServerOptions server;               // Without model_name.
};

// `arguments` does not hold the program's name. An error names the flag.
absl::StatusOr<Flags> ParseFlags(std::vector<std::string> arguments);

// A name goes into Protocol Buffers and Prometheus labels, which both need UTF-8.
absl::Status CheckServedName(const std::string& name);

}  // namespace nibble
