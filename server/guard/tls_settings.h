#pragma once

#include <openssl/types.h>

#include <memory>
#include <optional>
#include <string>

#include "base/status.h"
#include "server/guard/caller.h"

namespace nibble {

// The PEM texts of the three TLS flags.
struct TlsTexts {
  std::string certificates;
  std::string key;
  std::optional<std::string> client_authorities;
};

// A server's context, which verifies a client's certificate if it gets one. An error names the flag
// whose text cannot be used.
absl::StatusOr<std::shared_ptr<SSL_CTX>> MakeTlsContext(const TlsTexts& texts);

// The peer's certificate, if it sent one.
std::optional<ClientCertificate> PeerCertificate(const SSL& connection);

}  // namespace nibble
