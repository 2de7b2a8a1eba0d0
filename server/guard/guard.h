#pragma once

#include <openssl/types.h>

#include <memory>
#include <string>
#include <string_view>

#include "base/status.h"
#include "server/guard/caller.h"

namespace nibble {

// The files of the flags of the same names. Each may be empty.
struct GuardOptions {
  std::string api_key_file;
  std::string tls_cert, tls_key, tls_client_ca;

  bool authenticates() const { return !api_key_file.empty() || !tls_client_ca.empty(); }
};

// Decides who may call, for both ports. It follows changes to its files, and keeps what it has when
// a new content is unfit. Thread-safe.
class Guard {
 public:
  // Files that always hold the TLS settings in force, for gRPC, which can only watch files.
  struct TlsPaths {
    std::string identity;            // The key and its certificates.
    std::string client_authorities;  // Empty if clients need no certificate.
  };

  static absl::StatusOr<std::unique_ptr<Guard>> Open(const GuardOptions& options);
  virtual ~Guard() = default;

  // UNAUTHENTICATED unless the caller has all that is asked for. It sets the caller's key_line.
  virtual absl::Status Check(Caller& caller, std::string_view authorization) const = 0;

  // Null, and empty, without TLS.
  virtual std::shared_ptr<SSL_CTX> tls_context() const = 0;
  virtual TlsPaths tls_paths() const = 0;
};

}  // namespace nibble
