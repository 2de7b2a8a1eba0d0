#pragma once

#include <string>

#include "base/status.h"
#include "client/client.h"

namespace nibble {

// The options of the same names.
struct ConnectionFlags {
  std::string api_key_file;
  bool tls = false;
  std::string tls_ca, tls_cert, tls_key;

  bool uses_tls() const { return tls || !tls_ca.empty() || !tls_cert.empty(); }
};

// Reads the files, and NIBBLE_API_KEY. An error names the option, and never holds a key.
absl::StatusOr<ConnectOptions> ReadConnectOptions(const ConnectionFlags& flags);

}  // namespace nibble
