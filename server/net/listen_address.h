#pragma once

#include <string>
#include <string_view>

#include "base/status.h"

namespace nibble {

struct ListenAddress {
  std::string host = "127.0.0.1";  // A numeric address, without brackets.
  int port = 0;                    // 0 takes any free port.

  // From HOST:PORT or [IPV6]:PORT. A name becomes one of its addresses, IPv4 if it has any: given
  // several, gRPC would be content to bind one and leave the other to a server that already has it.
  // An empty host becomes ::, where both ports take IPv4 too, or 0.0.0.0 if there is no IPv6.
  static absl::StatusOr<ListenAddress> Parse(std::string_view text);

  std::string ToString() const;
  bool IsLoopback() const { return host.starts_with("127.") || host == "::1"; }
};

}  // namespace nibble
